"""A rollout as an exported program holds it: with `scan` for its loops, and NaN for its errors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..surrogate import Surrogate
from . import readout
from .readout import Moments, Places
from .stepper import Inputs, Stepper, frame_numbers, pushed, step_function

Rollout = Any  # its module imports this one

# The points of a field that are interpolated at a time. Each gathers hundreds of values.
PIECE = 512


class Traced(Surrogate):
    """Equals `rollout`, in operations that ONNX has."""

    physical_units = True

    def __init__(self, rollout: Rollout) -> None:
        super().__init__(rollout.alpha_dim, rollout.u_dim, rollout.x_dim, rollout.channels)
        self.schema, self.scaling, self.training = rollout.schema, rollout.scaling, rollout.training
        self.advance, self.read = _Advance(rollout), _Read(rollout.places)
        # As attributes, the tracer would wrap them in proxies that fail inside a loop.
        self.bodies = self.advance, self.read
        del rollout.step, rollout.places, rollout.trained  # the last holds some training data
        self.rollout = rollout
        for tensor in (*self.parameters(), *self.buffers()):  # a loop's may not share memory
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)

    def _check_call(self, *arguments: Any, **options: Any) -> list[int]:
        return self.rollout._check_call(*arguments, **options)

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        rollout, lead = self.rollout, self.rollout.timing.lead
        inputs = rollout.inputs(alpha, u, self.advance.gain.dtype)
        is_valid = self._is_valid(u, x)
        steps = rollout.steps_at(x).where(is_valid, lead).flatten()
        moments = Moments.of(steps, lead, bool(rollout.lags))
        codes = self._codes(inputs, _size(moments.last.max()))

        # Row j is state j. With signals, row 2j is, and row 2j + 1 is its guess.
        back = torch.arange(moments.weights.shape[1])
        rows = (moments.last[:, None] - back).clamp(min=0)
        if rollout.lags:
            rows = 2 * rows + (moments.is_guess[:, None] & (back == 0)).long()
        # Only the rows that are read are decoded, and two at least, as for `_size`.
        is_read = (torch.arange(codes.shape[0]) < 2).long().scatter(0, rows.flatten(), 1)
        kept, rows = is_read.nonzero()[:, 0], (is_read.cumsum(0) - 1)[rows]
        torch._check(kept.shape[0] >= 2)
        frames = rollout.state.decode(codes[kept].transpose(0, 1))
        frames = frames.unflatten(2, (-1, self.channels or 1))
        if x.shape[0] > 1:  # each record has its own points
            firsts = torch.arange(x.shape[0]) * frames.shape[1]
            rows = rows + firsts[:, None].expand(-1, x.shape[1]).flatten()[:, None]
            frames = frames.flatten(0, 1)[None]

        places = x.where(is_valid[..., None], 0).flatten(0, 1)[:, rollout.space]
        y = self._values(frames, rows, moments.weights, places)
        y = y.reshape(inputs.first.shape[0], x.shape[1], frames.shape[3])
        y = y if rollout.clip is None else y.clamp(-rollout.clip, rollout.clip)
        return y.where(is_valid[..., None], torch.nan)

    def _is_valid(self, u: Tensor | None, x: Tensor) -> Tensor:
        """(1 or B, J): false where the rollout itself would raise an error."""
        rollout, steps = self.rollout, self.rollout.steps_at(x)
        is_valid, samples = (x * 0 == 0).all(2), steps.new_ones(())
        if rollout.lags and u is not None:
            # ONNX does not check a width, and the tracer takes it to be right.
            fixed, rate = rollout.widths
            samples = (torch.ones_like(u[0]).sum() - fixed) / rate
            is_valid = is_valid & (samples == samples.round())
        slack = readout.AT_STATE + readout.SINGLE * steps.abs()
        end = rollout.last_step(samples)
        return is_valid & (steps >= rollout.timing.lead - slack) & (steps <= end + slack)

    def _codes(self, inputs: Inputs, steps: int) -> Tensor:
        """(rows, B, D): the states up to number `steps`, each with its guess if it has one."""
        rollout, stepper, ages = self.rollout, self.advance.stepper(), torch.arange(steps)
        given = [ages]
        if rollout.lags:
            kinds = rollout.windows, rollout.expected_windows
            windows = (kind(stepper, inputs.signals, ages) for kind in kinds)
            given.append(torch.cat(list(windows)).transpose(0, 1))
        table = F.pad(inputs.first[None], (0, 0, 0, 0, 0, rollout.history - 1))
        states = _scan(self.bodies[0], table, given, inputs.fixed)
        return torch.cat([inputs.first.expand(1, *states.shape[1:]), states]).flatten(0, 1)

    def _values(self, frames: Tensor, *points: Tensor) -> Tensor:
        """`readout.read`, in pieces for a field."""
        if not self.rollout.space:
            return readout.read(frames, points[0], points[1], self.read.places, points[2], False)
        numbers = torch.arange(count := points[0].shape[0])
        pieces = torch.arange(count // PIECE + 2)[:, None] * PIECE + torch.arange(PIECE)
        pieces = pieces.clamp(max=count - 1)
        found = _scan(self.bodies[1], torch.zeros(1), [each[pieces] for each in points], frames)
        return found.flatten(0, 1)[numbers].transpose(0, 1)


class _Advance(nn.Module):
    """One step. With signals, it is taken for their true and their expected values at once."""

    scales: Tensor
    since: Tensor
    until: Tensor
    gain: Tensor
    points: Tensor
    numbers: Tensor | None

    def __init__(self, rollout: Rollout) -> None:
        super().__init__()
        stepper = rollout.stepper()
        self.step, self.lags, self.young = rollout.step.exportable(), stepper.lags, stepper.young
        for name in ("scales", "since", "until", "gain"):
            self.register_buffer(name, getattr(stepper, name))
        self.register_buffer("points", rollout.step_points().detach())
        self.register_buffer("numbers", frame_numbers(self.step, self.points))

    def stepper(self) -> Stepper:
        step = step_function(self.step, self.points, self.numbers)
        return Stepper(step, self.lags, self.young, self.scales, self.since, self.until, self.gain)

    def forward(self, table: Tensor, age: Tensor, *given: Tensor) -> tuple[Tensor, Tensor]:
        """From the state's differences (history, B, D), to the next and the states (1 or 2, B, D).

        `given` are the windows (2B, lags, F) if there are signals, and the fixed inputs.
        """
        stepper, copies = self.stepper(), len(given)
        fixed, both = given[-1].repeat(copies, 1), table.repeat(1, copies, 1)
        known = stepper.known(fixed, given[0][:, None])[:, 0]
        rows = stepper.rows(known, list(both.unbind()), stepper.gates(age))
        changes = stepper.change(rows).view(copies, *table.shape[1:])
        return torch.stack(pushed(list(table.unbind()), changes[0])), table[0] + changes


class _Read(nn.Module):
    """One piece of the points. A scan must carry something, so this hands on a number."""

    def __init__(self, places: Places) -> None:
        super().__init__()
        self.places = places

    def forward(
        self, carried: Tensor, rows: Tensor, weights: Tensor, x: Tensor, frames: Tensor
    ) -> tuple[Tensor, Tensor]:
        found = readout.read(frames, rows, weights, self.places, x, False)
        return carried + 1, found.transpose(0, 1).contiguous()


def _size(number: Tensor) -> int:
    """A length that depends on the inputs' values. The tracer would single out 0 and 1."""
    size: Any = number.clamp(min=2).item()
    torch._check(size >= 2)
    return size  # type: ignore[no-any-return]


def _scan(body: nn.Module, first: Tensor, sliced: Sequence[Tensor], whole: Tensor) -> Tensor:
    """The stacked outputs of `carried, output = body(carried, *slices, whole)`.

    The operator is given the body's tensors as arguments. Its wrapper `scan` would find them with
    TorchDynamo, which is slow, and cannot follow all the Python that a user's step may hold.
    """
    from torch._higher_order_ops.scan import scan_op

    own, count = dict([*body.named_parameters(), *body.named_buffers()]), len(sliced) + 2

    def call(*tensors: Tensor) -> Any:
        swapped = dict(zip(own, tensors[count:], strict=True))
        return torch.func.functional_call(body, swapped, tensors[:count])

    stacked: Tensor = scan_op(call, [first], list(sliced), (whole, *own.values()))[1]
    return stacked
