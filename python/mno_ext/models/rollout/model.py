"""A step, repeated from a record's start; docs/time.md describes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from ...schema import Schema
from .. import calls, hyperparameters
from ..precision import check_precision
from ..spectral.grid import _is_plain
from ..surrogate import Surrogate
from . import quick, readout
from .dense import Dense
from .rates import check_rate
from .readout import Moments, Places
from .stepper import Inputs, Stepper, differences, frame_numbers, pushed, step_function
from .tables import Code, Sizes, Start, Timing, Trained
from .traced import Traced

if TYPE_CHECKING:  # a program that only calls models does not import the data's modules
    from ...data import Dataset
    from ...data.records.clock import Clock

MAX_STEPS = 10_000_000
# A rollout holds about this many values of its states and of its steps' columns at a time.
BLOCK_VALUES, BLOCK_STEPS = 1 << 21, 2048
PARTS = {
    "timing": Timing,
    "places": Places,
    "start": Start,
    "fixed": Code,
    "signals": Code,
    "state": Code,
    "sizes": Sizes,
    "trained": Trained,
}


class Block(NamedTuple):
    """K consecutive steps."""

    ages: Tensor  # (K,): their numbers
    rows: Tensor  # (B, K, F): what each read
    before: Tensor  # (B, K, D): the state at its start
    after: Tensor


class Rollout(Surrogate):
    """What `fit(data, time=...)` returns. `u` may hold a record of any length.

    Args:
        step: Maps a step's columns, as alpha and u, to the change of the state.
        layout: For each quantity of u, the entries of its axes before and after time; or its size
            and 0, if it is no signal.
        history: The number of states that a step reads.
        parts: The entries of each of the `PARTS`.
    """

    physical_units = True
    timing: Timing
    places: Places
    start: Start
    fixed: Code
    signals: Code
    state: Code
    sizes: Sizes
    trained: Trained

    def __init__(
        self,
        step: Surrogate,
        alpha_dim: int | None,
        u_dim: int | None,
        x_dim: int,
        *,
        layout: Sequence[Sequence[int]],
        history: int,
        parts: Mapping[str, Mapping[str, Any]],
        channels: int | None = None,
        clip: float | None = None,
    ) -> None:
        super().__init__(alpha_dim, u_dim, x_dim, channels, clip)
        self.step, self.layout = step, tuple(map(tuple, layout))
        self.history = hyperparameters.count("history", history)
        for name, kind in PARTS.items():
            setattr(self, name, kind(**parts[name]))
        self.space = [axis for axis in range(x_dim) if axis != self.timing.axis]
        self.lags = signal_lags(history, self.timing.samples) if self.signals.size else 0
        self.young = history - 1 + self.timing.lead + bool(self.lags)

    @property
    def parts(self) -> dict[str, dict[str, Any]]:
        return {name: getattr(self, name).entries() for name in PARTS}

    @property
    def time(self) -> str:
        """The name of the coordinate along which it steps."""
        return self.schema.columns("x")[self.timing.axis]

    @property
    def widths(self) -> tuple[int, int]:
        """The columns of u that hold for a whole record, and those for each sample of it."""
        fixed = sum(before for before, after in self.layout if not after)
        return fixed, sum(before * after for before, after in self.layout)

    def record_length(self, columns: int) -> int:
        """How many samples of the signals a u with so many columns holds."""
        fixed, rate = self.widths
        count = (columns - fixed) // rate if rate else 0
        if rate and not torch.compiler.is_compiling() and (count < 1 or (columns - fixed) % rate):
            raise ValueError(
                f"u must have {rate} column(s) for each sample of its signals"
                f"{f', and {fixed} more' * bool(fixed)}, but it has {columns}"
            )
        return count

    @property
    def clock(self) -> "Clock":
        """The times of the signals' samples."""
        from ...data.records.clock import Clock

        spacing = self.timing.interval / self.timing.samples
        return Clock(self.timing.origin + self.timing.delay * spacing, spacing)

    def _signal_axes(self) -> dict[int, tuple[str, int]]:
        from ...data.records.signals import time_sensor

        found = (time_sensor(each, self.schema, self.timing.axis) for each in self.schema.u)
        return {k: at for k, at in enumerate(found) if at and self.layout[k][1]}

    def schema_for(self, count: int | None) -> Schema:
        """That of records with so many samples."""
        from ...data.records.signals import at_times

        quantities = list(self.schema.u)
        for index, at in self._signal_axes().items() if count else ():
            quantities[index] = at_times(quantities[index], *at, self.clock.times(count or 0))
        return replace(self.schema, u=quantities)

    def retimed(self, data: "Dataset") -> tuple["Dataset", Schema]:
        """`data` on the model's clock, and the schema to which it can then be aligned."""
        from ...data.records.retiming import timed_like

        data, count = timed_like(
            data, self.schema, self.timing.axis, self._signal_axes(), self.clock, self.timing.held
        )
        return data, self.schema_for(count)

    def with_training_length(self, u: Tensor) -> Tensor:
        return self.with_length(u, self.record_length(self.u_dim or 0))

    def with_length(self, u: Tensor, wanted: int) -> Tensor:
        """Records (..., q) cut to so many samples, or held at their last values until then."""
        columns, count = torch.arange(u.shape[-1])[None], self.record_length(u.shape[-1])
        sizes = [before * (after * count if after else 1) for before, after in self.layout]
        times = torch.arange(wanted).clamp(max=count - 1)
        parts = zip(columns.split(sizes, 1), self.layout, strict=True)
        kept = [
            each.view(b, count, a)[:, times].flatten() if a else each[0] for each, (b, a) in parts
        ]
        return u[..., torch.cat(kept)]

    def split(self, alpha: Tensor | None, u: Tensor | None) -> tuple[Tensor, Tensor]:
        """The physical inputs that hold for a whole record (B, n), and the signals (B, N, F)."""
        return split_inputs(
            alpha, u, self.layout, 0 if u is None else self.record_length(u.shape[1])
        )

    def inputs(
        self, alpha: Tensor | None, u: Tensor | None, dtype: torch.dtype | None = None
    ) -> Inputs:
        fixed, signals = self.split(alpha, u)
        codes = (
            self.fixed.encode(fixed[:, self.start.kept]),
            self.signals.encode(signals),
            self.state.encode(self.start(padded(fixed))),
        )
        return Inputs(*(each.to(dtype or self._like().dtype) for each in codes))

    def step_points(self) -> Tensor:
        is_lumped = self.step.channels == self.state.size
        return step_points(self.places, is_lumped).to(self._like().dtype)

    def stepper(self) -> Stepper:
        like, sizes, timing = self._like(), self.sizes, self.timing
        lags, states, flags = (
            torch.arange(n, device=like.device) for n in (self.lags, self.history, self.young)
        )
        ones = torch.ones(len(sizes.fading) + self.young, device=like.device)
        scales = [
            ones,
            1 / sizes.signals[lags.clamp(max=2)].flatten(),
            1 / sizes.state[states.clamp(max=2)].flatten(),
        ]
        # Entry j of the signals' differences exists once a step ends at sample j.
        ready = (lags + timing.delay - 1) // timing.samples
        since = [
            torch.zeros_like(sizes.fading, dtype=torch.long),
            flags,
            ready[:, None].expand(-1, self.signals.size).flatten(),
            states[:, None].expand(-1, self.state.size).flatten(),
        ]
        until = [torch.where(sizes.fading, self.young, 2 * MAX_STEPS), flags + 1]
        until += [torch.full_like(each, 2 * MAX_STEPS) for each in since[2:]]
        points = self.step_points()
        return Stepper(
            step_function(self.step, points, frame_numbers(self.step, points)),
            self.lags,
            self.young,
            torch.cat([each.to(like.dtype) for each in scales]),
            torch.cat(since),
            torch.cat(until),
            sizes.gain.to(like.dtype),
        )

    def windows(self, stepper: Stepper, signals: Tensor, ages: Tensor) -> Tensor:
        """The signals that these steps of each record read."""
        records = torch.arange(signals.shape[0], device=ages.device)
        ends = (ages + 1) * self.timing.samples - self.timing.delay
        return stepper.windows(signals, records, ends.expand(signals.shape[0], -1))

    def blocks(
        self,
        inputs: Inputs,
        steps: int,
        stepper: Stepper | None = None,
        slips: tuple[Tensor, Tensor] | None = None,
    ) -> Iterator[Block]:
        """Roll out so many steps. `slips` are factors and biases (B, D) that make each wrong."""
        stepper, is_quick = stepper or self.stepper(), quick.suits(self.step, *inputs)
        if slips is not None:
            exact = stepper.step
            stepper = stepper._replace(step=lambda rows: exact(rows) * slips[0] + slips[1])
        table = [inputs.first, *[torch.zeros_like(inputs.first)] * (self.history - 1)]
        size = len(inputs.first) * max(len(stepper.scales), len(self.state.shift))
        length = max(1, min(BLOCK_STEPS, BLOCK_VALUES // max(1, size)))
        for first in range(0, steps, length):
            ages = torch.arange(first, min(steps, first + length), device=inputs.first.device)
            known = stepper.known(inputs.fixed, self.windows(stepper, inputs.signals, ages))
            if is_quick:
                given = known, stepper.gates(ages), table, stepper.gain, slips
                columns, both, table = quick.advance(cast(Dense, self.step), *given)
                yield Block(ages, columns, both[:, :-1], both[:, 1:])
                continue
            rows, states = [], [table[0]]
            for each, gate in zip(known.unbind(1), stepper.gates(ages), strict=True):
                rows.append(stepper.rows(each, table, gate))
                table = pushed(table, stepper.change(rows[-1]))
                states.append(table[0])
            both = torch.stack(states, 1)
            yield Block(ages, torch.stack(rows, 1), both[:, :-1], both[:, 1:])

    def expected_windows(self, stepper: Stepper, signals: Tensor, ages: Tensor) -> Tensor:
        """The `windows`, had the signals gone on in each step as their past suggests."""
        timing, windows = self.timing, self.windows(stepper, signals, ages)
        past = windows[:, :, timing.samples :]
        exists = (ages * timing.samples - timing.delay)[:, None] >= torch.arange(
            3, device=past.device
        )
        table = torch.stack(
            differences(self.windows(stepper._replace(lags=3), signals, ages - 1)), 2
        )
        ahead = torch.einsum(
            "bkjf,fjs->bksf", table * exists[..., None], timing.forecast.to(past.dtype)
        )
        return torch.cat([ahead.flip(2), past], 2)

    def guesses(self, stepper: Stepper, inputs: Inputs, block: Block) -> Tensor:
        """The states after these steps, with the `expected_windows`."""
        windows = self.expected_windows(stepper, inputs.signals, block.ages)
        known = stepper.known(inputs.fixed, windows)
        known = stepper.rows(known, [], stepper.gates(block.ages)[:, : known.shape[2]])
        rows = torch.cat([known, block.rows[..., known.shape[2] :]], 2)
        return block.before + stepper.change(rows.flatten(0, 1)).view_as(block.before)

    def steps_at(self, x: Tensor) -> Tensor:
        """The times of physical points, in steps from the origin."""
        return (x[..., self.timing.axis].double() - self.timing.origin) / self.timing.interval

    def forward(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        target: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        standardized: bool = False,
    ) -> Tensor:
        y = super().forward(alpha, u, x, target, mask, standardized=standardized)
        is_traced = torch.compiler.is_compiling()
        if self.lags and u is not None and mask is None and not (standardized or is_traced):
            check_rate(self.clock, self.record_length(u.shape[-1]), x, self.timing.axis)
        return y

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        inputs = self.inputs(alpha, u)
        count, channels = inputs.first.shape[0], self.channels or 1
        if not (count and x.shape[1]):
            return x.new_zeros(count, x.shape[1], channels)
        steps, is_plain = self.steps_at(x).flatten(), _is_plain(x)
        self._check_times(steps.detach(), inputs.signals.shape[1])
        moments = Moments.of(steps, self.timing.lead, bool(self.lags))
        last, order = moments.last.sort(stable=True)
        places, kept = x.flatten(0, 1)[:, self.space], moments.weights.shape[1]
        stepper, guessing = self.stepper(), bool(moments.is_guess.any())
        # `states` are the newest up to number `end`, and `guesses` those of the last few.
        states, guesses, end, done, found = (
            inputs.first[:, None],
            inputs.first[:, :0, None],
            0,
            0,
            [],
        )
        blocks = self.blocks(inputs, int(last[-1]), stepper)
        while True:
            chosen = order[done : (done := int(torch.searchsorted(last, end, right=True)))]
            if len(chosen):
                codes = torch.cat([states, guesses], 1) if guesses.shape[1] else states
                rows = _rows(
                    Moments(*(each[chosen] for each in moments)),
                    end,
                    states.shape[1],
                    codes.shape[1],
                )
                if x.shape[0] > 1:  # each record has its own points
                    rows = rows + (chosen // x.shape[1])[:, None] * codes.shape[1]
                    codes = codes.flatten(0, 1)[None]
                frames = self.state.decode(codes).unflatten(2, (-1, channels))
                found.append(
                    readout.read(
                        frames, rows, moments.weights[chosen], self.places, places[chosen], is_plain
                    )
                )
            if (block := next(blocks, None)) is None:
                return torch.cat(found, 1)[:, order.argsort()].view(count, -1, channels)
            states, end = torch.cat([states[:, -kept:], block.after], 1), end + len(block.ages)
            guesses = self.guesses(stepper, inputs, block) if guessing else guesses

    def exportable(self) -> Surrogate:
        return Traced(self)

    def last_step(self, samples: Any) -> Any:
        """The latest time, in steps, for a record of so many samples: a number or a tensor."""
        return (samples + self.timing.delay) / self.timing.samples if self.lags else MAX_STEPS

    def _check_times(self, steps: Tensor, samples: int) -> None:
        timing, (low, high) = self.timing, map(float, steps.aminmax())
        slack = readout.AT_STATE + readout.SINGLE * abs(high)
        end = self.last_step(samples)

        def at(step: float) -> str:
            return f"{self.time} = {timing.origin + step * timing.interval:.10g}"

        if not math.isfinite(low + high):
            raise ValueError(f"{self.time} is not finite at some point")
        if low < timing.lead - slack:
            raise ValueError(f"x has {at(low)}, but the model's records start at {at(timing.lead)}")
        if high > min(end, MAX_STEPS) + slack:
            why = (
                f"u holds {samples} samples of its signals, "
                f"{timing.interval / timing.samples:g} apart, "
                f"and so ends at {at(end - 1 / timing.samples)}"
                if end < MAX_STEPS
                else f"that passes the limit of {MAX_STEPS:,} steps of {timing.interval:g}"
            )
            raise ValueError(f"x has {at(high)}, but {why}")

    def _check_call(
        self,
        alpha: Tensor | None,
        u: Tensor | None,
        x: Tensor,
        device: torch.device,
        standardized: bool = False,
    ) -> list[int]:
        calls.check_input("alpha", alpha, self.alpha_dim, device)
        calls.check_input(
            "u",
            u,
            u.shape[-1] if self.lags and isinstance(u, Tensor) and u.ndim else self.u_dim,
            device,
        )
        calls.check_input("x", x, self.x_dim, device)
        check_precision(None if standardized else self.scaling, self._schema, alpha=alpha, x=x)
        return calls.leading_shape(alpha, u, x)


def signal_lags(history: int, samples: int) -> int:
    """How many samples a step reads: those of its history, and one more for their curvature."""
    return history * samples + 2


def step_points(places: Places, is_lumped: bool) -> Tensor:
    """The points at which the step is asked."""
    return places.points.new_zeros(1, 1) if is_lumped else places.points


def padded(fixed: Tensor) -> Tensor:
    """With a last column of zeros, which a start that is a constant reads."""
    return torch.nn.functional.pad(fixed, (0, 1))


def split_inputs(
    alpha: Tensor | None, u: Tensor | None, layout: Sequence[Sequence[int]], count: int
) -> tuple[Tensor, Tensor]:
    rows = next(each for each in (alpha, u) if each is not None)
    fixed, signals, start = [rows[:, :0] if alpha is None else alpha], [], 0
    for before, after in layout if u is not None else ():
        assert u is not None
        part = u[:, start : (start := start + (before * after * count if after else before))]
        if after:
            signals.append(part.reshape(-1, before, count, after).transpose(1, 2).flatten(2))
        else:
            fixed.append(part)
    return torch.cat(fixed, 1), torch.cat(signals, 2) if signals else rows[:, None, :0]


def _rows(moments: Moments, end: int, states: int, total: int) -> Tensor:
    """(Q, K): the places of their states among the newest `states`, which the guesses follow."""
    back = torch.arange(moments.weights.shape[1], device=moments.last.device)
    rows = (moments.last[:, None] - back - end + states - 1).clamp(min=0)
    return rows + (total - states) * (moments.is_guess[:, None] & (back == 0))
