"""A default batch grows until the kernels have a block for each of a GPU's multiprocessors.

The batches that suit a CPU would leave most of them idle. csrc/network.cpp and
csrc/cuda/spectral.cu cut the work.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mno_ext.data import Dataset
from mno_ext.data.batches import BatchShape, keeps_shared_points
from mno_ext.models import MLP, ModalMNO, OperatorModel, SpectralMNO
from mno_ext.ops.crossover import GPU_LAUNCH_BOUND

# The points or rows that a block takes at a time: under a matrix head, where each sample has its
# own points, and in a spectral layer.
TILE, OWN_TILE, GATED_TILE = 16, 64, 64
# A head's rows are cut in pieces of its padded width: at most this, and this if it is affine in u.
WIDEST_PIECE, AFFINE_PIECE = 256, 128
# The large model contracts theta with so many tasks at once, and more would add launches.
MOST_TASKS = 512
# A batch grows to at most this share of the samples, so that steps still differ in them.
MOST_SHARE = 0.5


def count_multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def for_modal(model: ModalMNO, batch: BatchShape, samples: int, multiprocessors: int) -> BatchShape:
    """For a process that draws from so many `samples`."""
    most = int(MOST_SHARE * samples)
    if model.axes is None:
        return replace(batch, inputs=max(batch.inputs, min(most, TILE * multiprocessors)))
    pieces = math.ceil(model.head.shape[:2].numel() / AFFINE_PIECE)
    tasks = TILE * math.ceil(multiprocessors / pieces)  # only they pass through the network
    return _grown(batch, min(most, tasks * batch.inputs))


def for_spectral(
    model: SpectralMNO, batch: BatchShape, samples: int, multiprocessors: int
) -> BatchShape:
    """For a process that draws from so many `samples`. Each frame gets equally many blocks."""
    tiles = math.ceil(math.prod(model.grid.padded) / GATED_TILE)
    blocks = max(1, min(tiles, multiprocessors // batch.tasks))
    return _grown(batch, min(int(MOST_SHARE * samples), math.ceil(multiprocessors / blocks)))


def for_separable(
    model: OperatorModel, batch: BatchShape, data: Dataset, samples: Tensor, multiprocessors: int
) -> BatchShape:
    """For a process that draws from these `samples`. Work that torch does is never made larger."""
    if not isinstance(model.trunk, MLP):
        return batch
    branches = [each for each in (model.alpha_branch, model.u_branch) if each is not None]
    most = int(MOST_SHARE * len(samples)) if all(isinstance(b, MLP) for b in branches) else 0
    if not keeps_shared_points(data):  # a sample is a tile, and a multiprocessor may hold two
        return replace(_grown(batch, min(most, 2 * multiprocessors)), points=OWN_TILE)

    # The branches share a launch, with a row for each task and one for each input.
    wanted = TILE * multiprocessors
    if len(branches) == 2:
        sizes = data.task_ids()[samples].bincount()
        inputs = min(batch.inputs, int(sizes.repeat_interleave(sizes).median()))
        wanted = inputs * min(MOST_TASKS, (wanted - TILE) // (inputs + 1))
    grown = _grown(batch, min(most, wanted))

    # The trunk's blocks make whole waves. Two share a tile's points if the head has rows for both.
    channels, tiles = model.channels or 1, math.ceil(batch.points / TILE)
    shares = channels * _size(grown) > WIDEST_PIECE and 2 * tiles <= multiprocessors
    wave = multiprocessors // 2 if shares else multiprocessors
    points = min(TILE * wave * math.ceil(tiles / wave), data.points)

    # With more samples than this, the point stage would leave the kernels.
    *hidden, head = (each for each in model.trunk.parameters() if each.ndim == 2)
    spare = GPU_LAUNCH_BOUND // points - sum(each.numel() for each in hidden)
    fused = spare // (channels * (head.shape[1] + 1))
    if fused < _size(batch):
        return batch
    return replace(_grown(batch, min(_size(grown), fused)), points=points)


def _size(batch: BatchShape) -> int:
    return batch.tasks * batch.inputs


def _grown(batch: BatchShape, samples: int) -> BatchShape:
    return replace(batch, tasks=max(batch.tasks, samples // batch.inputs))
