"""The names of what we put beside containers. `enroot list` skips names that start with a dot."""

TRASH = ".enroot-lifecycle-trash."
STAGING = ".enroot-lifecycle-staging."
