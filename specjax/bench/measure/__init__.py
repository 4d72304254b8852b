"""Timing, tracing and the limits that hardware sets."""
