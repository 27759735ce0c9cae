"""Random functions, hierarchical sampling of any operator, and the benchmark families."""

from .box import Box
from .families import FAMILIES, PDE_FAMILIES, ROUGH_FAMILIES, generate
from .functions import FunctionDistribution, Functions, GaussianField, Rescaled, Sines
from .problem import Problem
from .rough import RoughField
from .sampling import sample

__all__ = [
    "FAMILIES",
    "PDE_FAMILIES",
    "ROUGH_FAMILIES",
    "Box",
    "FunctionDistribution",
    "Functions",
    "GaussianField",
    "Problem",
    "Rescaled",
    "RoughField",
    "Sines",
    "generate",
    "sample",
]
