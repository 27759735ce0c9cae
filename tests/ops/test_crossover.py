"""Which stages "auto" gives to the kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mno_ext as mno
from mno_ext.ops import crossover
from zoo import assert_near, exact, gradients, inputs, launches, make


@pytest.fixture
def small_calls_are_fused():
    """Overrides conftest's, to leave the real limits in place."""


class Stages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.native = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mno_ext":
            self.native.add(operator._opname.split("_")[0])
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("sizes", "x", "native"),
    [
        ({}, (3, 64), {"samples", "points"}),
        ({}, (1,), {"samples", "points"}),
        ({}, (3, 2), {"samples"}),
        ({"width": 8}, (3, 5), {"samples"}),
        ({"ranks": (64, 128, 128)}, (64,), {"points"}),
        ({"u_dim": 4096}, (64,), {"points"}),
        ({"channels": 200}, (64,), {"points"}),
        ({"width": 512}, (64,), set()),
    ],
)
def test_auto_leaves_to_torch_what_it_does_faster(sizes, x, native):
    model = mno.SeparableMNO(**{"alpha_dim": 2, "u_dim": 5, "x_dim": 1} | sizes)
    arguments = torch.rand(3, 2), torch.rand(3, model.u_dim), torch.rand(*x, 1)
    with Stages() as stages:
        model(*arguments).sum().backward()
    assert stages.native == native


@pytest.mark.parametrize("kind", ["mionet", "pruned"])
def test_large_branches_go_to_torch_and_leave_the_sparse_sum_fused(kind):
    model = make(kind, u_dim=40_000)
    arguments = inputs(model)
    with launches() as calls:
        found = gradients(model(*arguments).sum(), model)
    name, _, _, alpha_branch, u_branch, *_ = calls[0].args
    assert name == "samples" and len(alpha_branch) == len(u_branch) == 1
    double, *arguments = exact(model, *arguments)
    assert_near(found, gradients(double(*arguments).sum(), double))


def test_a_gpu_fuses_narrow_heads_at_any_size_and_matrix_heads_when_small():
    def fused(groups, samples, points):
        x, coefficients = torch.empty(groups, points, 2), torch.empty(groups, samples, 1, 65)
        layers = [torch.empty(64, 2), torch.empty(64), torch.empty(64, 64), torch.empty(64)]
        return crossover.points_faster(x, coefficients, layers)

    with torch.device("meta"):  # any device but the CPU takes the GPU's rules
        assert fused(10**5, 1, 512) and fused(1, 256, 8192)
        assert not fused(1, 10**5, 8192) and not fused(10**6, 1, 1)
