"""A user's function or model as a function of one vector."""
