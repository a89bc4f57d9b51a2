"""`make soak`: real jobs on nodes where everything goes wrong, and a check that nothing came of it."""
