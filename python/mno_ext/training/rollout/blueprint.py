"""All that a new rollout takes from the data, but for its step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mno_ext.data.records.signals import time_sensor
from mno_ext.models.rollout import Dense, Rollout
from mno_ext.models.rollout.model import signal_lags
from mno_ext.models.rollout.tables import Code, Start
from mno_ext.models.rollout.watching import LEADING
from mno_ext.schema import Schema
from mno_ext.training.inputs import pieces
from mno_ext.training.rollout import checks, codes, pace
from mno_ext.training.rollout.codes import Part
from mno_ext.training.rollout.held import Held, encoded
from mno_ext.training.rollout.space import find_space
from mno_ext.training.rollout.start import blocks, find_start, start_slack

# A field that needs more patterns than this is stepped on its grid, if it has one.
FEW_PATTERNS = 12
EXAMPLE_VALUES, EXAMPLE_ROWS, FEWEST_EXAMPLES = 1 << 21, 1 << 15, 256
PATTERN_FLOOR = 0.03  # no pattern counts as smaller than this share of the largest


class Blueprint:
    def __init__(
        self, held: Held, kind: str, logarithmic: Sequence[bool], periodic: dict[int, float] | None
    ) -> None:
        """`kind` is "spectral" for a step on the grid, "auto" to decide that, or any other."""
        self.held, reading, data = held, held.reading, held.reading.data
        records, frames = _some(held.known & held.trains, held.frames[0, 0].numel())
        examples, at = (
            held.frames[records, frames].double(),
            (frames + held.missing) * reading.samples,
        )
        inputs = held.signals[records, at.clamp(max=held.signals.shape[1] - 1)]
        both = torch.cat([held.fixed[records[:FEWEST_EXAMPLES]], inputs[:FEWEST_EXAMPLES]], 1)
        self.space = space = find_space(
            reading, held.places, both, examples[:FEWEST_EXAMPLES], held.is_used, periodic
        )
        if kind == "spectral" and space.layout is None:
            raise ValueError(
                "a spectral step needs a state on a full grid of one to three axes beside time"
            )

        starts = (held.known[:, 0] & held.trains[:, 0]).nonzero()[:FEWEST_EXAMPLES, 0]
        examples, first = examples[:, space.order], held.frames[starts, 0][:, space.order].double()
        state = codes.state_code(
            torch.cat([examples, first[: len(examples) // 8]]), logarithmic, kind != "spectral"
        )
        is_rich = state["basis"] is not None and state["basis"].shape[1] > FEW_PATTERNS
        self.on_grid = kind == "spectral" or (
            kind == "auto" and is_rich and space.layout is not None
        )
        if self.on_grid:
            state = codes.state_code(examples, logarithmic, reduces=False)

        parts, self.signal_parts = _parts(held)
        ends = torch.tensor([0, *(each.size for each, _ in parts)]).cumsum(0).tolist()
        spans = list(map(slice, ends, ends[1:]))
        candidates = [(c[space.order], w[space.order]) for c, w in blocks(spans, len(held.places))]
        candidates += [each for each in space.fields if each[0].max() < held.fixed.shape[1]]
        slack = start_slack(held.frames[starts[:8]][:, :, space.order])
        start, is_exact = find_start(
            held.fixed[starts], first, slack, candidates, data.alpha_dim or 0
        )
        self.lead = int(held.missing or not is_exact)

        self.notes = checks.checked_start(held, Start(**start), space.order, is_exact)
        kept, left = start["kept"], []
        for (part, is_past), span in zip(parts, spans, strict=True):
            if size := int(((kept >= span.start) & (kept < span.stop)).sum()):
                left.append(
                    (
                        part._replace(size=size),
                        is_past and size < part.size,
                        span.start < (data.alpha_dim or 0),
                    )
                )
        some = held.trains.any(1).nonzero()[
            : max(FEWEST_EXAMPLES, EXAMPLE_VALUES // max(1, len(kept))), 0
        ]
        fixed, coded = codes.input_code(
            held.fixed[some][:, kept], [each[0] for each in left], not self.on_grid, True
        )
        self.fixed_parts = [
            (part, is_alpha) for part, (_, _, is_alpha) in zip(coded, left, strict=True)
        ]
        fading = [
            fades for part, (_, fades, _) in zip(coded, left, strict=True) for _ in range(part.size)
        ]
        signals, self.signal_parts = codes.input_code(
            inputs, self.signal_parts, not self.on_grid, False
        )
        self.parts: dict[str, Any] = {
            "places": space.entries,
            "start": start,
            "fixed": fixed,
            "signals": signals,
            "state": state,
        }

        given = Code(**fixed), Code(**signals), Code(**state), Start(**start), space.order
        plain = encoded(held, *given, lead=0, stride=1)
        stride = pace.choose_stride(
            plain.states, plain.known & held.trains, plain.signals, reading.samples
        )
        self.coded = encoded(held, *given, lead=self.lead, stride=stride, states=plain.states)
        self._set_timing(stride, torch.tensor(fading, dtype=torch.bool))

    def _set_timing(self, stride: int, fading: Tensor) -> None:
        held, coded, reading, first = self.held, self.coded, self.held.reading, self.lead * stride
        coded = coded._replace(known=coded.known & held.allowed(held.trains, first))
        size, channels = coded.states.shape[2], held.frames.shape[3]
        groups = [torch.arange(coded.signals.shape[2]), torch.arange(size)]
        if self.on_grid:
            parts = zip(
                groups[0].split([each.size for each in self.signal_parts] or [0]),
                self.signal_parts,
                strict=False,
            )
            shared = [
                columns[:1].expand_as(columns) if part.is_field else columns
                for columns, part in parts
            ]
            groups = [torch.cat([groups[0][:0], *shared]), groups[1] % channels]
        floor = PATTERN_FLOOR * (self.parts["state"]["basis"] is not None)
        sizes_found = pace.measure_sizes(
            coded, first, reading.samples, (groups[0], groups[1]), floor
        )
        self.parts["sizes"] = sizes_found | {"fading": fading}
        samples, spacing = stride * reading.samples, reading.clock.spacing
        self.parts["timing"] = {
            "axis": reading.axis,
            "origin": reading.clock.start + (held.missing - first) * spacing,
            "interval": stride * spacing,
            "lead": self.lead,
            "samples": samples,
            "delay": (first - held.missing) * reading.samples,
            "held": reading.held,
            "forecast": pace.fit_forecast(
                coded.signals, pace.recorded(coded, first, reading.samples), samples
            ),
        }

    def outline(self, history: int, clip: float | None) -> Rollout:
        """With a step that only holds the place of the real one."""
        data, empty = self.held.reading.data, torch.zeros(0)
        trained = {"spans": self._spans(history), "ends": empty, "rows": empty}
        parts = self.parts | {"trained": trained | {"reach": 0.0, "remainder": 0.0, "error": 1.0}}
        return Rollout(
            *(Dense(None, 1, 1, width=1, depth=1), data.alpha_dim, data.u_dim, data.x_dim),
            layout=self.held.reading.layout,
            history=history,
            parts=parts,
            channels=data.channels,
            clip=clip,
        )

    def _offsets(self, history: int) -> tuple[list[int], list[int]]:
        """The first column of each entry of the signals' differences, and of the state's."""
        fixed, signals, state = (each.shape[-1] for each in self.coded[:3])
        lags = signal_lags(history, self.parts["timing"]["samples"]) if signals else 0
        start = fixed + history - 1 + self.lead + bool(lags)
        return [start + k * signals for k in range(lags)], [
            start + lags * signals + k * state for k in range(history)
        ]

    def grid_layout(self, history: int) -> dict[str, Any]:
        """The arguments that lay a spectral step out on a step's columns."""
        assert self.space.layout is not None
        (lags, states), count = self._offsets(history), self.held.fixed.shape[1]
        kept, channels = self.parts["start"]["kept"], self.held.frames.shape[3]
        fields = []
        for columns, weights in self.space.fields:
            if columns.min() >= count:
                fields += [(columns - count + first, weights) for first in lags]
            elif torch.isin(columns, kept).all():
                fields.append((torch.searchsorted(kept, columns.contiguous()), weights))
        most = max([1, *(each.shape[1] for each, _ in fields)])
        nodes = torch.arange(len(self.space.order))[:, None].expand(-1, most) * channels
        fields += [
            (nodes + first + c, torch.full(nodes.shape, 1 / most).double())
            for first in states
            for c in range(channels)
        ]
        columns, weights = (torch.stack(each) for each in zip(*fields, strict=True))
        return self.space.layout | {
            "columns": columns,
            "weights": weights.float() if most > 1 else None,
        }

    def _spans(self, history: int) -> list[list[Any]]:
        """What is watched in a rollout. Alpha has a support of its own."""
        (lags, states), spans, start = self._offsets(history), list[list[Any]](), 0

        def add(first: int, part: Part, role: str, form: str = "{}") -> None:
            size = part.size if part.is_field else 1
            spans.extend(
                [at, at + size, 1, role, form.format(part.title)]
                for at in range(first, first + part.size, size)
            )

        for part, is_alpha in self.fixed_parts:
            if not is_alpha:
                add(start, part, "fixed")
            start += part.size
        for first, form in zip(
            lags, ("{}", "the change of {}", "the curvature of {}"), strict=False
        ):
            for part in self.signal_parts:
                add(first, part, "signal", form)
                first += part.size
        titles, size = self.held.reading.data.schema.titles("y"), self.coded.states.shape[2]
        for first, form in zip(states, ("{}", "the change of {}"), strict=False):
            if self.on_grid:
                spans += [
                    [first + c, first + size, len(titles), "state", form.format(t)]
                    for c, t in enumerate(titles)
                ]
            elif self.parts["state"]["basis"] is None:
                for column in range(size):
                    add(first + column, Part(titles[column % len(titles)], 1, False), "state", form)
            else:
                for column in range(min(size, LEADING)):
                    add(
                        first + column,
                        Part(f"pattern {column + 1} of the state", 1, False),
                        "state",
                        form,
                    )
                if size > LEADING:
                    spans.append(
                        [
                            first + LEADING,
                            first + size,
                            1,
                            "state",
                            form.format("the finer patterns"),
                        ]
                    )
        return spans


