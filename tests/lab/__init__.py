"""Real Slurm, enroot and Pyxis on one machine, in namespaces that leave nothing behind."""
