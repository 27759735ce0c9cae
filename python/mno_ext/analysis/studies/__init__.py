"""Estimate the expected generalization error of Def. 2.7 as the data or the model grows."""

from mno_ext.analysis.studies.intervals import Interval, mean_interval, ratio_interval
from mno_ext.analysis.studies.results import Advice, Study
from mno_ext.analysis.studies.running import study
from mno_ext.analysis.studies.setting import VARIABLES, Setting

__all__ = [
    "VARIABLES",
    "Advice",
    "Interval",
    "Setting",
    "Study",
    "mean_interval",
    "ratio_interval",
    "study",
]
