"""Drivers that minimise one deterministic loss."""
