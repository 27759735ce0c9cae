"""The space that the runs explored, as independent factors that can be drawn from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from mno_ext.analysis.design.runs import Part, Runs
from mno_ext.analysis.design.ties import tied_groups
from mno_ext.schema import find_name
from mno_ext.training.support.columns import choose_knee, warped

# A number is drawn evenly unless its values are this improbable for an even design.
UNEVEN = 0.01
Ranges = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Factor:
    """One input, or several that are tied. `draw` maps (n,) in [0, 1) to (n, columns)."""

    parts: Sequence[Part]
    drawn: str  # how, in words
    draw: Callable[[np.ndarray], np.ndarray]

    @property
    def name(self) -> str:
        return " + ".join(part.name for part in self.parts)

    @property
    def columns(self) -> np.ndarray:
        return np.concatenate([part.columns for part in self.parts])


@dataclass(frozen=True, eq=False)
class Space:
    runs: Runs
    factors: list[Factor]
    base: np.ndarray  # (m + q,), with the values of the inputs that are held
    held: list[str]

    @classmethod
    def of(cls, runs: Runs, ranges: Ranges | None = None, independent: bool = False) -> "Space":
        given, base = _by_part(runs, ranges or {}), runs.rows[0].copy()
        varying = [part for part in runs.parts if runs.varies(part)]
        groups = [] if independent else tied_groups(runs.rows, varying)
        tied = {part: group for group in groups if len(group) > 1 for part in group}
        factors, held = [], []
        for part in runs.parts:
            if part in tied:
                if part in given:
                    raise ValueError(
                        f"{', '.join(each.name for each in tied[part])} vary together in the runs, "
                        f"so {part.name} cannot be set alone; to treat every input as "
                        "independent, pass --independent or independent=True"
                    )
                factors += [_as_run(runs, tied[part])] if part is tied[part][0] else []
            elif isinstance(wanted := given.get(part), tuple):
                factors.append(_number(runs, part, wanted))
            elif wanted is not None or part not in varying:
                base[part.columns] = base[part.columns] if wanted is None else wanted
                held.append(part.name)
            else:
                factors.append(
                    _number(runs, part) if part.kind == "number" else _as_run(runs, [part])
                )
        if not factors:
            raise ValueError("no input varies: each is constant in the runs, or was set")
        return cls(runs, factors, base, held)

    def rows(self, unit: np.ndarray) -> np.ndarray:
        """Points (n, factors) of the unit cube as inputs (n, m + q)."""
        rows = np.tile(self.base, (len(unit), 1))
        for factor, shares in zip(self.factors, unit.T, strict=True):
            rows[:, factor.columns] = factor.draw(shares)
        return rows


def _by_part(runs: Runs, ranges: Ranges) -> dict[Part, Any]:
    """For each part that is named, its two ends as a tuple, or its values as an array."""
    parts, found = {part.name: part for part in runs.parts}, dict[Part, Any]()
    for name, wanted in ranges.items():
        if (known := find_name(name, parts)) is None:
            raise ValueError(f"the model has no input {name!r}; it has {', '.join(parts)}")
        if (part := parts[known]).kind == "function":
            raise ValueError(f"{name} is a function, so it takes no value or range")
        if part.kind == "label":
            if str(wanted) not in part.labels:
                raise ValueError(f"{name} must be one of {', '.join(part.labels)}, got {wanted!r}")
            found[part] = np.array(part.labels) == str(wanted)
            continue
        try:
            ends = np.array(wanted, float)
        except (TypeError, ValueError):
            ends = np.array(math.nan)
        if (
            ends.shape not in ((), (2,))
            or not np.isfinite(ends).all()
            or (ends.ndim and ends[0] >= ends[1])
        ):
            raise ValueError(f"{name} needs a number, or a low and a higher end; got {wanted!r}")
        found[part] = tuple(ends) if ends.ndim else ends
    return found


def _as_run(runs: Runs, parts: Sequence[Part]) -> Factor:
    """Each of the values that the runs have is equally likely."""
    values = np.unique(runs.rows[:, np.concatenate([part.columns for part in parts])], axis=0)
    drawn = f"the {len(values)} {'combinations' if parts[1:] else 'values'} in the runs"
    return Factor(parts, drawn, lambda shares: values[(shares * len(values)).astype(int)])


def _number(runs: Runs, part: Part, wanted: tuple[float, float] | None = None) -> Factor:
    ends = runs.ends[:, part.columns[0]]
    values = runs.rows[:, part.columns[0]]
    if wanted is None and np.isin(values, ends).all() and len(values) > 3:
        return _as_run(runs, [part])  # a switch, with nothing known between its two settings
    values = np.unique(np.append(values, ends))
    low, high = wanted or ends
    is_whole = len(values) > 2 and not (np.append(values, [low, high]) % 1).any()
    knee = choose_knee(values) if (low * ends[0] > 0 and high * ends[1] > 0) or not wanted else 0.0
    knots, seen = warped(np.array([low, high]), knee), warped(values, knee)
    drawn = f"{low:.6g} to {high:.6g}" + ", logarithmic" * bool(knee) + ", whole numbers" * is_whole
    if wanted is None and stats.kstest(seen, "uniform", (seen[0], np.ptp(seen))).pvalue < UNEVEN:
        knots, drawn = seen, f"{drawn}, distributed as in the runs"
    elif is_whole and not knee:
        knots = knots + np.array([-0.5, 0.5])  # so that the ends are as likely as the others

    def draw(shares: np.ndarray) -> np.ndarray:
        at = np.interp(shares, np.linspace(0, 1, len(knots)), knots)
        at = knee * np.sinh(at) if knee else at
        return (at.round() if is_whole else at).clip(low, high)[:, None]

    return Factor([part], drawn, draw)
