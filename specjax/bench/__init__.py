"""Measuring speed: the device loop, the attention kernel, and whole answers. See docs/benchmark.md."""
