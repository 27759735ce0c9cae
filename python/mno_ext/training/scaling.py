"""Fit a model's scaling to the training samples."""

import warnings
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.subsets import bounded_part, inputs_only, random_part
from mno_ext.models import MLP, Affine, ModalMNO, Scaling, Surrogate, choose_knees, warp
from mno_ext.models.precision import check_precision, is_narrow, refuse
from mno_ext.schema import INPUTS
from mno_ext.training.inputs import Piece, explained, pieces
from mno_ext.training.structure import coordinate_knees

# The samples that decide what kind of quantity an input is.
EXAMPLES = 512
# The mean and spread of y come from about this many values, if they span most of its range.
MOMENT_VALUES = 1 << 22
# The scale of an output that never varies, relative to its value: the network's noise is then
# invisible in physical units.
CONSTANT_OUTPUT_SCALE = 1e-6
# The points of one sample that show whether rounding has merged any.
COMPARED_POINTS = 1 << 16


class _Moments:
    """Range, mean and standard deviation of each column, gathered piece by piece.

    Values are brought to [-1, 1] before squaring, so no magnitude overflows or underflows.
    """

    def __init__(self) -> None:
        self.counts: list[int] = []
        self.pieces: list[Tensor] = []
        self.eps = 0.0

    def add(self, values: Tensor) -> None:
        self.eps = torch.finfo(values.dtype).eps
        columns = values.T.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        low, high = columns.amin(1), columns.amax(1)
        centre, radius = _centre_and_radius(low, high)
        columns.sub_(centre[:, None]).div_(radius[:, None])
        mean = columns.mean(1)
        std = columns.sub_(mean[:, None]).square_().mean(1).sqrt()
        self.counts.append(len(values))
        self.pieces.append(torch.stack([low, high, centre + radius * mean, radius * std]))

    def result(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(mean, std, low, high), with a std of zero where a column varies by rounding only."""
        lows, highs, means, stds = torch.stack(self.pieces, dim=1)
        low, high = lows.amin(0), highs.amax(0)
        centre, radius = _centre_and_radius(low, high)
        weights = torch.tensor(self.counts, dtype=torch.float64) / sum(self.counts)
        means = (means - centre) / radius
        mean = weights @ means
        std = (weights @ ((stds / radius) ** 2 + (means - mean) ** 2)).sqrt()
        varies = high - low > 2 * self.eps * centre.abs()
        return centre + radius * mean, radius * std * varies, low, high


def _centre_and_radius(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    centre = low / 2 + high / 2
    return centre, _first_positive(high / 2 - low / 2, centre.abs(), torch.ones_like(low))


def _first_positive(*choices: Tensor) -> Tensor:
    first, *rest = choices
    return torch.where(first > 0, first, _first_positive(*rest)) if rest else first


def _input_knees(rows: Tensor, parts: list[Piece]) -> Tensor:
    """A function is warped as a whole, and only if its peak spans decades: tails always do."""
    knees = torch.zeros(rows.shape[1], dtype=torch.float64)
    for part, is_function in parts:
        values = rows[:, part]
        if not is_function:
            knees[part] = choose_knees(values)
        elif values.min() > 0 or values.max() < 0:
            knees[part] = choose_knees(values.abs().amax(1, keepdim=True))
    return knees


def _examples(name: str, sources: Sequence[tuple[Dataset, Tensor]]) -> Tensor:
    some = [(data, random_part(bounded_part(data, samples), EXAMPLES)) for data, samples in sources]
    return torch.cat(list(_columns(name, some)))


def input_readings(data: Dataset, samples: Tensor) -> list[str]:
    """How `fit_scaling` reads the inputs whose kind the schema leaves open."""
    schema, source = data.schema, [(inputs_only(data), samples)]
    return [
        sentence
        for name in INPUTS
        if schema[name]
        for sentence in explained(schema, name, pieces(schema, name, _examples(name, source)))
    ]


def _input_affine(
    name: str, sources: Sequence[tuple[Dataset, Tensor]], may_warp: bool
) -> Affine | None:
    sources = [(inputs_only(data), samples) for data, samples in sources]
    if getattr(sources[0][0], name) is None:
        return None
    rows = _examples(name, sources)
    parts = pieces(sources[0][0].schema, name, _examples(name, sources[:1]))
    knee = _input_knees(rows, parts) if may_warp else None
    mean, std, low, high = _moments(name, sources, knee)
    for part, is_function in parts:
        if is_function and (spread := std[part]).any():
            # One scale for all sensors: some hardly vary, and their noise must not be blown up.
            std[part] = spread.max() * (spread / spread.max()).square().mean().sqrt()
    return Affine(mean, _first_positive(std, mean.abs(), torch.ones_like(std)), low, high, knee)


def _columns(name: str, sources: Sequence[tuple[Dataset, Tensor]]) -> Iterator[Tensor]:
    for data, samples in sources:
        if name == "x" and data.shared_points and data.mask is None:
            samples = samples[:1]
        for chunk in data.chunks(bounded_part(data, samples)):
            yield chunk.columns(name)


def _moments(
    name: str, sources: Sequence[tuple[Dataset, Tensor]], knee: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean and std of the warped values, and the physical range."""
    physical, warped = _Moments(), _Moments()
    for values in _columns(name, sources):
        physical.add(values)
        if knee is not None and knee.any():
            warped.add(warp(values, knee))
    mean, std, low, high = physical.result()
    if knee is not None and knee.any():
        warped_mean, warped_std, _, _ = warped.result()
        mean, std = warped_mean.where(knee > 0, mean), warped_std.where(knee > 0, std)
    return mean, std, low, high


def _output_affine(data: Dataset, samples: Tensor) -> Affine:
    some = random_part(samples, max(EXAMPLES, MOMENT_VALUES // data.sample_values))
    mean, std, low, high = _moments("y", [(data, some)])
    if len(some) < len(samples):  # the range costs far less than the moments
        ends = [(each.amin(0), each.amax(0)) for each in _columns("y", [(data, samples)])]
        lows, highs = (torch.stack(each).double() for each in zip(*ends, strict=True))
        seen, low, high = high - low, low.minimum(lows.amin(0)), high.maximum(highs.amax(0))
        if (seen < (high - low) / 2).any():  # rare samples are far larger
            mean, std, _, _ = _moments("y", [(data, samples)])
    smallest = std[std > 0].min() if std.any() else std.new_ones(())
    constant = CONSTANT_OUTPUT_SCALE * _first_positive(mean.abs(), smallest)
    return Affine(mean, _first_positive(std, constant), low, high)


def fit_scaling(
    data: Dataset,
    samples: Tensor,
    unlabelled: Sequence[Dataset] = (),
    periodic: Collection[int] = (),
    warps_u: bool = True,
) -> Scaling:
    """Centre and scale alpha, u and each channel of y, and map each axis of x to [-1, 1]."""
    sources = [(data, samples), *((extra, torch.arange(len(extra))) for extra in unlabelled)]
    knee = coordinate_knees(data, samples)
    knee[list(periodic)] = 0
    _, std, low, high = _moments("x", sources)
    x = _centre_and_radius(warp(low, knee), warp(torch.where(std > 0, high, low), knee))
    return Scaling(
        alpha=_input_affine("alpha", sources, may_warp=True),
        u=_input_affine("u", sources, may_warp=warps_u),
        x=Affine(*x, low, high, knee),
        y=_output_affine(data, samples),
    )


def _check_clip(clip: float, y: Affine) -> None:
    if (y.shift.abs() > clip).any():
        raise ValueError(
            f"clip {clip:g} would cut off most of y, whose mean size is "
            f"{y.shift.abs().max():g}; it is a bound on |y| in physical units"
        )
    largest = torch.maximum(y.low.abs(), y.high.abs())
    if (largest > clip + 0.01 * y.scale).any():
        message = f"|y| reaches {largest.max():g}, which a clip of {clip:g} cuts off"
        warnings.warn(message, stacklevel=1)


def has_affine_branch(model: Surrogate) -> bool:
    """Such a branch is there because y is affine in u, which a warp would undo."""
    if isinstance(model, ModalMNO):
        return model.axes is not None
    branch = getattr(model, "u_branch", None)
    return isinstance(branch, MLP) and len(branch.layers) == 1


def _check_steps(data: Dataset, samples: Tensor) -> None:
    """Refuse float32 coordinates whose points have been rounded onto each other."""
    if not is_narrow(data.x):
        return
    points = data.take(samples[:1]).columns("x")[:COMPARED_POINTS]
    ordered = points.double().sort(0).values
    counts = (ordered.diff(dim=0) > 0).sum(0)
    sizes = ordered.abs().amax(0)
    steps = torch.finfo(points.dtype).eps * sizes
    # Its values are neighbours in float32, or it has one that is too large to hold a fraction.
    blurred = torch.where(counts > 0, ordered[-1] - ordered[0] <= 2 * steps * counts, steps >= 1)
    if blurred.any() and (distinct := len(points.unique(dim=0))) < 0.9 * len(points):
        axis = int(blurred.nonzero()[0])
        finding = f"leaves only {distinct} of {len(points)} points distinct"
        refuse(data.schema.titles("x")[axis], points.dtype, float(sizes[axis]), finding)


def check_scaling(
    model: Surrogate,
    fitted: Scaling,
    data: Dataset,
    samples: Tensor,
    unlabelled: Sequence[Dataset] = (),
) -> None:
    """Refuse a clip, or rounded inputs, that do not suit the data to which this was `fitted`."""
    if model.clip is not None:
        _check_clip(model.clip, fitted.y)
    _check_steps(data, samples)
    for each in (data, *unlabelled):
        check_precision(model.scaling or fitted, data.schema, alpha=each.alpha, u=each.u, x=each.x)


def scale_model(
    model: Surrogate, data: Dataset, samples: Tensor, unlabelled: Sequence[Dataset]
) -> None:
    """Give `model` a scaling, or widen the training ranges of the one that it has."""
    is_affine = has_affine_branch(model)
    fitted = fit_scaling(data, samples, unlabelled, model.periodic or (), warps_u=not is_affine)
    check_scaling(model, fitted, data, samples, unlabelled)
    if model.scaling is None:
        model.scaling = fitted
        return
    for name, new in fitted.named_children():
        old = getattr(model.scaling, name)
        if old is not None and old.table.shape == new.table.shape:
            old.low.copy_(old.low.cpu().minimum(new.low))
            old.high.copy_(old.high.cpu().maximum(new.high))
