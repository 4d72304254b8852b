"""The recurrent layers' kernels for Hopper GPUs, in Pallas Mosaic GPU."""
