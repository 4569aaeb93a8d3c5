"""A user's function or model as a pure function of one vector, ready to run."""
