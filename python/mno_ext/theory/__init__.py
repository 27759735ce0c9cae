"""The paper's classes, constructions and bounds, as things to compute with.

This package explains the paper and builds no practical surrogate. See docs/theory.md.
"""

from .bounds import Bounds
from .budget import Plan, plan
from .bumps import Bumps, ProductBumps, SimplexBumps
from .classes import (
    ClippedClass,
    Complexity,
    NetworkClass,
    complexity,
    freeze,
    measure,
    measure_network,
)
from .construction import ConstructedNetwork, construct
from .cubes import Cube, ProductCube, sine_norm
from .generalization import (
    Architecture,
    Constants,
    Family,
    GeneralizationBound,
    balanced_eps,
    generalization_bound,
    generalization_rate,
    log_metric_entropy,
    theorem_architecture,
)
from .lifts import StandInFunctional, rank_one_lift, symmetric_lift
from .rates import (
    Envelope,
    Rate,
    Size,
    accuracy_for,
    approximation_rate,
    complexity_lower_bound,
    log_second_stage_accuracy,
    minimax_envelope,
    parameter_count,
    subnetwork_scalings,
)
from .relu import ReluNetwork, clip_network
from .spaces import Cover, LipschitzSpace, product_norm

__all__ = [
    "Architecture",
    "Bounds",
    "Bumps",
    "ClippedClass",
    "Complexity",
    "Constants",
    "ConstructedNetwork",
    "Cover",
    "Cube",
    "Envelope",
    "Family",
    "GeneralizationBound",
    "LipschitzSpace",
    "NetworkClass",
    "Plan",
    "ProductBumps",
    "ProductCube",
    "Rate",
    "ReluNetwork",
    "SimplexBumps",
    "Size",
    "StandInFunctional",
    "accuracy_for",
    "approximation_rate",
    "balanced_eps",
    "clip_network",
    "complexity",
    "complexity_lower_bound",
    "construct",
    "freeze",
    "generalization_bound",
    "generalization_rate",
    "log_metric_entropy",
    "log_second_stage_accuracy",
    "measure",
    "measure_network",
    "minimax_envelope",
    "parameter_count",
    "plan",
    "product_norm",
    "rank_one_lift",
    "sine_norm",
    "subnetwork_scalings",
    "symmetric_lift",
    "theorem_architecture",
]
