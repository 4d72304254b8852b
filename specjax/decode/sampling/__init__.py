"""From the target's logits to an accepted path."""
