"""What a user can ask for. Nothing here imports JAX."""
