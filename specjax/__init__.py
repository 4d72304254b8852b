"""Speculative decoding for Llama-family models in JAX."""
