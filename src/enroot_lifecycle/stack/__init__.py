"""What we read from Slurm, Pyxis and enroot."""
