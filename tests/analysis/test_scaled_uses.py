"""Every use of a model whose y is on a logarithmic scale, or relative to an amplitude."""

import copy
import functools
import json

import numpy as np
import pytest
import torch

import decade_cases as cases
import mno_ext as mno
from mno_ext.analysis.report.comparison import compare
from mno_ext.training import fit_with_history
from named_cases import heat, modes
from own_models import Modulated
from run_cases import TINY

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
KINDS = ["separable", "own", "mean"]


@functools.cache
def run(kind="separable"):
    if kind == "mean":
        return mno.Mean([run()[0], run("own")[0]]), None
    torch.manual_seed(0)
    given = Modulated(2, 2, 1, 3) if kind == "own" else kind
    data = mno.Dataset(**cases.mixed(600, 0))
    return fit_with_history(data, given, steps=300, coverage=0.9, progress=False)


def arguments(count=6):
    data = mno.Dataset(**cases.mixed(count, 1))
    return data.alpha, data.u, data.x, data.y


def assert_alike(found, expected, tolerance):
    """Each sample and channel, relative to its own size."""
    assert ((found - expected).norm(dim=-2) <= tolerance * expected.norm(dim=-2)).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("clip", [None, 0.01])
def test_standardized_units_the_target_the_mask_and_the_clip(kind, clip):
    model, (alpha, u, x, target) = copy.deepcopy(run(kind)[0]), arguments()
    alpha, u, x = alpha[:, None], u[None], x.expand(1, 6, -1, -1)
    free, scaling, model.clip = model(alpha, u, x), model.scaling, clip
    y = model(alpha, u, x)
    assert y.equal(free if clip is None else free.clamp(-clip, clip))
    assert_alike(model(alpha[2], u[0, 3:4], x[0, 0]), y[2, 3:4], 1e-4)
    assert_alike(model(alpha.float(), u.float(), x.float()), y, 1e-3)

    given = scaling.alpha.standardize(alpha), scaling.u.standardize(u), scaling.x.standardize(x)
    assert_alike(scaling.u.restore(given[1]).mT, u.mT, 1e-7)
    standardized = model(*given, standardized=True)
    assert_alike(scaling.y.restore(standardized, scaling.amplitude(alpha, u)), y, 1e-5)
    amplitude = scaling.amplitude(alpha, u)
    step = scaling.y.restore(standardized + 1e-6, amplitude) - scaling.y.restore(
        standardized, amplitude
    )
    assert_alike(step / 1e-6, scaling.y.unit(y, amplitude), 1e-3)
    with pytest.raises(ValueError, match="amplitude"):
        scaling.y.restore(standardized)
    mask, target = torch.arange(32) % 3 > 0, target.expand(y.shape)
    expected = (y - target)[:, :, mask].square().mean()
    torch.testing.assert_close(model(alpha, u, x, target=target, mask=mask), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [1, 2, 3])
def test_derivatives(kind, order):
    model, (alpha, u, x, _) = copy.deepcopy(run(kind)[0]).double(), arguments()
    above, below = (model.derivative(alpha, u, x + h, order - 1) for h in (1e-6, -1e-6))
    expected = (above - below) / 2e-6
    assert_alike(model.derivative(alpha, u, x, order), expected, 1e-5)
    assert_alike(run(kind)[0].derivative(alpha, u, x, order), expected, 1e-2)


def test_an_input_of_zero_has_a_tiny_output_and_a_finite_gradient():
    alpha, u, x, _ = arguments()
    y = run()[0](alpha, zero := torch.zeros_like(u).requires_grad_(), x)
    assert y[..., 1].abs().max() < 1e-5
    assert torch.autograd.grad(y.sum(), zero)[0].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_file(kind, tmp_path):
    model, given = run(kind)[0], arguments()[:3]
    mno.save(model, tmp_path / "model.safetensors")
    assert mno.load(tmp_path / "model.safetensors")(*given).equal(model(*given))


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_export(suffix, tmp_path):
    model, path = run()[0], tmp_path / f"model.{suffix}"
    runtime = pytest.importorskip("onnxruntime") if suffix == "onnx" else None
    dtype = mno.export(model, path).dtype
    alpha, u, x = (each.to(dtype) for each in arguments(20)[:3])
    if runtime is None:
        y = torch.export.load(path).module()(alpha, u, x)
    else:
        feed = {"alpha": alpha.numpy(), "u": u.numpy(), "x": x.numpy()}
        y = torch.from_numpy(runtime.InferenceSession(path).run(None, feed)[0])
    assert dtype == torch.float32
    assert_alike(y, model(alpha, u, x), 1e-3)


def test_bands_are_relative_and_cover_small_and_large_samples():
    model, test = run()[0], mno.Dataset(**cases.mixed(600, 1))
    y, low, high = mno.predict_band(model, test)
    assert low[..., 0].min() > 0 and (high / y)[..., 0].max() < 1.05
    inside = ((low <= test.y) & (test.y <= high)).double()
    assert mno.evaluate(model, test).bands["covered"] == pytest.approx(float(inside.mean()))
    for channel in range(2):
        order = test.y[..., channel].norm(dim=1).argsort()
        for part in order.chunk(3):
            assert inside[part, :, channel].mean() > 0.75
            assert ((high - low).norm(dim=1) / y.norm(dim=1))[part, channel].median() < 0.1


