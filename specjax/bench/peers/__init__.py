"""Other libraries, timed beside specjax.

A peer may be run by another Python than specjax's, so only `launch.py` imports specjax or JAX.
"""
