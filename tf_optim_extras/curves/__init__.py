"""`curve_fit`: one curve or many, with or without starting values."""
