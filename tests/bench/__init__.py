"""`make bench`: every speed and space target, as a ratio to a peer measured in the same run."""
