"""How training's programs are compiled."""

# For a step's large matmuls, XLA's own kernels measured no faster than the library's, and choosing them takes time.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