def _some(chosen: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The records and the frames of a random part of the `chosen` (S, T)."""
    found, count = (
        chosen.nonzero(),
        max(FEWEST_EXAMPLES, min(EXAMPLE_ROWS, EXAMPLE_VALUES // width)),
    )
    records, frames = found[
        torch.randperm(len(found), generator=torch.Generator().manual_seed(0))[:count]
    ].T
    return records, frames


def _parts(held: Held) -> tuple[list[tuple[Part, bool]], list[Part]]:
    """Those of the fixed inputs, each with whether it is frames from before the start; and those
    of one sample of the signals."""
    schema, fixed, signals, start = held.reading.data.schema, [], [], 0
    layout = [(each.size, 0) for each in schema.alpha] + held.reading.layout
    for k, (quantity, (before, after)) in enumerate(
        zip((*schema.alpha, *schema.u), layout, strict=True)
    ):
        title = quantity.name or ("alpha" if k < len(schema.alpha) else "u")
        if after:
            is_field = len(quantity.sensors) > 1 or before * after > codes.UNREDUCED
            signals.append(Part(title, before * after, is_field))
            continue
        rows, start = held.fixed[:512, start : start + before], start + before
        is_past = time_sensor(quantity, schema, held.reading.axis) is not None
        for columns, is_field in pieces(Schema(u=quantity), "u", rows):
            fixed.append((Part(title, columns.stop - columns.start, is_field), is_past))
    return fixed, signals
