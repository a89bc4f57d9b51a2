"""Finds what is wrong with a node: one small check a function."""
