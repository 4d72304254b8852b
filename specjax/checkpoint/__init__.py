"""From a hub id or a folder to named tensors. Nothing here knows a model."""
