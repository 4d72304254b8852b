"""What a model's layers keep between passes, and how that is laid out in pools."""
