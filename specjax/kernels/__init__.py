"""What the device is, which kernels run on it, and the matmul kernels."""
