"""Which channels of y span decades, and the scales that could suit them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.subsets import bounded_part, random_part

# The samples that are looked at, and the points of each.
EXAMPLES, POINTS = 512, 256
# Magnitudes span decades if they have these ratios between the quantiles 5% and 95%, and 25% and
# 75%. Normal values give 31 and 3.6, and a field that vanishes around a square up to 60 and 4.7.
VALUES_SPAN, SIZES_SPAN = (75.0, 5.0), (50.0, 6.0)
# Or if they have this ratio between the quantiles 1% and 99%, where normal values give 200.
TAILS_SPAN = 2000.0
# Relative to the largest value of its sample, a value is zero if it is this small, or if it has the
# wrong sign and is as small as a solver's noise.
ZERO, NOISE = 1e-12, 1e-6


@dataclass(frozen=True)
class Channel:
    """What the data says about one channel."""

    sign: int = 0  # 1 if it is never negative, -1 if it is never positive, and otherwise 0
    has_zeros: bool = False
    values_span: bool = False  # whether its values span decades
    sizes_span: bool = False  # whether the sizes of whole samples do
    is_level: bool = True  # whether the values within a sample span none


@dataclass(frozen=True)
class Examples:
    """Some training samples."""

    samples: Tensor  # (S,)
    y: Tensor  # (S, P, C) at some points, and NaN where masked
    sizes: Tensor  # (S, C), the root mean square over all points


def spans_decades(magnitudes: Tensor, ratios: tuple[float, float]) -> bool:
    magnitudes = magnitudes[magnitudes > 0].sort().values
    if not len(magnitudes):
        return False
    places = torch.tensor([0.01, 0.05, 0.25, 0.75, 0.95, 0.99]) * (len(magnitudes) - 1)
    lowest, least, small, large, most, highest = magnitudes[places.round().long()].tolist()
    is_wide = most >= ratios[0] * least and large >= ratios[1] * small
    return is_wide or (highest >= TAILS_SPAN * lowest and large >= ratios[1] / 2 * small)


def _values(chunk: Samples) -> Tensor:
    assert chunk.y is not None
    y = torch.atleast_3d(chunk.y).double()
    return y if chunk.mask is None else y.masked_fill(~chunk.mask[..., None], torch.nan)


def _peaks(y: Tensor) -> Tensor:
    return y.abs().nan_to_num(0).amax(1, keepdim=True).clamp(min=torch.finfo(y.dtype).tiny)


def relative_to_peak(y: Tensor) -> Tensor:
    return y / _peaks(y)


def read_examples(data: Dataset, train: Tensor) -> Examples:
    samples = random_part(bounded_part(data, train), EXAMPLES)
    order = torch.rand(data.points, generator=torch.Generator().manual_seed(0))
    values, sizes = [], []
    for chunk in data.chunks(samples):
        y = _values(chunk)
        peaks = _peaks(y)
        sizes.append((y / peaks).square().nanmean(1).sqrt() * peaks[:, 0])
        ranks = order[None] if chunk.mask is None else order + chunk.mask
        values.append(y.take_along_dim(ranks.topk(min(POINTS, data.points)).indices[..., None], 1))
    return Examples(samples, torch.cat(values), torch.cat(sizes))


def extremes(data: Dataset) -> Tensor:
    """(2, C): the least of y and of -y in all samples, relative to each sample's peak."""
    least = torch.full((2, data.channels or 1), torch.inf, dtype=torch.float64)
    for chunk in data.chunks(data.counted_samples()):
        y = relative_to_peak(_values(chunk))
        least = least.minimum(torch.stack([y, -y]).nan_to_num(torch.inf).amin((1, 2)))
    return least


def find_channels(data: Dataset, examples: Examples, always: bool) -> Sequence[Channel] | None:
    """None if nothing spans decades, unless they are wanted `always`."""
    y, sizes = examples.y, examples.sizes
    relative = relative_to_peak(y)
    magnitudes = y.abs().where(relative.abs() > ZERO, 0)
    found = []
    for channel in range(y.shape[2]):
        own = relative[..., channel]
        one_sign = not ((own < -NOISE).any() and (own > NOISE).any())
        values_span = one_sign and spans_decades(magnitudes[..., channel], VALUES_SPAN)
        found.append((values_span, spans_decades(sizes[:, channel], SIZES_SPAN)))
    if not (always or any(map(any, found))):
        return None
    # Held-out samples count here, since no scale may rule out a value that the data has.
    least = extremes(data)
    channels = []
    for channel, (values_span, sizes_span) in enumerate(found):
        side = int(least[:, channel].argmax())
        sign = (1, -1)[side] if least[side, channel] >= -NOISE and sizes[:, channel].any() else 0
        has_zeros = bool(least[side, channel] <= ZERO)
        is_level = not spans_decades(relative[..., channel].abs(), VALUES_SPAN)
        values_span = values_span and sign != 0
        channels.append(Channel(sign, has_zeros, values_span, sizes_span, is_level))
    return channels
