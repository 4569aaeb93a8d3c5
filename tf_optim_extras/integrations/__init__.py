"""Adapters for other packages. Each is imported only on request."""
