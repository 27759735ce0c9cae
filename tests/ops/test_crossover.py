"""Which stages "auto" gives to the kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mno_ext as mno
from mno_ext.ops import crossover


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
        ({"ranks": (64, 128, 128)}, (64,), {"points"}),
        ({"u_dim": 4096}, (64,), {"points"}),
        ({"width": 512}, (64,), set()),
    ],
)
def test_auto_leaves_to_torch_what_it_does_faster(sizes, x, native):
    model = mno.SeparableMNO(**{"alpha_dim": 2, "u_dim": 5, "x_dim": 1} | sizes)
    inputs = torch.rand(3, 2), torch.rand(3, model.u_dim), torch.rand(*x, 1)
    with Stages() as stages:
        model(*inputs).sum().backward()
    assert stages.native == native


def test_a_gpu_fuses_narrow_heads_at_any_size_and_matrix_heads_when_small():
    def fused(groups, samples, points):
        x, coefficients = torch.empty(groups, points, 2), torch.empty(groups, samples, 1, 65)
        layers = [torch.empty(64, 2), torch.empty(64), torch.empty(64, 64), torch.empty(64)]
        return crossover.points_faster(x, coefficients, layers)

    with torch.device("meta"):  # any device but the CPU takes the GPU's rules
        assert fused(10**5, 1, 512) and fused(1, 256, 8192)
        assert not fused(1, 10**5, 8192) and not fused(10**6, 1, 1)
