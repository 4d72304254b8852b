"""Quantized matrices as checkpoints store them."""
