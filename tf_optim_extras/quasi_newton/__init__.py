"""L-BFGS and the dense BFGS family."""
