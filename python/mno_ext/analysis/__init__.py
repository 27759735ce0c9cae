"""Use and judge a trained model: predictions, errors, reports, studies, inversion and export."""

from mno_ext.analysis.cautions import PredictionWarning
from mno_ext.analysis.design.sobol import Sensitivity, sensitivity
from mno_ext.analysis.design.suggestion import Suggestion, suggest
from mno_ext.analysis.evaluation import Evaluation, evaluate
from mno_ext.analysis.exporting import export
from mno_ext.analysis.inversion.posterior import Inversion, InversionWarning, invert
from mno_ext.analysis.prediction import Band, predict, predict_band, unsupported
from mno_ext.analysis.reading import read_for
from mno_ext.analysis.report.comparison import Comparison, compare
from mno_ext.analysis.report.page import write_report
from mno_ext.analysis.studies import Study, study

__all__ = [
    "Band",
    "Comparison",
    "Evaluation",
    "Inversion",
    "InversionWarning",
    "PredictionWarning",
    "Sensitivity",
    "Study",
    "Suggestion",
    "compare",
    "evaluate",
    "export",
    "invert",
    "predict",
    "predict_band",
    "read_for",
    "sensitivity",
    "study",
    "suggest",
    "unsupported",
    "write_report",
]
