"""The files that hold tensors."""
