"""An input as a bounded number of features, in which a unit weighs the same for each quantity."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..records import check_shapes
from ..scaling import warp

# The values of longer functions are summed with random signs into this many features. That keeps
# lengths and angles to within a few percent, at the cost of one pass.
SKETCH = 384
SUMMARIES = ("the minimum", "the maximum", "the RMS")


def scrambled(start: int, count: int) -> Tensor:
    """Numbers in [0, 1) that look random, and are the same under every release of torch."""
    bits = torch.arange(start + 1, start + count + 1) % (1 << 32)
    for _ in range(3):
        bits = ((bits >> 16) ^ bits) * 0x45D9F3B % (1 << 32)
    return ((bits >> 16) ^ bits).double() / (1 << 32)


@functools.lru_cache(maxsize=4)
def _buckets(count: int) -> tuple[Tensor, Tensor]:
    draws = (scrambled(0, count) * 2 * SKETCH).long()
    return draws // 2, 1 - 2 * (draws % 2).double()


def _rms(values: Tensor, largest: Tensor) -> Tensor:
    unit = largest.clamp(min=torch.finfo(values.dtype).tiny)
    return (values / unit[:, None]).norm(dim=1) * unit / math.sqrt(values.shape[1])


@dataclass(frozen=True, eq=False)
class Features:
    """An input is S separate numbers and F sampled functions."""

    # (S, 6): the column; the knee, shift and gain that standardize it; and its standardized range.
    numbers: Tensor
    # (F, 5): the first column and the one after the last, and the gain. A function whose size spans
    # decades is first divided by its RMS, and has a knee and a gain for that RMS.
    functions: Tensor
    levels: Tensor  # (L, 2): a row of `numbers` that is a sweep, and a standardized level of it

    def check(self, columns: int) -> None:
        check_shapes(self, numbers=(None, 6), functions=(None, 5), levels=(None, 2))
        places = torch.cat([self.numbers[:, 0], self.functions[:, 0], self.functions[:, 1] - 1])
        if (
            ((places < 0) | (places >= columns)).any()
            or ((self.levels[:, 0] < 0) | (self.levels[:, 0] >= len(self.numbers))).any()
            or len(self.numbers) + sum(s.stop - s.start for s in self.spans()) != columns
        ):
            raise ValueError("the features of the support do not fit the model's columns")

    def spans(self) -> list[slice]:
        return [slice(int(start), int(stop)) for start, stop in self.functions[:, :2].tolist()]

    def __len__(self) -> int:
        sampled = sum(span.stop - span.start for span in self.spans())
        return len(self.numbers) + len(self.functions) + min(sampled, SKETCH)

    def summary(self, values: Tensor) -> Tensor:
        """(B, S + 3 F): the numbers, and the `SUMMARIES` of each function."""
        columns = [values[:, self.numbers[:, 0].long()]]
        for span in self.spans():
            low, high = values[:, span].amin(1), values[:, span].amax(1)
            columns.append(torch.stack([low, high, _rms(values[:, span], high.maximum(-low))], 1))
        return torch.cat(columns, 1)

    def __call__(self, values: Tensor, summary: Tensor) -> tuple[Tensor, Tensor]:
        """The features (B, k), and the same with numbers in their range and on their levels."""
        _, knee, shift, gain, low, high = self.numbers.T
        numbers = (warp(summary[:, : len(knee)], knee) - shift) * gain
        sizes, (_, _, gain, knee, size_gain) = summary[:, len(knee) + 2 :: 3], self.functions.T
        gains = torch.where(knee > 0, gain / sizes.hypot(knee), gain)
        parts = [values[:, span] * gains[:, at, None] for at, span in enumerate(self.spans())]
        sampled = torch.cat([values[:, :0], *parts], 1)
        if sampled.shape[1] > SKETCH:
            buckets, signs = _buckets(sampled.shape[1])
            sketch = sampled.new_zeros(len(values), SKETCH)
            sampled = sketch.scatter_add_(1, buckets.expand_as(sampled), sampled.mul_(signs))
        features = torch.cat([numbers, warp(sizes, knee) * size_gain, sampled], 1)
        snapped = torch.cat([numbers.clamp(low, high), features[:, len(low) :]], 1)
        for row in self.levels[:, 0].unique().long().tolist():
            snapped[:, row] = nearest(self.levels[self.levels[:, 0] == row, 1], numbers[:, row])
        return features, snapped


def nearest(levels: Tensor, values: Tensor) -> Tensor:
    """The closest of the ascending `levels` to each value."""
    return levels[torch.bucketize(values.contiguous(), levels[1:] / 2 + levels[:-1] / 2)]