@pytest.mark.parametrize("case", [cases.positive, cases.inverse])
def test_inversion_is_as_sharp_for_small_readings_as_for_large_ones(case):
    model = mno.fit(mno.Dataset(**case(400, 0)), steps=300, progress=False)
    test, covered = mno.Dataset(**case(20, 1)), []
    for alpha, y in zip(test.alpha, test.y, strict=True):
        noise = 0.003 * float(y.abs().max())
        readings = y + noise * torch.randn(
            32, generator=torch.Generator().manual_seed(len(covered))
        )
        found = mno.invert(model, None, test.x, readings, noise)
        assert ((found.high - found.low) / model.scaling.alpha.unit(alpha)).max() < 0.1
        covered.append((found.low <= alpha) & (alpha <= found.high))
    assert torch.stack(covered).double().mean() >= 0.8


def test_the_baselines_get_the_same_scale():
    model, history = run()
    kernel = compare(model, mno.Dataset(**cases.mixed(600, 0)), history.split).baselines[-1]
    assert kernel.evaluation.channel_errors.median(0).values.max() < 0.1

    arrays = cases.scalar(300, 0)
    data = mno.Dataset(**arrays | {"x": np.random.default_rng(0).random((300, 1, 1))})
    model, history = fit_with_history(data, steps=1, **TINY)
    assert compare(model, data, history.split).baselines[-1].evaluation.errors.mean() < 0.1


def test_the_theory_refuses_it():
    data = mno.Dataset(**cases.positive(100, 0))
    model = mno.fit(data, steps=1, activation="relu", fourier_features=0, **TINY)
    with pytest.raises(ValueError, match="a warped y"):
        mno.theory.measure(model)
    with pytest.raises(ValueError, match="y is warped"):
        mno.theory.freeze(model, x=[0.5])


def test_the_command_line_says_the_scale_and_words_the_bands(mno_shell):
    np.savez("data.npz", **cases.mixed(200, 0))
    said = mno_shell("train data.npz --out run --steps 60 --coverage 0.9 --quiet")
    assert "Learning y[0] on a logarithmic scale, never negative." in said
    assert "times or divided by" in said and "% of the sample's amplitude for y[1]" in said
    with open("run/report.html") as page:
        assert "the nearest neighbour use the same scale" in page.read()
    said = mno_shell.train("data.npz", 40, "--overwrite --output-scale linear,auto,auto")
    assert "y[0] on" not in said and "Learning y[1] relative" in said


def test_an_offset_does_not_flatter_the_error_against_the_variation(mno_shell):
    rng = np.random.default_rng(0)
    alpha, c = rng.uniform(0.1, 1, (100, 2)), rng.normal(size=(100, 3))
    y, mask = heat(alpha, c, cases.EVEN), np.tile(np.arange(32) % 4 > 0, (100, 1))
    y = np.stack([y, 101325 + 5 * y, 0 * y, 0 * y + 0.1], -1).astype("f4")
    np.savez("data.npz", alpha=alpha, u=modes(c, cases.EVEN), x=cases.EVEN, y=y, mask=mask)
    table = mno_shell.train("data.npz", 60)
    assert "/variation" in table and table.count("constant") == 2
    report = json.loads(mno_shell("evaluate run data.npz --json"))
    plain, pressure, *constants = (each["of_variation"] for each in report["channels"])
    spread = y[mask][:, 1].astype(float).std()
    assert pressure == pytest.approx(report["channels"][1]["rmse"] / spread)
    assert report["relative_l2"]["mean"] < 1e-4 < pressure
    assert report["of_variation"] == max(plain, pressure) and constants == [None, None]


def test_the_variation_of_a_scalar_output_is_that_between_samples():
    alpha = np.linspace(0, 1, 50)
    data = mno.Dataset(alpha=alpha, x=[0.0], y=300 + alpha[:, None])
    found = mno.evaluate(mno.fit(data, steps=20, **TINY), data)
    assert found.of_variation == [pytest.approx(found.rmse / alpha.std())]


def test_the_summary_starts_with_the_worst_channel(mno_shell):
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 16)
    alpha = rng.uniform(1, 2, (100, 1))
    y = np.stack([1000 * alpha * x, rng.normal(size=(100, 16))], -1)
    np.savez("data.npz", alpha=alpha[:80], x=x, y=y[:80])
    np.savez("new.npz", alpha=alpha[80:], x=x, y=y[80:])
    mno.save(mno.fit(mno.load_data("data.npz"), steps=40, progress=False), "model.safetensors")
    first = mno_shell("evaluate model.safetensors new.npz").splitlines()[0]
    assert first.startswith("The worst channel is y[1]: its RMSE is 10")
