"""Sampling controls. Each is a small part with a setting for each row; `pipeline.Controls` puts them in order."""
