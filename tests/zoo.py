"""A small model of each kind, and a record of the kernels that a block of code runs."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from mno_ext.models import MODELS
from mno_ext.ops import native
from oracle import lively, sample

KINDS = [*MODELS, "pruned"]
every_kind = pytest.mark.parametrize("kind", KINDS)
both_layouts = pytest.mark.parametrize("x", [(2, 3), ()], ids=["per-sample", "shared"])
POINTS = 5

FORWARD = ["samples", "points"]
LOSS_STEP = [*FORWARD, "samples_backward"]  # the point stage finds its gradients with the loss
OUTPUT_STEP = [*FORWARD, "points", "samples_backward"]


def new(kind="separable", alpha_dim=2, u_dim=3, x_dim=2, ranks=(2, 3, 4), **options):
    architecture = MODELS["separable" if kind == "pruned" else kind]
    options = {"width": 6, "depth": 1} | options
    model = architecture(alpha_dim, u_dim, x_dim, ranks[: architecture.rank_counts[-1]], **options)
    return model.pruned(0.5) if kind == "pruned" else model


def make(kind="separable", **options):
    """A seeded model whose outputs are of order one."""
    torch.manual_seed(0)
    return lively(new(kind, **options))


def inputs(model, x=(2, 3), points=POINTS):
    """alpha (2, 1, m), u (2, 3, q) and x."""
    return sample(model, x=x, points=points)


def exact(model, *tensors):
    """Copies in float64, which runs on the reference."""
    return copy.deepcopy(model).double(), *(t.detach().double() for t in tensors)


def gradients(result, model, *tensors, **options):
    return torch.autograd.grad(result, [*tensors, *model.parameters()], **options)


def assert_near(found, expected, tolerance=1e-4):
    """Each tensor is within a relative distance of one that is not zero."""
    if isinstance(expected, torch.Tensor):
        found, expected = [found], [expected]
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        assert (a.double() - b).norm() < tolerance * b.norm()


@contextmanager
def runs(expected):
    """Asserts that the block launches just these kernels, in this order."""
    with launches() as calls:
        yield
    assert [call.args[0] for call in calls] == expected


@contextmanager
def launches():
    with mock.patch.object(native, "_launch", wraps=native._launch) as launch:
        yield launch.call_args_list
