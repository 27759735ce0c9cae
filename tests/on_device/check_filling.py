"""A default fit's batch gives every multiprocessor work, and stays the same when it is resumed."""

import functools

import pytest
import torch

import mno_ext as mno
from emulation.harness import GPUS
from field_cases import heat
from mno_ext.training import fit_with_history
from mno_ext.training.checkpoint import read_state
from on_device.check_steps import assert_within, count


@functools.cache
def many_runs(tasks, inputs, points, affine=False):
    generator = torch.Generator().manual_seed(0)
    alpha = torch.rand(tasks, 1, 2, generator=generator)
    u, x = torch.rand(tasks, inputs, 2, generator=generator), torch.linspace(0, 1, points)
    if affine:
        y = u[..., :1] * (alpha[..., :1] * x).sin() + u[..., 1:]
    else:
        y = (3 * u[..., :1] * x + alpha[..., :1]).sin() + (alpha[..., 1:] * u[..., 1:]) ** 2
    return mno.Dataset(alpha=alpha[:, 0], u=u, x=x, y=y)


def blocks(counts):
    return {each.blocks for each in counts.kernels if each.kernel == "network"}


@pytest.mark.parametrize(
    ("gpu", "points", "wanted"),
    [("H100", 1100, {131, 132}), ("A100", 1750, {107, 108}), ("RTX 3090 Ti", 1400, {84})],
)
def test_a_default_separable_fit_fills(gpu, points, wanted, standin):
    _, counts = count(standin, many_runs(520, 8, points), "separable", gpu, output_scale="linear")
    assert blocks(counts) == wanted
    assert_within(counts, 30)


def test_a_task_for_each_sample_adds_no_launches(standin):
    _, counts = count(standin, many_runs(2400, 1, 12), "separable", output_scale="linear")
    assert max(blocks(counts)) == 64
    assert_within(counts, 30)


@pytest.mark.parametrize("gpu", GPUS)
def test_a_default_modal_fit_fills(gpu, standin):
    _, counts = count(standin, many_runs(600, 8, 12), "modal", gpu, output_scale="linear")
    assert blocks(counts) == {GPUS[gpu].multiprocessors}
    assert_within(counts, 30)


def test_a_default_spectral_fit_fills(standin):
    options = {"steps": 1, "output_scale": "linear", "depth": 4}
    _, counts = count(standin, heat(300, 16), "spectral", "A100", **options)
    assert {each.blocks for each in counts.kernels if each.kernel == "gated"} == {108}


def test_an_affine_modal_fit_fills(standin):
    data, gpu = many_runs(3000, 16, 12, affine=True), "RTX 3090 Ti"
    model, counts = count(standin, data, "modal", gpu, output_scale="linear")
    assert model.axes is not None and min(blocks(counts)) >= GPUS[gpu].multiprocessors
    assert_within(counts, 30)


@pytest.mark.usefixtures("any_model_will_do")
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_resumed_run_keeps_its_batch(first, second, standin, tmp_path):
    """A CPU's checkpoint names no multiprocessors, and neither do those of earlier releases."""
    path, shapes = tmp_path / "checkpoint.safetensors", []
    options = {"steps": 2, "checkpoint": path, "resume": True, "output_scale": "linear"}
    with standin.gpu():
        for device in (first, second):
            _, history = fit_with_history(
                many_runs(100, 8, 12), "separable", device=device, progress=False, **options
            )
            shapes.append(history.settings["batch"])
    assert shapes[0] == shapes[1]
    assert (shapes[0]["tasks"] > 32) == (first == "cuda")
    assert read_state(path).get("multiprocessors") == (132 if first == "cuda" else None)
