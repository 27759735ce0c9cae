"""Fitting a model that meets conditions exactly.

A model that learns from labels alone is trained as usual, on its fast route, and the corrections on
the faces are then fitted to it. With a transform or a residual, it is trained through them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.data.subsets import random_part
from mno_ext.models import MLP, Affine, Exact, OperatorModel, Surrogate
from mno_ext.models.datasets import align, evaluating
from mno_ext.models.exact.conditions import Conditions, Transform
from mno_ext.models.exact.model import inside
from mno_ext.models.mean import kernels_in
from mno_ext.training.contradictions import check_conditions, rows_of, transform_parts
from mno_ext.training.options import Options

# The reaches that are tried, relative to the length of the axis. A shorter one must gain this much.
REACHES, GAIN = torch.logspace(0.5, -5, 12).tolist(), 0.01
# The samples and points on which they are compared, and that set the scale of a raw output.
SAMPLES, POINTS = 32, 2048

Finish = Callable[[Surrogate, Split], Surrogate]


def declared(options: Options) -> tuple[list[str], Transform | None]:
    given: Any = () if options.exact is None else options.exact
    given = list(given) if isinstance(given, list | tuple) else [given]
    texts, functions = [t for t in given if isinstance(t, str)], [f for f in given if callable(f)]
    if len(texts) + len(functions) < len(given) or len(functions) > 1:
        raise TypeError(
            "exact must be a condition like 'y(x=0) = 1', a function of (alpha, u, x, raw), or a "
            "list of conditions with one such function at most"
        )
    return texts, next(iter(functions), None)


def with_conditions(
    data: Dataset, model: str | Surrogate, options: Options
) -> tuple[str | Surrogate, Options, Finish]:
    """What to train, and the function that completes it. The options keep `exact` only if a
    model that is given by name is to be trained through it."""
    texts, function = declared(options)
    plain = replace(options, exact=None)
    if not (texts or function or isinstance(model, Exact)):
        return model, plain, lambda trained, _: trained
    was_trained_through = isinstance(model, Exact) and model.reach is None
    if isinstance(model, str):
        points = data.x.double() if data.shared_points else None
        parsed = Conditions(
            texts, function, data.schema, points, options.architecture.get("periodic")
        )
    else:
        data = align(model, data)
        if not isinstance(model, Exact):
            model = wrap(model, data, options)
        elif (texts or function) and (texts, function) != (model.conditions, model.transform):
            raise ValueError(f"this model keeps its own conditions: {'; '.join(model.conditions)}")
        assert isinstance(model, Exact)
        parsed = model.parsed
    check_conditions(
        parsed, data, [each.data.aligned_to(data.schema) for each in options.equations]
    )

    has_kernel = model == "kernel" if isinstance(model, str) else bool(kernels_in(model))
    if parsed.has_transform and has_kernel:
        raise ValueError(
            "a transform is for networks, and a kernel takes no steps; train a network, or give "
            "conditions on faces, like 'y(x=0) = 1'"
        )
    if parsed.has_transform or options.equations or (was_trained_through and not has_kernel):
        if has_kernel:
            raise ValueError("physics is for networks, and a kernel takes no steps")
        if options.density is not None or options.bounds is not None:
            raise ValueError("density and bounds go with conditions on faces only, and no physics")
        return model, options if isinstance(model, str) else plain, lambda trained, _: trained

    def around(member: Surrogate) -> Exact:
        if isinstance(model, Exact) and member is model.members[0]:
            return model
        return Exact(member, getattr(model, "conditions", texts), sensors=parsed.sensors).to(
            member._like().device
        )

    def finish(member: Surrogate, split: Split) -> Surrogate:
        result = around(member).eval()
        result.take_records()
        _choose_reach(result, align(result, data), split)
        return result

    if callback := options.callback:
        plain = replace(plain, callback=lambda each, record: callback(around(each), record))
    return model if isinstance(model, str) else inside(model), plain, finish


def wrap(model: Surrogate, data: Dataset, options: Options) -> Surrogate:
    """`model` inside the conditions of the options, if they have any."""
    texts, function = declared(options)
    if not (texts or function):
        return model
    if model.scaling is None:
        model.schema = replace(data.schema, samples={}) if data.schema.y else model.schema
        model.points = data.x.double() if data.shared_points else None
    result = Exact(model, texts, function).to(model._like().device)
    if model.scaling is not None:
        if result.parsed.has_transform:
            raise ValueError("a transform needs a new model, since a fitted one already gives y")
        result.take_records()
    return result


@torch.no_grad()
def _choose_reach(model: Exact, data: Dataset, split: Split) -> None:
    """A long reach suits an error that is smooth across the face, and a short one does no harm."""
    assert model.scaling is not None
    known, device = split.out_of_fold, model._like().device
    samples = random_part(split.validation if known is None else known.samples, SAMPLES)
    alpha, u, x, y, counted = rows_of(data, samples, POINTS, device)
    amplitude, scale = model.scaling.amplitude(alpha, u), model.scaling.y
    outputs: list[Tensor] = []

    def field(points: Tensor, _: list[int]) -> Tensor:
        if not outputs:  # every reach asks for the same points
            outputs.append(model.uncorrected(alpha, u, points))
            if known is not None and data.shared_points and data.mask is None:
                # The model has seen these samples, so use what it gave before, where there is any.
                gaps, nearest = KDTree(data.x.double().numpy()).query(points[0].cpu().numpy())
                unseen = known.y[known.rows(samples)][:, nearest].to(outputs[0])
                outputs[0] = unseen.where(points.new_tensor(gaps)[:, None] == 0, outputs[0])
        return outputs[0]

    def error(reach: list[float]) -> float:
        model.reach = reach
        found = scale.standardize(model.corrected(field, alpha, u, x), amplitude)
        return float((found - scale.standardize(y, amplitude))[counted].square().sum())

    spans = (model.scaling.x.high - model.scaling.x.low).expand(model.x_dim).tolist()
    lengths = [spans[face.axis] for face in model.parsed.faces]
    best = [REACHES[-1] * length for length in lengths]
    for index, length in enumerate(lengths):
        tried = [[*best[:index], share * length, *best[index + 1 :]] for share in REACHES]
        errors = [error(each) for each in tried]
        best = next(
            r for r, e in zip(tried, errors, strict=True) if not e > (1 + GAIN) * min(errors)
        )
    model.reach = best


@torch.no_grad()
def place_outputs(new: Sequence[Surrogate], data: Dataset, train: Tensor) -> None:
    """Mend the scale of y in those of these freshly scaled models that do not put out plain y."""
    for model in new:
        if isinstance(model, Exact) and model.parsed.has_transform:
            _scale_raw([each for each in new if each is not model], model, data, train)
        elif isinstance(model, OperatorModel) and type(model.trunk) is not MLP:
            _keep_zeros(model, data, train)


def _scale_raw(members: list[Surrogate], model: Exact, data: Dataset, train: Tensor) -> None:
    """By least squares if the transform is affine, and otherwise as plain numbers near 1."""
    device = next(model.parsed.buffers(), torch.empty(0)).device
    alpha, u, x, y, counted = rows_of(data, random_part(train, SAMPLES), POINTS, device)
    offset, factor, is_affine = transform_parts(model.parsed, alpha, u, x, y, bool(model.channels))
    rest, factor = (y - offset)[counted], factor[counted]
    shift = (factor * rest).sum(0) / factor.square().sum(0)
    scale = (rest - factor * shift).norm(dim=0) / factor.norm(dim=0)
    scale = scale.maximum(1e-6 * shift.abs())
    is_found = is_affine & scale.isfinite() & (scale > 0)
    shift, scale = shift.where(is_found, 0), scale.where(is_found, 1)
    for member in members:
        assert member.scaling is not None
        member.scaling.y, member.clip = Affine(shift, scale, shift - scale, shift + scale), None


def _keep_zeros(model: OperatorModel, data: Dataset, train: Tensor) -> None:
    """Where a user's trunk vanishes, the output is the shift of y. So if y has one value at those
    points, that value is the shift, and not the mean."""
    assert model.scaling is not None
    like, scaling = model._like(), model.scaling.to(model._like().device)
    points = 8 * POINTS if data.shared_points else POINTS
    alpha, u, x, y, counted = rows_of(data, random_part(train, SAMPLES), points, like.device)
    inputs = (scaling.alpha, alpha), (scaling.u, u), (scaling.x, x)
    with evaluating(model):
        raw = model.compute(*(a and a.standardize(v).to(like.dtype) for a, v in inputs)).abs()  # type: ignore[arg-type]
    raw, warped = torch.atleast_3d(raw)[counted], scaling.y.warped(y, scaling.amplitude(alpha, u))
    for channel, values in enumerate(warped[counted].T):
        pinned = values[raw[:, channel] <= 1e-7 * raw[:, channel].max()]
        if len(pinned) > 1 and pinned.std() < 1e-3 * (unit := scaling.y.scale[channel]):
            level = pinned.median()
            scaling.y.shift[channel] = level * (level.abs() > 1e-6 * unit)
