"""Predictions for one sample at a time, as an optimiser or a sampler asks for them."""
