"""Standardized samples kept on the training device, and the batches drawn from them.

The expected loss of a batch is the loss of Def. 2.6: every sample weighs the same, however many
inputs its task has and however many points it has. Drawing never waits for the device.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.dataset import Dataset, Samples
from mno_ext.data.subsets import inputs_only

# Takes an array's name and values in physical units.
Standardize = Callable[[str, Tensor], Tensor]
# Gives the y of some samples, for a scale that depends on their inputs.
Targets = Callable[[Samples], Any]


@dataclass(frozen=True)
class BatchShape:
    """A batch is tasks x inputs x points, or smaller if the data is."""

    tasks: int
    inputs: int
    points: int


class WholeFrames(Samples):
    """A batch whose points are the nodes of some frames of a model's grid, in order."""

    numbers: Tensor  # (1 or samples, frames of each)


def send(indices: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU may wait for its earlier work, unless it starts from pinned memory."""
    return (
        indices.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else indices.to(device)
    )


def keeps_shared_points(data: Dataset) -> bool:
    """Whether batches share their points. A mask that hides most of a sample's rules it out."""
    if data.mask is None or not data.shared_points:
        return data.shared_points
    counts = data.point_counts()
    return bool(4 * counts[counts > 0].min() >= data.points)


class _SharedPoints:
    """Points in a random order, so that a random subset is a contiguous window of each row."""

    def __init__(self, x: Tensor, y: Tensor, mask: Tensor | None, count: int, window: int) -> None:
        self.x, self.y, self.mask, self.count, self.window = x, y, mask, count, window

    def take(self, samples: Tensor, offset: int) -> tuple[Tensor, Tensor, Tensor | None]:
        start = offset % self.count if self.window < self.count else 0

        def rows(values: Tensor) -> Tensor:
            picked = values.narrow(1, start, self.window).index_select(0, samples.flatten())
            return picked.unflatten(0, samples.shape)

        mask = None if self.mask is None else rows(self.mask)
        return self.x.narrow(0, start, self.window), rows(self.y), mask


class _Frames:
    """Shared points in whole frames (K, S), of which each sample gives its own few."""

    STRIDE = (5**0.5 - 1) / 2  # spreads the frames of a batch evenly

    def __init__(self, x: Tensor, y: Tensor, mask: Tensor | None, count: int) -> None:
        self.x, self.y, self.mask, self.count = x, y, mask, count

    def choose(self, samples: Tensor, offset: int) -> Tensor | None:
        """The frames (A, I, count) of samples that are numbered on the CPU, or None for all."""
        if self.count == len(self.x):
            return None
        # A sweep has no offset, and must not repeat the same few frames in each of its batches.
        turns = torch.arange(samples.numel()).view_as(samples) if offset else samples
        turns = turns[..., None] * self.count + torch.arange(self.count)
        shares = (turns * self.STRIDE + offset % (1 << 20) / (1 << 20)) % 1
        return send((shares * len(self.x)).long() % len(self.x), self.x.device)

    def take(self, samples: Tensor, frames: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        at = samples if frames is None else (samples[..., None], frames)
        x = self.x.flatten(0, 1) if frames is None else self.x[frames].flatten(2, 3)
        return x, self.y[at].flatten(2, 3), None if self.mask is None else self.mask[at].flatten(2)


class _OwnPoints:
    """Each sample's points end to end, without padding. Every sample gives equally many."""

    def __init__(self, x: Tensor, y: Tensor, counts: Tensor, window: int) -> None:
        self.x, self.y, self.counts = x, y, counts
        self.starts = counts.cumsum(0) - counts
        self.window = torch.arange(window)

    def take(self, samples: Tensor, offset: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """For samples that are numbered on the CPU, where their points are picked too."""
        samples = samples[..., None]
        points = self.starts[samples] + (self.window + offset) % self.counts[samples]
        points = send(points, self.x.device)
        return self.x[points], self.y[points], None


class Batches:
    """Batches from some of a dataset's samples. `rng` is all the state that drawing changes."""

    def __init__(
        self,
        data: Dataset,
        samples: Tensor,
        shape: BatchShape,
        standardize: Standardize,
        *,
        seed: int,
        device: torch.device,
        dtype: torch.dtype,
        targets: Targets = lambda chunk: chunk.y,
        frames: Tensor | None = None,
        frame_numbers: Tensor | None = None,
    ) -> None:
        """`frames` (K, S) groups the numbers of shared points, for batches of whole groups. With
        their `frame_numbers` (K,) in a model's grid, the batches are `WholeFrames`."""
        self.frame_numbers = frame_numbers
        self.data, self.standardize, self.device, self.dtype = data, standardize, device, dtype
        self.targets, self.rng = targets, np.random.default_rng(seed)
        tasks, order = data.task_ids()[samples].sort(stable=True)
        samples = samples[order]
        counts = data.point_counts()[samples]

        self.alpha = None if data.alpha is None else self._stage_input("alpha", samples)
        self.u = None if data.u is None else self._stage_input("u", samples)
        shuffled = torch.from_numpy(self.rng.permutation(data.points))
        self.points: _SharedPoints | _Frames | _OwnPoints
        if frames is not None:
            self.points = self._stage_frames(samples, frames, shape.points)
            weights = np.ones(len(samples))
        elif keeps_shared_points(data):
            self.points = self._stage_shared_points(samples, shuffled, shape.points)
            # A masked mean weighs a sample by its points; drawing it less often undoes that.
            weights = 1 / counts.numpy()
        else:
            self.points = self._stage_own_points(samples, shuffled, counts, shape.points)
            weights = np.ones(len(samples))

        # Samples lie along a line, task after task, each taking up the length of its weight.
        self.sample_edges = np.concatenate([[0], weights.cumsum()])
        sizes = tasks.unique_consecutive(return_counts=True)[1].numpy()
        self.task_starts = np.concatenate([[0], sizes.cumsum()])
        self.task_edges = self.sample_edges[self.task_starts]
        total = min(shape.tasks * shape.inputs, len(samples))
        typical_size = int(np.median(sizes.repeat(sizes)))
        inputs = min(typical_size, max(shape.inputs, total // len(sizes)))
        self.shape = BatchShape(max(1, total // inputs), inputs, min(shape.points, data.points))

    def __len__(self) -> int:
        return len(self.sample_edges) - 1

    def draw(self) -> Samples:
        """A random batch: alpha is (A, 1, m) if there is a u, and the rest lead with (A, I)."""
        count, inputs = self.shape.tasks, self.shape.inputs
        # One draw from each of n equal stretches of the line: unbiased, and with few repeats.
        places = (np.arange(count) + self.rng.random(count)) / count * self.task_edges[-1]
        tasks = self.task_edges[1:-1].searchsorted(places, side="right")[:, None]
        within = (np.arange(inputs) + self.rng.random((count, inputs))) / inputs
        places = self.task_edges[tasks] * (1 - within) + self.task_edges[tasks + 1] * within
        samples = self.sample_edges.searchsorted(places, side="right") - 1
        samples = samples.clip(self.task_starts[tasks], self.task_starts[tasks + 1] - 1)  # rounding
        return self._take(torch.from_numpy(samples), offset=int(self.rng.integers(1 << 40)))

    def sweep(self) -> Iterator[Samples]:
        """Every sample once, always at the same points, in batches that lead with (B, 1)."""
        samples = torch.arange(len(self))[:, None]
        for piece in samples.split(self.shape.tasks * self.shape.inputs):
            yield self._take(piece, offset=0)

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["generator"]

    def _take(self, on_host: Tensor, offset: int) -> Samples:
        samples = send(on_host, self.device)
        tasks = samples if self.u is None else samples[:, :1]  # one input must span the batch
        alpha = None if self.alpha is None else self.alpha[tasks]
        u = None if self.u is None else self.u[samples]
        if isinstance(self.points, _OwnPoints):
            return Samples(alpha, u, *self.points.take(on_host, offset))
        if isinstance(self.points, _SharedPoints):
            return Samples(alpha, u, *self.points.take(samples, offset))
        frames, numbers = self.points.choose(on_host, offset), self.frame_numbers
        if numbers is None:
            return Samples(alpha, u, *self.points.take(samples, frames))
        batch = WholeFrames(alpha, u, *self.points.take(samples, frames))
        batch.numbers = numbers[None] if frames is None else numbers[frames.flatten(0, 1)]
        return batch

    def _stage(self, name: str, pieces: Iterator[Tensor], rows: int) -> Tensor:
        """Standardize piece by piece into one tensor, so that there is never a second copy."""
        staged, start = torch.empty(0), 0
        for piece in pieces:
            if start == 0:
                staged = torch.empty(rows, *piece.shape[1:], dtype=self.dtype, device=self.device)
            staged[start : start + len(piece)] = self.standardize(name, piece)
            start += len(piece)
        return staged

    def _stage_input(self, name: str, samples: Tensor) -> Tensor:
        pieces = (getattr(chunk, name) for chunk in inputs_only(self.data).chunks(samples))
        return self._stage(name, pieces, len(samples))

    def _stage_shared_points(self, samples: Tensor, order: Tensor, window: int) -> _SharedPoints:
        count = self.data.points
        if window < count:  # repeat the start, so that a window may run past the end
            order = torch.cat([order, order[:window]])
        return _SharedPoints(*self._stage_in_order(samples, order), count, min(window, count))

    def _stage_frames(self, samples: Tensor, frames: Tensor, points: int) -> _Frames:
        x, y, mask = self._stage_in_order(samples, frames.flatten())
        mask = None if mask is None else mask.unflatten(1, frames.shape)
        count = min(len(frames), max(1, points // frames.shape[1]))
        return _Frames(x.unflatten(0, frames.shape), y.unflatten(1, frames.shape), mask, count)

    def _stage_in_order(
        self, samples: Tensor, order: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        data = self.data
        x = self._stage("x", iter([data.x[order]]), len(order))
        pieces = (self.targets(chunk)[:, order] for chunk in data.chunks(samples))
        y = self._stage("y", pieces, len(samples))
        mask = None
        if data.mask is not None:
            masks = [chunk.mask for chunk in data.chunks(samples) if chunk.mask is not None]
            mask = torch.cat(masks)[:, order].to(self.device)
            x[~mask.any(0)] = 0
            y[~mask] = 0
        return x, y, mask

    def _stage_own_points(
        self, samples: Tensor, order: Tensor, counts: Tensor, window: int
    ) -> _OwnPoints:
        def pieces(name: str) -> Iterator[Tensor]:
            for chunk in self.data.chunks(samples):
                assert chunk.y is not None
                values = (
                    self.targets(chunk) if name == "y" else chunk.x.expand(len(chunk.y), -1, -1)
                )
                values = values[:, order]
                yield values.flatten(0, 1) if chunk.mask is None else values[chunk.mask[:, order]]

        x, y = (self._stage(name, pieces(name), int(counts.sum())) for name in ("x", "y"))
        return _OwnPoints(x, y, counts, min(window, int(counts.max())))
