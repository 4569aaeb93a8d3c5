"""The quasi-Newton Keras optimizers."""
