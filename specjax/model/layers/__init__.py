"""The layers that families and drafters are composed of."""
