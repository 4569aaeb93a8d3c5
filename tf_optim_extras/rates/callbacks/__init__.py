"""Keras callbacks that set or report the rate."""
