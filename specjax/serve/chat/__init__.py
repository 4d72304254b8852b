"""A conversation, whichever API it came by: its prompt, its tools, and how far the model may think."""
