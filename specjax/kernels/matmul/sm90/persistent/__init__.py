"""A chain of matmuls for a few tokens as one kernel, whose blocks stay on their SMs and wait for each other."""
