"""Flat tensors in, flat tensors out: flattening, line search, curvature, norms."""
