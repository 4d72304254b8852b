"""The built-in drafters, one to a file."""
