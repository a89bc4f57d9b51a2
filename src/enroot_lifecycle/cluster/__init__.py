"""The cluster file, path spellings and profiles."""
