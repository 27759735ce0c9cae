"""Use and judge a trained model: predictions, errors, baselines, the report and studies."""

from mno_ext.analysis.comparison import Comparison, compare
from mno_ext.analysis.evaluation import Evaluation, evaluate
from mno_ext.analysis.prediction import PredictionWarning, predict
from mno_ext.analysis.report import write_report
from mno_ext.analysis.studies import Study, study

__all__ = [
    "Comparison",
    "Evaluation",
    "PredictionWarning",
    "Study",
    "compare",
    "evaluate",
    "predict",
    "study",
    "write_report",
]
