"""Writes the cluster file, renders the templates, puts the files in place on a node and takes them away."""
