"""Kernels in C++ for a CPU, which XLA calls through `jax.ffi`."""
