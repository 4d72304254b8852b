"""The drafters' networks, each beside its loader."""
