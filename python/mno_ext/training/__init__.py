"""Fit a model to a dataset within a budget of seconds or steps."""

from mno_ext.training.calibration import calibrate
from mno_ext.training.checkpoint import Interrupted
from mno_ext.training.fitting import fit, fit_with_history
from mno_ext.training.history import History, Record
from mno_ext.training.loop import DivergenceError
from mno_ext.training.physics import Physics
from mno_ext.training.skill import FitWarning
from mno_ext.training.support.setting import set_support

__all__ = [
    "DivergenceError",
    "FitWarning",
    "History",
    "Interrupted",
    "Physics",
    "Record",
    "calibrate",
    "fit",
    "fit_with_history",
    "set_support",
]
