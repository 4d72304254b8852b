"""A benchmark's tables, plots and advice."""
