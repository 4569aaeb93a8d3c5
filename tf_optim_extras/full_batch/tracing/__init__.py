"""Tracing an objective, and choosing how it runs."""
