"""What can be new about a sample."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

RANGE = "lies outside the training range"
LABEL = "has a label that was not trained on"
GAP = "lies in a gap between the training values"
SHAPE = "has a new shape"
COMBINATION = "has a new combination of values"
DOMAIN = "lies outside the training domain"
MISFIT = "do not agree on the shape of the mesh"
OTHER_MESH = "is a mesh of another shape than all training runs had"
STATES = "leaves the states that were trained on"
SIGNAL = "is a signal unlike those that were trained on"
UNRESOLVED = "has detail that is lost at the model's sampling rate"
BETWEEN = "has times between the model's steps, which are too long for that"
PAIRING = "are paired in a new way"


class Finding(NamedTuple):
    roles: tuple[str, ...]  # the arrays that are new
    kind: str  # one of the phrases above
    rows: Tensor  # (B,) booleans
    example: Callable[[int], str]  # for one of those rows, what follows "sample 3 has"


def first_of(findings: Iterable[Finding]) -> list[Finding]:
    """Give each row only its first finding: a value beyond its range is a new combination too."""
    kept: list[Finding] = []
    for finding in findings:
        rows = finding.rows
        for earlier in kept:
            if {*earlier.roles} & {*finding.roles}:
                rows = rows & ~earlier.rows
        if rows.any():
            kept.append(finding._replace(rows=rows))
    return kept
