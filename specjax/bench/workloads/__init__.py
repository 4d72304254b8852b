"""The models and inputs that benchmarks run."""
