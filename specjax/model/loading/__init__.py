"""From a checkpoint to a model on the device."""
