"""What the kernels for compute capability 8.0 and later share. They use neither `wgmma` nor the copy engine."""
