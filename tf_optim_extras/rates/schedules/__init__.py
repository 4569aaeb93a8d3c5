"""Rates and momenta as pure functions of the step."""
