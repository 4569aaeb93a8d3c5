"""The quasi-Newton engine."""
