"""The machine: users, directories, records, locks, processes, mounts and removal."""
