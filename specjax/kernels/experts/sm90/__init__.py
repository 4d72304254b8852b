"""The Hopper kernels for experts."""
