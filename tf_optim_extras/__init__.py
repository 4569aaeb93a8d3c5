"""The training tools that Keras lacks."""
