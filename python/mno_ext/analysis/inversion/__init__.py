"""Recover alpha from readings: the prior, the search for modes, and the posterior around them."""
