"""Owns the life of enroot and Pyxis containers on a Slurm cluster."""
