"""Millions of points: the memory of a step, and the rounding error of its sums."""

import copy
import subprocess
import sys

import pytest
import torch

import mno_ext as mno
from oracle import lively

STEP = """
import re, torch, mno_ext as mno

def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e3

model = mno.SeparableMNO(16, 64, 2, (32, 64, 64), 64, 3, "relu", clip=3.0)
alpha, u = torch.randn(32, 1, 16), torch.randn(32, 16, 64)
model(alpha, u, torch.rand(32, 16, 64, 2), target=torch.randn(32, 16, 64)).backward()
for x in (torch.rand(32, 16, 5120, 2), torch.rand(81920, 2)):
    target = torch.randn(32, 16, x.shape[-2])
    before = megabytes("VmRSS")
    model(alpha, u, x, target=target).backward()
    print(megabytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_step_stores_nothing_for_each_point():
    """One hidden layer would take 670 MB at these points, and the shared outputs 170 MB."""
    added = subprocess.run([sys.executable, "-c", STEP], capture_output=True, check=True).stdout
    per_sample, shared = map(float, added.split())
    assert per_sample < 20 and shared < 20


@pytest.mark.parametrize("machine", ["cpu-avx2", "gpu-float32"], indirect=True)
@pytest.mark.parametrize("leading", [(1,), ()], ids=["per-sample", "shared"])
def test_sums_over_millions_of_points_stay_accurate(machine, leading):
    """Repeated points are the worst case, since their rounding errors do not cancel."""
    model = lively(mno.SeparableMNO(3, 7, 2, (5, 9, 11), 16, 2))
    samples = 1 if leading else 5
    alpha, u = torch.randn(samples, 3), torch.randn(samples, 7)
    x, target = torch.rand(*leading, 64, 2), torch.rand(samples, 64) + 3

    exact = copy.deepcopy(model).double()
    with mno.backend("reference"):
        exact(alpha.double(), u.double(), x.double(), target=target.double()).backward()
    repeats = 100_000
    data = alpha, u, x.tile(repeats, 1), target.tile(repeats)
    model.to(machine.device)(*(t.to(machine.device) for t in data)).backward()
    for found, truth in zip(model.parameters(), exact.parameters(), strict=True):
        assert (found.grad.cpu() - truth.grad).norm() < 1e-4 * truth.grad.norm()
