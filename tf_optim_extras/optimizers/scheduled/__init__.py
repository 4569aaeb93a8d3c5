"""The optimizer wrapper, its plateau rules and its control of the rate."""

# Released pickles look for it here.
from .optimizer import ScheduledOptimizer as ScheduledOptimizer
