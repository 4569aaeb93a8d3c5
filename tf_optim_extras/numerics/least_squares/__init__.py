"""The Levenberg-Marquardt iteration, on flat float64 vectors.

It is written once, against a module `xp` of array functions: `on_device` for
TensorFlow ops, which compile, or `on_host` for NumPy and SciPy's LAPACK.
"""
