"""Parts that are swapped into a model: LoRA, prompt vectors and a reduced output head."""
