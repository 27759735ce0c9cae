"""The emulation must notice the faults that it is there to find."""

import pytest
import torch

import mno_ext as mno
from emulation.harness import ROOT, Emulated, emulated
from mno_ext.training.soap import Soap
from oracle import assert_matches, lively, sample
from spectral_layer_cases import arguments
from spectral_layer_cases import assert_matches as assert_layers_match

pytestmark = pytest.mark.parametrize("machine", ["emulated-float32"], indirect=True)

BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted((ROOT / "csrc" / "cuda").glob("*.cuh"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "barrier();" in line
]


def exercise(machine):
    """Calls that between them depend on every barrier."""
    weight = torch.zeros(3, 40, requires_grad=True)
    optimiser = Soap([weight], bases_every=1)
    for _ in range(2):
        weight.grad = torch.randn(3, 40)
        optimiser.step(0.1)
    assert_layers_match(arguments((70,), layers=1), machine.tolerance)
    for options, tasks, x, points, x_gradient in [
        ({"depth": 1}, 17, (), 33, False),
        ({"depth": 3}, 1, (1, 4), 130, False),
        ({"depth": 1, "fourier_features": 1, "ranks": (2, 70, 3)}, 1, (), 130, True),
        ({"depth": 1}, 2, (2, 4), 3, False),
        ({"depth": 1, "width": 130}, 1, (), 3, False),
    ]:
        model = lively(mno.SeparableMNO(3, 70, 2, **{"ranks": (2, 3, 3), "width": 40} | options))
        inputs = sample(model, (tasks, 1), (1, 4), x, points)
        assert_matches(machine, model, inputs, x_gradient=x_gradient)


@pytest.fixture
def skip_barrier(machine):
    yield lambda site, thread=-1: emulated().machine.skip_barrier(site.encode(), thread)
    emulated().machine.skip_barrier(b"", -1)


def test_the_calls_pass_with_every_barrier(machine):
    exercise(machine)


@pytest.mark.parametrize("site", BARRIERS)
def test_removing_any_barrier_fails(machine, skip_barrier, site):
    skip_barrier(site)
    with pytest.raises(RuntimeError, match=r"race on shared memory|out of bounds"):
        exercise(machine)


def test_a_barrier_that_one_thread_misses_fails(machine, skip_barrier):
    skip_barrier(next(site for site in BARRIERS if site.startswith("sum_kernel")), thread=255)
    with pytest.raises(RuntimeError, match="divergent threads"):
        exercise(machine)


def test_an_access_past_the_end_of_a_tensor_fails(machine, monkeypatch):
    allow = Emulated.allow

    def all_but_the_last_entry(self, argument):
        if isinstance(argument, torch.Tensor):
            allow(self, argument.flatten()[:-1])
            return argument
        return allow(self, argument)

    monkeypatch.setattr(Emulated, "allow", all_but_the_last_entry)
    with pytest.raises(RuntimeError, match="global access out of bounds"):
        exercise(machine)
