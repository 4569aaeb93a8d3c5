"""The calls that run an optimizer on all the data, and their one loop."""
