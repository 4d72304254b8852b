"""The fused matmul: its XLA form, its Hopper kernels, and quantized matrices."""
