"""Samples as records in time: which inputs are signals, and how they get onto another clock."""
