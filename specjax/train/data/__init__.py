"""Training examples, and the target's answers and states for them."""
