"""From an `LLM`'s arguments to a model, a drafter and a cache size."""
