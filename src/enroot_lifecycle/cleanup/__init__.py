"""Clean-up: observe the node, let the policy decide, act."""
