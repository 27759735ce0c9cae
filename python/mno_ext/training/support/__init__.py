"""Measure what a model has seen, as the records of `models.support`."""
