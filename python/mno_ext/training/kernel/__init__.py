"""Fitting a `KernelMNO`, which takes a search over a few settings and no steps."""
