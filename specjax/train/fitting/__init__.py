"""The optimiser and its loop."""
