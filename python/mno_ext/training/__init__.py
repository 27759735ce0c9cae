"""Fit a model to a dataset within a budget of seconds or steps."""

from mno_ext.training.fitting import fit, fit_with_history
from mno_ext.training.history import History, Record
from mno_ext.training.loop import DivergenceError

__all__ = ["DivergenceError", "History", "Record", "fit", "fit_with_history"]
