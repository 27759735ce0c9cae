"""Which columns of an input are a sampled function, and which are separate numbers.

A function has one scale for all its sensors, because some hardly vary and their noise must not be
blown up. Numbers each have their own. The schema settles this where it can; the rest is read from
the values. A mistake costs accuracy only among columns of unlike size, so sizes decide.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mno_ext.schema import Schema

# Up to this many columns are separate numbers, unless the schema says otherwise.
MAX_SCALARS = 8
# Neighbouring sensors of one function differ in spread by at most this factor. Beside a boundary
# where it vanishes like a square, they differ by 4.
JUMP = 5.0
# In a function the typical factor is below this, or else neighbours are almost the same number.
GENTLE, CORRELATED, ALIKE = 1.3, 0.3, 0.9
# Values around zero that are this much smaller than others are a function's noise, or rounding.
QUIET, ZERO = 1e-3, 1e-13
# A value is at rest within this share of its column's reach from its base. In pulses and spikes
# these shares of the values are quiet in each column, and at rest in all.
REST, EACH_QUIET, ALL_AT_REST = 1e-6, 0.3, 0.6


class Piece(NamedTuple):
    columns: slice
    is_field: bool


def pieces(schema: Schema, role: str, rows: Tensor) -> list[Piece]:
    """The pieces of an input, of which `rows` (n, columns) are examples."""
    found = []
    for quantity, span in schema.spans(role):
        if quantity.is_field is not None or quantity.size <= MAX_SCALARS:
            found.append(Piece(span, bool(quantity.is_field)))
            continue
        start = span.start
        for number, members in groupby(_fields(rows[:, span].numpy())):
            found.append(Piece(slice(start, start := start + len(list(members))), number > 0))
    return found


def explained(schema: Schema, role: str, found: list[Piece]) -> list[str]:
    """A sentence for each quantity that was read from its values."""
    sentences = []
    for quantity, span in schema.spans(role):
        if quantity.is_field is None and quantity.size > MAX_SCALARS:
            inside = [piece for piece in found if span.start <= piece.columns.start < span.stop]
            texts = [
                f"{'a function at' if is_field else 'separate numbers in'} "
                f"{at.stop - at.start} {'sensors' if is_field else 'columns'}"
                for at, is_field in inside
            ]
            listed = ", then ".join(texts[:6]) + ", and more" * (len(texts) > 6)
            sentences.append(f"Read {quantity.name or role} as {listed}.")
    return sentences


def _sparse(offsets: np.ndarray, size: np.ndarray) -> Iterator[slice]:
    """The stretches of pulses or spikes, whose neighbours are seldom alike. `size` is the unit."""
    rests, quiet = ((offsets <= share * offsets.max(0)).mean(0) for share in (REST, QUIET))
    reach = offsets.max(0) * size
    edges = np.flatnonzero(np.diff(quiet > EACH_QUIET, prepend=False, append=False))
    for span in map(slice, edges[::2], edges[1::2]):
        is_alike = (reach[span] > QUIET * reach[span].max()).mean() > 0.5
        if len(rests[span]) > MAX_SCALARS and rests[span].mean() > ALL_AT_REST and is_alike:
            yield span


def _fields(rows: np.ndarray) -> np.ndarray:
    """For each column, the number of its function from 1, or 0 for a separate number."""
    rounding = 4 * np.finfo(rows.dtype).eps
    size = abs(rows).max(0).astype(float)
    rows = rows / np.where(size > 0, size, 1)  # so that no square overflows
    spread, centred = rows.std(0), rows - rows.mean(0)
    both_signs = (rows.min(0) <= 0) & (rows.max(0) >= 0)
    varying = np.flatnonzero((spread > rounding) & ~(both_signs & (size < ZERO * size.max())))
    if len(varying) <= MAX_SCALARS:
        return np.zeros(len(size), int)
    scores, level = centred[:, varying] / spread[varying], np.log((spread * size)[varying])
    steps, links = abs(np.diff(level)), (scores[:, 1:] * scores[:, :-1]).mean(0)

    numbers, peaks = np.zeros(len(varying), int), [0.0]
    for start, stop in pairwise([0, *np.flatnonzero(steps > np.log(JUMP)) + 1, len(varying)]):
        own = level[start:stop]
        if len(own) <= MAX_SCALARS or (link := np.median(links[start : stop - 1])) < CORRELATED:
            continue
        has_crest = (own > own.max() - np.log(2)).sum() > 2
        if np.median(steps[start : stop - 1]) < np.log(GENTLE) or (link > ALIKE and has_crest):
            numbers[start:stop] = len(peaks)
            peaks.append(own.max())

    for base in (np.median(rows, 0), 0):
        for span in _sparse(abs(rows - base)[:, varying], size[varying]):
            numbers[span] = len(peaks)
            peaks.append(level[span].max())

    # A function's tails fall too steeply for all that, and end in noise around zero.
    for here, there in [*pairwise(range(len(numbers))), *pairwise(reversed(range(len(numbers))))]:
        if numbers[here] and not numbers[there] and level[there] < peaks[numbers[here]]:
            is_quiet = level[there] < peaks[numbers[here]] + np.log(QUIET)
            if (is_quiet and both_signs[varying[there]]) or abs(
                links[min(here, there)]
            ) > CORRELATED:
                numbers[there] = numbers[here]
    for here, there in pairwise(range(len(numbers))):  # one function, cut where it is quiet
        one, other = numbers[here], numbers[there]
        if one and other and one != other and abs(peaks[one] - peaks[other]) < np.log(JUMP):
            numbers[numbers == other] = one
    # A constant column goes with the last one that varies.
    return numbers[(varying.searchsorted(np.arange(len(size)), "right") - 1).clip(0)]
