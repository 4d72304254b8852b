"""The attention kernels for compute capability 8.0 and later, in Pallas Mosaic GPU."""
