"""The edges of the conformal bands that a model carries."""

import math

from torch import Tensor

from mno_ext.data import Samples
from mno_ext.models import Exact, OutputScale, Rollout, Surrogate
from mno_ext.models.datasets import physical_outputs, warped_outputs
from mno_ext.models.morphed import on_reference
from mno_ext.models.records import fingerprint
from mno_ext.models.rollout.watching import growth
from mno_ext.models.widths import factors


def has_bands(model: Surrogate) -> bool:
    """Whether the model has bands that were calibrated for its present weights."""
    return model.bands is not None and model.bands.weights == fingerprint(model)


def check_bands(model: Surrogate) -> None:
    if model.bands is None:
        raise ValueError("this model has no bands; train it with a coverage, or calibrate it")
    if not has_bands(model):
        raise ValueError(
            "the weights have changed since the bands were calibrated; calibrate again"
        )


def band_edges(model: Surrogate, y: Tensor, inputs: Samples) -> tuple[Tensor, Tensor]:
    """The low and high edges around the model's outputs `y` (B, J, C) for `inputs` and their x."""
    model, inputs = on_reference(model, inputs)
    assert model.bands is not None
    width, limit = model.bands.half_width.to(y), model.clip or math.inf
    if isinstance(model, Rollout):
        width = width * growth(model, inputs)
    elif model.bands.widths is not None:
        width = model.bands.widths.scale * factors(model, model.bands.widths, inputs, y)
    low, high = y - width, y + width
    if (scaling := model.scaling) is not None and isinstance(scaling.y, OutputScale):
        warped = warped_outputs(scaling, inputs, y)
        low = physical_outputs(scaling, inputs, warped - width).minimum(y)
        high = physical_outputs(scaling, inputs, warped + width).maximum(y)
    if isinstance(model, Exact):
        is_known = model.is_known(*inputs[:3]).to(y.device)
        low, high = y.where(is_known, low), y.where(is_known, high)
    return low.clamp(min=-limit), high.clamp(max=limit)


def describe_bands(model: Surrogate) -> str:
    """A sentence that says how wide each channel's band is."""
    assert model.bands is not None and model.scaling is not None
    forms = {
        "linear": lambda width: f"+- {width:.3g}",
        "log": lambda width: f"times or divided by {1 + float(f'{math.expm1(width):.3g}'):g}",
        "amplitude": lambda width: f"+- {100 * width:.3g}% of the sample's amplitude",
    }
    kinds, names = model.scaling.output_kinds(), model.schema.titles("y")
    own = model.bands.widths
    widths = (model.bands.half_width if own is None else own.scale).tolist()
    parts = (f"{forms[k](w)} for {n}" for k, w, n in zip(kinds, widths, names, strict=True))
    start = f"The {100 * model.bands.coverage:g}% bands are"
    if isinstance(model, Rollout):
        return f"{start} the prediction {', '.join(parts)} at first, and widen as errors add up."
    if own is None:
        return f"{start} the prediction {', '.join(parts)}."
    return f"{start} typically the prediction {', '.join(parts)}; each has a width of its own."
