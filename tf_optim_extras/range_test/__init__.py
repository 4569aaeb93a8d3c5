"""The learning-rate range test."""

# Released pickles look for it here.
from .sweep import find_learning_rate as find_learning_rate
