"""What only a real GPU can show: streams, graphs, devices and torch's precision settings."""

import copy
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.models import self_check
from mno_ext.ops import choice
from oracle import lively, sample
from spectral_layer_cases import arguments, results
from zoo import LOSS_STEP, launches

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=[(8, 4), ()], ids=["per-sample", "shared"])
def case(request):
    torch.manual_seed(0)
    model = lively(mno.SeparableMNO(3, 7, 2, (5, 9, 11), 50, 3, fourier_features=2)).cuda()
    inputs = [t.cuda() for t in sample(model, (8, 1), (8, 4), request.param, points=300)]
    # As under "auto", the backward pass runs on autograd's own thread.
    with mno.backend("native"), torch.autograd.set_multithreading_enabled(True):
        yield model, [*inputs, torch.randn(8, 4, 300, device="cuda")]


def step(model, inputs):
    loss = model(*inputs)
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def assert_same(found, wanted):
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(found, wanted, strict=True))


def test_a_side_stream_orders_the_kernels_after_its_own_work(case):
    model, inputs = case
    wanted = step(model, inputs)
    late = [torch.zeros_like(t) for t in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        torch._foreach_copy_(late, inputs)
        found = step(model, late)
    torch.cuda.synchronize()
    assert_same(found, wanted)


@pytest.mark.parametrize("density", [None, 0.3])
def test_a_captured_step_replays_on_new_data(case, density):
    model, inputs = case
    model = model if density is None else model.pruned(density)
    step(model, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(model, inputs)
    for tensor in inputs:
        tensor.uniform_()
    graph.replay()
    assert_same(found, step(model, inputs))


def test_captured_spectral_layers_replay_on_new_data():
    tensors = [t.cuda() for t in arguments((12, 10), channels=19)]

    def run():
        leaves = [t.detach().requires_grad_() for t in tensors]
        y = mno.ops.spectral_layers(*leaves)
        return [y.detach(), *torch.autograd.grad(y.square().sum(), leaves)]

    with mno.backend("native"):
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = run()
        tensors[0].normal_()
        graph.replay()
        assert_same(found, run())


def test_the_spectral_reference_is_the_same_on_both_devices():
    """cuFFT and the CPU's transforms differ on spectra that are not Hermitian."""
    tensors = [t.double() for t in arguments((12, 10))]
    found = results([t.cuda() for t in tensors])
    torch.testing.assert_close([t.cpu() for t in found], results(tensors))


def test_a_step_never_waits_for_the_gpu(case):
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(*case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(t.isfinite().all() for t in found)


def test_precision_follows_torchs_settings(case, monkeypatch):
    model, (*inputs, _) = case
    with mno.backend("reference"):
        truth = copy.deepcopy(model).double()(*(t.double() for t in inputs)).detach()

    def error():
        return float((model(*inputs).detach() - truth).norm() / truth.norm())

    assert error() < 1e-5
    with torch.autocast("cuda", torch.bfloat16):
        assert 1e-3 < error() < 5e-2
    with torch.autocast("cuda", torch.float16):
        assert 1e-5 < error() < 6e-3
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert choice.precision(inputs[0].device) == "tf32"
    assert 1e-5 < error() < 6e-3


def test_a_checkpoint_recomputes_on_the_chosen_back_end(case):
    model, inputs = case
    with mno.backend("reference"):
        loss = checkpoint(model, *inputs, use_reentrant=False)
        found = torch.autograd.grad(loss, list(model.parameters()))
        torch.testing.assert_close(list(found), step(model, inputs)[1:])


def test_compiled_equals_eager(case):
    model, inputs = case
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(step(compiled, inputs), step(model, inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_the_tensors_device_is_used_and_the_current_one_kept(case):
    model, inputs = case
    found = step(copy.deepcopy(model).to("cuda:1"), [t.to("cuda:1") for t in inputs])
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close([t.cpu() for t in found], [t.cpu() for t in step(model, inputs)])


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    model = lively(mno.SeparableMNO(3, 7, 2, (5, 9, 11), 32, 1)).cuda()
    alpha, u, x = (t.cuda() for t in sample(model, (1,), (33_000,), points=66_000))
    with torch.no_grad(), mno.backend("native"):
        torch.testing.assert_close(model(alpha, u, x)[-3:], model(alpha, u[-3:], x))


def test_the_self_check_covers_the_gpu():
    results = self_check()
    assert all(result.passed for result in results)
    assert "cuda:0" in {result.backend for result in results}


def test_training_from_the_command_line(tmp_path, capsys):
    data, run = str(tmp_path / "data.npz"), str(tmp_path / "run")
    assert not main(["generate", "integral", "--tasks=40", "--inputs=10", "--out", data])
    with launches() as calls:
        assert not main(["train", data, "--out", run, "--steps=400", "--device=cuda", "--quiet"])
    assert {call.args[0] for call in calls if call.args[1].is_cuda} == set(LOSS_STEP)
    capsys.readouterr()
    assert not main(["evaluate", f"{run}/model.safetensors", data, "--json"])
    assert json.loads(capsys.readouterr().out)["relative_l2"]["mean"] < 0.3
