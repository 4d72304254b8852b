"""Measuring speed: the device loop, the attention kernel, and whole answers. See docs/guide/benchmark.md."""
