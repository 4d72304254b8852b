"""Text on the host: tokenizing, chat templates, stop strings and input files."""
