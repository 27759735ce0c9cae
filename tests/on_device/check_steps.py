"""What a training step launches, and that it never waits for the device."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import mno_ext as mno
from emulation.harness import GPUS
from field_cases import heat, points, rough
from mno_ext.training import defaults
from mno_ext.training.loop import Trainer
from rollout_cases import drifting, forced


class Counted(Exception):
    """The fit has made enough steps."""


def count(standin, data, name, gpu="H100", steps=20, **options):
    """The model, and the `Counts` of so many steps of a fit with the default budget.

    The first step is left out: it finds the optimiser's first bases, and waits for them. So are the
    40 validations. Twenty steps hold each of the things that only some steps do.
    """
    found, step = [], Trainer._step

    def counted(trainer, rate):
        if trainer.at.step == 1:
            found.extend([trainer.model, window.enter_context(standin.counting(GPUS[gpu]))])
        if trainer.at.step == 1 + steps:
            window.close()
            raise Counted
        return step(trainer, rate)

    with pytest.MonkeyPatch.context() as patch, standin.gpu(GPUS[gpu]), ExitStack() as window:
        patch.setattr(Trainer, "_step", counted)
        patch.setattr("mno_ext.training.loop.STEPS_BETWEEN_VALIDATIONS", 10**9)
        with pytest.raises(Counted):
            mno.fit(data, name, device="cuda", progress=False, **options)
    return found


def assert_within(counts, most, steps=20):
    assert not counts.waits
    each = "\n".join(f"{n / steps:6.2f} {what}" for what, n in counts.operations.most_common())
    assert 13 < counts.operations.total() / steps <= most, each


def smooth(samples=64, own_points=False, masked=False):
    """Outputs that are not affine in u, so that both branches are networks."""
    generator = torch.Generator().manual_seed(0)
    alpha = torch.rand(samples // 4, 1, 2, generator=generator)
    u = torch.rand(samples // 4, 4, 3, generator=generator)
    x = torch.rand(*((samples // 4, 4) if own_points else ()), 12, 1, generator=generator)
    y = (3 * u[..., :1] * x[..., 0] + alpha[..., :1]).sin() + (alpha[..., 1:] * u[..., 1:2]) ** 2
    mask = torch.rand(y.shape, generator=generator) < 0.8 if masked else None
    return mno.Dataset(alpha=alpha[:, 0], u=u, x=x, y=y, mask=mask)


@pytest.mark.parametrize(
    ("size", "gpu"), [("MEDIUM", "A100"), ("LARGE", "RTX 3090 Ti"), ("LARGE", "H100")]
)
def test_a_default_separable_step(size, gpu, standin, monkeypatch):
    monkeypatch.setattr(defaults, "choose_size", lambda *_: getattr(defaults, size))
    assert_within(count(standin, smooth(), "separable", gpu, output_scale="linear")[1], 30)


@pytest.mark.parametrize(
    ("data", "options", "most"),
    [
        pytest.param(lambda: smooth(own_points=True), {}, 30, id="own points"),
        pytest.param(lambda: smooth(masked=True), {}, 38, id="masked"),
        pytest.param(smooth, {"clip": 9}, 37, id="clipped"),
        pytest.param(smooth, {"output_scale": "amplitude"}, 40, id="amplitude"),
    ],
)
def test_other_separable_steps(data, options, most, standin):
    assert_within(
        count(standin, data(), "separable", **{"output_scale": "linear"} | options)[1], most
    )


def linear():
    generator = torch.Generator().manual_seed(0)
    alpha, u = torch.rand(8, 1, generator=generator), torch.rand(8, 16, 2, generator=generator)
    x = torch.linspace(0, 1, 12)
    return mno.Dataset(
        alpha=alpha, u=u, x=x, y=u[..., :1] * (alpha[:, None] * x).sin() + u[..., 1:]
    )


@pytest.mark.parametrize("data", [smooth, linear])
def test_a_default_modal_step(data, standin):
    model, counts = count(standin, data(), "modal", output_scale="linear")
    assert (model.axes is not None) == (data is linear)
    assert_within(counts, 30)


def plane():
    """Bounded axes, and a hole."""
    u, x = rough(16, (8, 8)).reshape(16, -1), points(*[np.arange(8.0)] * 2)
    mask = np.broadcast_to(np.abs(x - 3.5).max(1) > 1, u.shape)
    return mno.Dataset(u=u, x=x, y=np.tanh(u), mask=mask, u_shape=(8, 8))


@pytest.mark.parametrize(
    ("data", "beside_layers"),
    [
        pytest.param(lambda: heat(16, 16), 94, id="line"),
        pytest.param(lambda: heat(16, 16, times=np.arange(3.0)), 97, id="frames"),
        pytest.param(plane, 114, id="plane"),
    ],
)
def test_a_spectral_step(data, beside_layers, standin):
    """A layer is two transforms and two kernels, and backward also two sums."""
    model, counts = count(standin, data(), "spectral", steps=10, output_scale="linear", depth=4)
    assert_within(counts, beside_layers + 10 * model.depth, steps=10)


@pytest.mark.parametrize(
    ("data", "name", "most"),
    [
        pytest.param(lambda: forced(12, 1.5), "auto", 100, id="state"),
        pytest.param(lambda: drifting(12, modes=6, nodes=16), "spectral", 260, id="field"),
    ],
)
def test_a_rollouts_step(data, name, most, standin, monkeypatch):
    monkeypatch.setattr("mno_ext.training.rollout.windows.DRAWN_BATCHES", 8)  # so that it draws
    assert_within(count(standin, data(), name, steps=10, time="t")[1], most, steps=10)
