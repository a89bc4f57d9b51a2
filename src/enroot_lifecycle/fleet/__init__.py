"""Asks many nodes at once, through ssh or their reports, and folds their equal answers."""
