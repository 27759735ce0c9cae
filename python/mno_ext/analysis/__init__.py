"""Use a trained model on a dataset: predictions and their errors."""

from mno_ext.analysis.evaluation import Evaluation, evaluate
from mno_ext.analysis.prediction import PredictionWarning, predict

__all__ = ["Evaluation", "PredictionWarning", "evaluate", "predict"]
