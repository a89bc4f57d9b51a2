"""Readers of a site's own files."""
