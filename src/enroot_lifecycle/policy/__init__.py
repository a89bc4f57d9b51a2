"""Pure decisions: whose container it is, what goes, and why."""
