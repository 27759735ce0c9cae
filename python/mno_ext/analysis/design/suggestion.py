"""Which runs to make next: those that would most reduce a Gaussian process's mean variance."""

import csv
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mno_ext._files import atomic_write
from mno_ext.analysis.design.candidates import draw_candidates, is_blended
from mno_ext.analysis.design.factors import Ranges, Space
from mno_ext.analysis.design.runs import Part, Runs, rounded
from mno_ext.analysis.reading import Data, read_for
from mno_ext.data.formats.spreadsheet import as_text
from mno_ext.models import KernelMNO, Surrogate
from mno_ext.models.datasets import align, output_chunks
from mno_ext.models.mean import kernels_in
from mno_ext.training.kernel.building import fit_kernel
from mno_ext.training.seen import recognise

COUNT, MAX_COUNT, MAX_CANDIDATES = 8, 256, 4096
_DRAWN, _DRAWN_VALUES = 1024, 1 << 24  # candidates, and their values at most
_POINTS = 128  # at which a process is fitted to a model that has none
_SAME = 1e-5  # runs that differ by this share of each range are one run


@dataclass(frozen=True, eq=False)
class Suggestion:
    """Runs to make, the most useful first, in physical units."""

    alpha: Tensor | None  # (count, m)
    u: Tensor | None  # (count, q)
    table: dict[str, list[Any]]  # a column for each input by name, with labels as text
    notes: list[str]

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write `table` as CSV."""
        rows = [self.table, *zip(*self.table.values(), strict=True)]
        with (
            atomic_write(path, overwrite) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            cells = ([as_text(c) if isinstance(c, str) else c for c in row] for row in rows)
            csv.writer(file, lineterminator="\n").writerows(cells)


def suggest(
    model: Surrogate,
    count: int = COUNT,
    *,
    candidates: Data | None = None,
    ranges: Ranges | None = None,
    independent: bool = False,
    seed: int = 0,
) -> Suggestion:
    """The `count` runs that are expected to improve the model most, over all its inputs.

    Args:
        candidates: The runs to choose from. By default they fill the space of the training runs.
        ranges: By name, `(low, high)` to vary a number over, or a number or label to hold it at.
        independent: Vary every input on its own, even if the training runs did not.
    """
    if not isinstance(count, int) or not 0 < count <= MAX_COUNT:
        raise ValueError(f"count must be an integer from 1 to {MAX_COUNT}, got {count!r}")
    runs, parts, notes = Runs.of(model), list[Part](), list[str]()
    if candidates is not None:
        if ranges or independent:
            raise ValueError("candidates are taken as they are, so no input can be set or ranged")
        rows = _given(model, candidates)
        usable = _are_new(rows, runs)
    else:
        space = Space.of(runs, ranges, independent)
        affordable = max(2 * count, min(_DRAWN, _DRAWN_VALUES // len(space.base)))
        rows = draw_candidates(space, 1 << (affordable - 1).bit_length(), seed)
        usable = _are_new(rows, runs)
        if not (ranges or independent):  # a region that the runs avoid may be infeasible
            usable &= ~runs.unsupported(rows)
        for factor in filter(is_blended, space.factors):
            parts += [part for part in factor.parts if part.kind == "function"]
            notes.append(
                f"{', '.join(part.name for part in factor.parts)} vary together in the runs, so "
                "their values lie between those of neighbouring runs. Recompute any that follows "
                "from the others."
            )
    if usable.sum() < count:
        more = "" if candidates is not None else "; give candidates to choose from"
        raise ValueError(f"only {usable.sum()} new runs were found, not {count}{more}")
    if runs.count > len(runs.rows):
        notes.append(f"The model remembers only {len(runs.rows)} of its {runs.count:,} runs.")

    process = _process(runs)
    device = process._like().device
    with torch.no_grad():
        inputs = (None if each is None else each.to(device) for each in runs.inputs(rows[usable]))
        covariance = process.covariance(*inputs).cpu().double()
    chosen = np.flatnonzero(usable)[_greedy(covariance, float(process.noise), count)]
    rows = rows[chosen]
    for part in runs.parts if candidates is None else ():
        for column in part.columns if part.kind == "function" else ():
            rows[:, column] = rounded(rows[:, column], *runs.ends[:, column])
    table = _table(runs, rows, leave_out=parts)
    if candidates is not None and "candidate" not in table:
        table = {"candidate": chosen.tolist()} | table
    return Suggestion(*runs.inputs(rows), table, notes)


def _given(model: Surrogate, candidates: Data) -> np.ndarray:
    data = align(model, read_for(model, candidates))
    if len(data) > MAX_CANDIDATES:
        raise ValueError(f"{len(data):,} candidates pass the limit of {MAX_CANDIDATES:,}")
    roles, every = [role for role in ("alpha", "u") if data.schema[role]], torch.arange(len(data))
    return torch.cat([data.read(r, data.rows_of(r, every)).double() for r in roles], 1).numpy()


def _are_new(rows: np.ndarray, runs: Runs) -> np.ndarray:
    """Whether each row differs from the runs, and from the rows before it."""
    both = np.vstack([runs.rows, rows])
    spans = np.ptp(both, axis=0)
    places = torch.from_numpy((both - both[0]) / np.where(spans > 0, spans, np.inf))
    apart = torch.cdist(places[len(runs.rows) :], places)
    same = apart < _SAME * places.shape[1] ** 0.5
    repeats = same.tril(len(runs.rows) - 1).any(1)
    if runs.count > len(runs.rows):  # the model knows the others by their signatures
        data = runs.dataset(rows, runs.points[:1])
        repeats |= recognise(runs.model, data, torch.arange(len(rows))).samples
    return ~repeats.numpy()


def _process(runs: Runs) -> KernelMNO:
    """The model's own process, or else one fitted to what the model gives for its runs."""
    if kernels := kernels_in(runs.model):
        return kernels[0]
    x = runs.points[np.sort(np.random.default_rng(0).permutation(len(runs.points))[:_POINTS])]
    every = torch.arange(len(runs.rows))
    y = torch.cat([y for _, _, y in output_chunks(runs.model, runs.dataset(runs.rows, x), every)])
    return fit_kernel(runs.dataset(runs.rows, x, y), every)


def _greedy(covariance: Tensor, noise: float, count: int) -> list[int]:
    """Each time, the candidate that most lowers the variance of all, given those chosen so far."""
    if not covariance.isfinite().all():
        raise ValueError("the model has no finite variance there; are the inputs in its units?")
    noise, chosen = noise + 1e-9 * float(covariance.diagonal().abs().max()) + 1e-300, list[int]()
    for _ in range(count):
        variances = covariance.diagonal().clamp(min=0) + noise
        gains = covariance.norm(dim=1).square() / variances
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        column = covariance[best] / variances[best].sqrt()
        covariance.addr_(column, column, alpha=-1)
    return chosen


def _table(runs: Runs, rows: np.ndarray, leave_out: list[Part]) -> dict[str, list[Any]]:
    schema, table = runs.model.schema, dict[str, list[Any]]()
    names = schema.columns("alpha") + schema.columns("u")
    for part in (part for part in runs.parts if part not in leave_out):
        if part.labels:
            found = {part.name: [part.labels[at] for at in rows[:, part.columns].argmax(1)]}
        else:
            found = {names[at]: [*map(_plain, rows[:, at].tolist())] for at in part.columns}
        table |= {f"{n} ({part.role})" if n in table else n: cells for n, cells in found.items()}
    return table


def _plain(value: float) -> float:
    """A solver may refuse 3.0 for a count."""
    return int(value) if value.is_integer() and abs(value) < 1e15 else value
