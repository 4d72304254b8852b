"""The device's state, and the programs that change it."""
