"""Finds mistakes in a job script."""
