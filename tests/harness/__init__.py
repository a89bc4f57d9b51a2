"""What the node tier, the cluster tier and the benchmarks share."""
