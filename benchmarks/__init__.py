"""Benchmarks against other optimizers. See `python -m benchmarks --help`."""
