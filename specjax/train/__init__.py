"""Fitting a drafter to a target. Start with `job.py`; see docs/guide/training.md."""
