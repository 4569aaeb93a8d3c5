"""`curve_fit`: one fit or many, and what can be derived from the result."""
