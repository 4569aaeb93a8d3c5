"""Runs `LevenbergMarquardt`: plans the Jacobian, builds linear models, iterates."""
