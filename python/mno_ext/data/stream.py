"""Batches from data that stays on disk, in bounded memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mno_ext.data.batches import Batches, BatchShape
from mno_ext.data.dataset import Dataset, Samples

# The shuffle buffer holds this many values, 256 MB as float32. It is renewed a segment at a time,
# so that no step waits long.
BUFFER_VALUES, SEGMENTS = 1 << 26, 8
# Files are often sorted by task, so a segment mixes this many runs of samples where it can.
BLOCKS_PER_SEGMENT = 256
# Values renewed for each step. Reading them takes a fraction of a step on a CPU.
VALUES_PER_STEP = 1 << 17


def needs_streaming(data: Dataset, samples: Tensor) -> bool:
    return data.on_disk and len(samples) * data.sample_values > BUFFER_VALUES


class StreamedBatches:
    """Draws from the segments of a shuffle buffer in turn, and renews them one by one.

    Each pass deals all blocks of `samples` out to segments anew, so every sample weighs the same.
    What the buffer holds follows from the number of draws, so a resumed run finds the same.
    """

    def __init__(
        self,
        data: Dataset,
        samples: Tensor,
        shape: BatchShape,
        stage: Callable[[Dataset, Tensor, int], Batches],
        seed: int,
    ) -> None:
        self.data, self.samples, self.stage, self.seed = data, samples.sort().values, stage, seed
        self.shape, self.rng, self.draws = shape, np.random.default_rng(seed), 0
        held = max(1, BUFFER_VALUES // data.sample_values)
        self.slots = min(SEGMENTS, max(1, held // (shape.tasks * shape.inputs)))
        size = held // self.slots
        self.block = max(1, size // BLOCKS_PER_SEGMENT, min(shape.inputs, size // shape.tasks))
        self.blocks = -(-len(samples) // self.block)
        self.segments_per_pass = -(-self.blocks // (size // self.block))
        self.draws_per_renewal = max(1, size * data.sample_values // VALUES_PER_STEP)
        self.segments: dict[int, Batches] = {}

    def draw(self) -> Samples:
        oldest = self.draws // self.draws_per_renewal
        number = oldest + self.draws % self.slots
        self.draws += 1
        self.segments.pop(oldest - 1, None)
        if number not in self.segments:
            self.segments[number] = self._read(number)
            self.segments[number].rng = self.rng
        return self.segments[number].draw()

    def _read(self, number: int) -> Batches:
        passes, part = divmod(number, self.segments_per_pass)
        order = np.random.default_rng([self.seed, passes]).permutation(self.blocks)
        blocks = np.sort(order[part :: self.segments_per_pass])
        places = (blocks[:, None] * self.block + np.arange(self.block)).ravel()
        rows = self.data.take(self.samples[places[places < len(self.samples)]])
        segment = Dataset(**rows._asdict())
        return self.stage(segment, torch.arange(len(segment)), self.seed + number)

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.rng.bit_generator.state, "draws": self.draws}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state, self.draws = state["generator"], state["draws"]
        self.segments.clear()
