"""The spectral layers' values and gradients against the float64 reference."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mno_ext as mno
from mno_ext.ops import spectral_layers
from spectral_layer_cases import arguments, assert_matches, results

on_cpus = pytest.mark.parametrize(
    "machine", ["cpu-baseline", "cpu-avx2", "cpu-avx512"], indirect=True
)


def check(machine, tensors):
    found = assert_matches(tensors, machine.tolerance, machine.device)
    with torch.no_grad():
        assert torch.equal(spectral_layers(*(t.to(machine.device) for t in tensors)), found[0])


@pytest.mark.parametrize("grid", [(1,), (2,), (75,), (7, 10), (4, 3, 2)], ids=str)
def test_grids(machine, grid):
    check(machine, arguments(grid, channels=9, hidden=11))


def test_more_samples_than_workers(machine):
    check(machine, arguments((3,), samples=29 if machine.kind == "cpu" else 4, layers=1, rank=5))


def test_one_sample_is_shared_among_workers(machine):
    check(machine, arguments((14, 19), samples=1, channels=19, hidden=32, rank=1))


def test_wide_layers(machine):
    try:
        check(machine, arguments((37,), samples=1, channels=64, hidden=35, layers=1))
    except RuntimeError as error:
        if machine.kind == "gpu" and "shared memory" in str(error):
            pytest.skip("too little shared memory")
        raise


def test_saturated_gates_stay_finite(machine):
    tensors = arguments((5,), hidden=6, layers=1)
    tensors[3][..., :6] = torch.tensor([-1e9, -200, -30, 30, 200, 1e4])
    check(machine, tensors)


def test_nan_reaches_its_own_sample_alone(machine):
    tensors = arguments((6,), layers=1)
    tensors[3][1, 0, 0] = torch.nan
    y = spectral_layers(*(t.to(machine.device) for t in tensors))
    assert y[0].isfinite().all()
    assert y[1].isnan().all()


@on_cpus
@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    grid=st.lists(st.integers(1, 18), min_size=1, max_size=3),
    samples=st.integers(1, 4),
    channels=st.integers(1, 35),
    hidden=st.integers(1, 35),
    layers=st.integers(1, 3),
    rank=st.integers(1, 4),
)
def test_any_shape(machine, grid, samples, channels, hidden, layers, rank):
    torch.manual_seed(0)
    check(machine, arguments(grid, samples, channels, hidden, layers, rank))


@on_cpus
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize(("channels", "hidden"), [(8, 8), (16, 8), (16, 16), (24, 12)])
def test_widths_with_code_of_their_own(machine, channels, hidden, rank):
    check(machine, arguments((9, 14), channels=channels, hidden=hidden, rank=rank))


@on_cpus
@pytest.mark.parametrize("length", [2, 3, 4, 5, 6, 7, 8, 32, 36])
def test_every_first_pass_reads_whole_vectors_in_place(machine, length):
    check(machine, arguments((length, 4), channels=17, layers=1))


@on_cpus
def test_the_gate_is_tanh_to_a_few_roundings(machine):
    p = torch.logspace(-8, 2, 5000) * (-1) ** torch.arange(5000)
    h, tasks, multipliers, _, up, down = arguments((1,), 5000, channels=1, hidden=1, layers=1)
    shifts = torch.stack([p, torch.ones_like(p)], -1)[:, None]
    y = spectral_layers(0 * h, tasks, multipliers, shifts, up, torch.ones_like(down))
    torch.testing.assert_close(y.flatten().double(), p.double().tanh(), rtol=6e-7, atol=0)


@on_cpus
@pytest.mark.parametrize("grid", [(2048,), (2 * 263,), (7 * 11 * 13,), (64, 60)], ids=str)
def test_long_axes(machine, grid):
    check(machine, arguments(grid, samples=1, layers=1))


@on_cpus
@pytest.mark.parametrize("samples", [1, 7])
def test_threads_repeat_bit_for_bit(machine, request, samples):
    tensors = arguments((24, 20), samples, channels=24, hidden=16)
    wanted = results(tensors)
    threads = torch._C.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(3)
    assert all(map(torch.equal, results(tensors), wanted))


@pytest.mark.parametrize("machine", ["emulated-float32"], indirect=True)
def test_layers_too_wide_for_a_gpu_run_in_plain_torch(machine):
    tensors = arguments((3,), hidden=65)
    with pytest.raises(RuntimeError, match="width 65 do not fit"):
        spectral_layers(*tensors)
    with mno.backend("auto"):
        assert_matches(tensors)


@pytest.mark.parametrize("machine", ["emulated-float32"], indirect=True)
def test_a_gpus_operators_compile(machine):
    torch.compiler.reset()
    compiled = torch.compile(spectral_layers, fullgraph=True, backend="aot_eager")
    tensors = arguments()
    assert all(map(torch.equal, results(tensors, compiled), results(tensors)))
