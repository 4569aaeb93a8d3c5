"""The two solvers of TensorFlow Probability."""
