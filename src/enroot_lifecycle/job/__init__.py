"""What users run inside their jobs, with no privilege, with or without the hooks."""
