"""Losses that are a sum over a model's outputs, and those outputs' Jacobians."""
