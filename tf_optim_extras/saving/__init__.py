"""Optimizer state by name, its formats and their migrations, and `save_state`."""
