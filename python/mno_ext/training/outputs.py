"""Put each channel of y on its scale: linear, logarithmic, or relative to an amplitude."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.subsets import inputs_only
from mno_ext.models import OutputScale, Scaling, Surrogate, warp
from mno_ext.models.support.judging import Judge
from mno_ext.training.amplitude import fit_growth, radial
from mno_ext.training.decades import (
    NOISE,
    ZERO,
    Channel,
    Examples,
    extremes,
    read_examples,
    relative_to_peak,
)

# The knee of a channel with no zeros, relative to a typical value. Its scale is then a logarithm.
DEEP_KNEE = 1e-18
# Adapting cannot make up for an amplitude that is off by this factor in this share of the samples.
FAR_OFF, FAR_SHARE = 30.0, 0.1


@dataclass(frozen=True)
class Scales:
    """Makes the scaling for any kinds of channels, from the `linear` one."""

    linear: Scaling
    data: Dataset
    examples: Examples
    channels: Sequence[Channel]
    linear_in_u: bool  # whether the model is, so that its scaling must keep y linear in u

    def of(self, kinds: Sequence[str]) -> Scaling:
        """A channel that spans decades keeps its sign, even on a linear scale."""
        pairs, old = list(zip(self.channels, kinds, strict=True)), self.linear.y
        sign = torch.tensor([c.sign * (c.values_span or kind != "linear") for c, kind in pairs])
        sized = torch.tensor([k == "amplitude" or (k == "log" and c.sizes_span) for c, k in pairs])
        if not (sign.any() or sized.any()):
            return self.linear
        scaling = copy.deepcopy(self.linear)
        growth = self._growth(scaling, self.examples.sizes * sized) if sized.any() else None
        scaling.y = OutputScale(old.shift, old.scale, old.low, old.high, None, sign, growth)
        y = self.warped(scaling)
        knee = [_knee(y[..., [i]], c) if k == "log" else 0 for i, (c, k) in enumerate(pairs)]
        scaling.y = new = OutputScale(old.shift, old.scale, old.low, old.high, knee, sign, growth)
        warped = warp(y, new.knee).flatten(0, 1)
        mean = warped.nanmean(0)
        spread = (warped - mean).square().nanmean(0).sqrt().clamp(min=1e-6)
        changed = torch.tensor([kind != "linear" for kind in kinds])
        new.shift.copy_(mean.where(changed, old.shift))
        new.scale.copy_(spread.where(changed, old.scale))
        return scaling

    def warped(self, scaling: Scaling) -> Tensor:
        """The examples' y (S, P, C) on the scale of learning."""
        alpha, u, *_ = inputs_only(self.data).take(self.examples.samples)
        return scaling.y.warped(self.examples.y, scaling.amplitude(alpha, u))

    def _growth(self, scaling: Scaling, sizes: Tensor) -> Tensor:
        """This also makes u radial, if the outputs follow its size."""
        alpha, u, *_ = inputs_only(self.data).take(self.examples.samples)
        plain = scaling.u
        if plain is not None and u is not None and (found := radial(self.data.schema, plain, u)):
            scaling.u = found
            growth = fit_growth(scaling, alpha, u, sizes, self.linear_in_u)
            powers = growth[1, scaling.y.high > scaling.y.low]
            if (powers == 1).all() if self.linear_in_u else powers.any():
                return growth
        scaling.u = plain
        return fit_growth(scaling, alpha, u, sizes, self.linear_in_u)


def _knee(y: Tensor, channel: Channel) -> float:
    """For the examples (S, P, 1) of one channel."""
    sizes = y.abs().where(relative_to_peak(y).abs() > NOISE, torch.nan)
    typical = float(sizes.nanmedian(1).values.nanquantile(0.05).nan_to_num(1))  # of a small sample
    return typical if channel.has_zeros else DEEP_KNEE * typical


def share_outputs(source: Scaling | None, learners: Sequence[Surrogate]) -> None:
    """Give newly scaled models the scale of y in `source`, and that of the inputs that it reads."""
    for learner in learners if source and isinstance(source.y, OutputScale) else ():
        for name in ("alpha", "u", "y"):
            setattr(learner.scaling, name, copy.deepcopy(getattr(source, name)))


def check_on_scale(model: Surrogate, data: Dataset) -> None:
    """Refuse data that a fitted model could never give."""
    if model.scaling is None or not isinstance(y := model.scaling.y, OutputScale):
        return
    least, kinds = extremes(data), model.scaling.output_kinds()
    for channel, name in enumerate(model.schema.titles("y")):
        if not (sign := int(y.sign[channel])):
            continue
        own, other = ("positive", "negative")[::sign]
        lowest = least[int(sign < 0), channel]
        is_pure = kinds[channel] == "log" and y.shift[channel].abs() > -0.75 * math.log(DEEP_KNEE)
        if lowest < -NOISE or (is_pure and lowest <= ZERO):
            raise ValueError(
                f"this model keeps {name} {own}, but the new data has "
                f"{other if lowest < -NOISE else 'zero'} values of it. A model keeps its scale "
                "when it is adapted, so train a new one on all the data"
            )
    if "amplitude" in kinds:
        _check_amplitude(model, model.scaling, data)


def _check_amplitude(model: Surrogate, scaling: Scaling, data: Dataset) -> None:
    """The amplitude is a formula that was fitted to the old inputs, and may fail beyond them."""
    examples = read_examples(data, data.counted_samples())
    rows, device = inputs_only(data).take(examples.samples), scaling.y.table.device
    alpha, u = (each if each is None else each.to(device) for each in (rows.alpha, rows.u))
    amplitude = scaling.amplitude(alpha, u)
    assert amplitude is not None
    is_new = torch.zeros(len(amplitude), dtype=torch.bool)
    for finding in Judge(model)(rows):
        is_new |= finding.rows
    factors = (examples.sizes / amplitude[:, 0].cpu()).log().abs().exp()
    factors = factors.where(is_new[:, None] & (examples.sizes > 0), 1)
    worst = factors.quantile(1 - FAR_SHARE, 0, interpolation="higher").tolist()
    names = model.schema.titles("y")
    for name, kind, factor in zip(names, scaling.output_kinds(), worst, strict=False):
        if kind == "amplitude" and not factor <= FAR_OFF:
            raise ValueError(
                f"this model learns {name} relative to an amplitude that was fitted to its "
                f"training inputs, and at the new inputs that is off by a factor of {factor:.3g}. "
                "A model keeps its scale when it is adapted, so train a new one on all the data"
            )
