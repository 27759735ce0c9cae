import base64
import io
import os
import re
from dataclasses import replace
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.analysis import compare, write_report
from mno_ext.analysis.evaluation import headline, percent
from mno_ext.analysis.report.baselines import fit_baselines
from mno_ext.data import Split, split_data
from mno_ext.training import fit_with_history
from mno_ext.training.scaling import fit_scaling


def grid(*sizes):
    axes = np.meshgrid(*(np.linspace(0, 1, size) for size in sizes), indexing="ij")
    return np.stack(axes, -1).reshape(-1, len(sizes))


def smooth(x=None, *, points=None, dim=1, without=None, masked=False, channels=None):
    """Shared points `x`, or `points` random ones for each sample."""
    rng = np.random.default_rng(0)
    alpha, u = rng.random((30, 1)), rng.random((30, 4, 2))
    x = rng.random((30, 4, points, dim)) if x is None else x
    a, s = alpha[:, None] * (without != "alpha"), x.mean(-1)
    y = 1 + np.sin(2 * a + 3 * s) + (without != "u") * u[..., :1] * s
    arrays = {"alpha": alpha, "u": u, "x": x, "y": y[:, :1] if without == "u" else y}
    if masked:
        arrays["mask"] = rng.random(y.shape) < 0.7
        y[~arrays["mask"]] = np.nan
    if channels:
        arrays["y"] = y[..., None] * channels
    return mno.Dataset(**{name: values for name, values in arrays.items() if name != without})


def fitted(data):
    return fit_with_history(data, steps=2, progress=False, width=8, ranks=(2, 4, 4))


def baseline_errors(data, split=None):
    split = split or split_data(data)
    found, _ = fit_baselines(data, [split], fit_scaling(data, split.train))
    return [baseline.evaluation.relative_l2["mean"] for baseline in found]


LAYOUTS = {
    "1-D, no alpha": lambda: smooth(grid(20), without="alpha"),
    "2-D, no u": lambda: smooth(grid(5, 6), without="u"),
    "3-D": lambda: smooth(grid(3, 3, 3)),
    "masked channels": lambda: smooth(grid(12), masked=True, channels=[1, 1e-6]),
    "scattered": lambda: smooth(points=12, dim=2, masked=True),
    "one point each": lambda: smooth(points=1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gets_a_page_with_pictures_and_a_strong_baseline(layout, tmp_path):
    data = LAYOUTS[layout]()
    model, history = fitted(data)
    comparison = write_report(model, data, history, tmp_path / "page.html", title="<b>&")
    mean, neighbour, kernel = (b.evaluation.relative_l2["mean"] for b in comparison.baselines)
    assert kernel < 0.01 and kernel < neighbour < mean
    assert all(b.evaluation.samples.equal(history.split.validation) for b in comparison.baselines)

    page = (tmp_path / "page.html").read_text("utf-8")
    assert "A baseline beats the model: the kernel model" in page and "verdict lost" in page
    assert "&lt;b&gt;&amp;" in page and "<b>" not in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 3 + (data.points > 1) + (None not in (data.alpha, data.u)) and all(
        s.startswith("data:image/png;base64,") for s in sources
    )
    for source in sources:
        assert matplotlib.image.imread(io.BytesIO(base64.b64decode(source[22:]))).std() > 0.03
    worst = divmod(int(comparison.model.samples[comparison.model.errors.argmax()]), data.y.shape[1])
    assert f"y[{worst[0]}, {worst[1]}]" in re.split("Worst case|The worst is", page)[1]


def test_all_zero_targets_and_an_existing_page(tmp_path):
    data, path = smooth(grid(10), channels=[0]), tmp_path / "page.html"
    model, history = fitted(data)
    assert "RMSE" in write_report(model, data, history, path).verdict
    assert "y is all zero in 12 of these samples" in path.read_text("utf-8")
    with pytest.raises(FileExistsError):
        write_report(model, data, history, path)


def test_the_mean_and_the_neighbour_match_a_loop():
    data = smooth(grid(10), without="alpha")
    split = split_data(data)
    (_, u, _, y, _), held = data.take(split.train), data.take(split.validation)
    scaled = fit_scaling(data, split.train).u.standardize
    nearest = y[torch.cdist(scaled(held.u), scaled(u)).argmin(1)]
    expected = [
        float(((p - held.y).norm(dim=1) / held.y.norm(dim=1)).mean()) for p in (y.mean(0), nearest)
    ]
    assert baseline_errors(data)[:2] == pytest.approx(expected, rel=1e-4)


def test_held_out_targets_do_not_reach_the_baselines():
    data = smooth(grid(10))
    split = split_data(data)
    data.y.flatten(0, 1)[split.validation] *= -1
    assert baseline_errors(data, split)[2] == pytest.approx(2, abs=0.01)


def test_samples_fill_in_each_others_gaps(monkeypatch):
    """Ten points cannot show one sample's waves, but all samples together do."""
    monkeypatch.undo()
    rng = np.random.default_rng(0)
    u, x = rng.normal(size=(200, 2)), rng.random((200, 10, 1))
    y = u[:, :1] * np.sin(25 * x[..., 0]) + u[:, 1:] * np.cos(19 * x[..., 0])
    assert baseline_errors(mno.Dataset(u=u, x=x, y=y))[2] < 0.02


def test_units_do_not_matter():
    data = smooth(points=10)
    other = mno.Dataset(alpha=1e9 + data.alpha, u=1e-20 * data.u, x=data.x - 50, y=1e25 * data.y)
    mean, neighbour, kernel = baseline_errors(other)
    assert [mean, neighbour] == pytest.approx(baseline_errors(data)[:2], rel=0.01) and kernel < 0.01


def test_data_on_disk_gives_the_same_comparison(tmp_path):
    data = smooth(grid(10), masked=True)
    model, history = fitted(data)
    mno.save_data(data, tmp_path / "data.h5")
    stored = mno.load_data(tmp_path / "data.h5", in_memory=False)
    assert stored.on_disk
    found, expected = (compare(model, each, history.split) for each in (stored, data))
    assert found.verdict == expected.verdict


def test_the_verdict_names_a_subsample_and_lost_channels(monkeypatch):
    monkeypatch.setattr("mno_ext.training.kernel.effort.affordable_runs", lambda *_: 50)
    data = smooth(grid(10), channels=[1, 1, 0])
    model, history = fitted(data)
    found = compare(model, data, history.split)
    assert found.verdict.endswith("at least as well: y[0], y[1].")  # nothing to win on a constant

    kernel = found.baselines[2].evaluation
    kernel = replace(kernel, errors=torch.full_like(kernel.errors, kernel.errors.mean()))
    found.baselines[2] = replace(found.baselines[2], evaluation=kernel)
    shares = torch.tensor([0.5, 2, 1])
    better = replace(
        kernel, errors=kernel.errors / 2, channel_errors=kernel.channel_errors * shares
    )
    verdict = replace(found, model=better).verdict
    assert verdict.startswith("The model beats all three baselines")
    assert "a random 50 of 108 samples" in verdict and verdict.endswith("at least as well: y[1].")
    assert f"worst channel, y[1], the model has {percent(2 * headline(kernel, 1))}" in verdict


def test_a_lead_that_is_tiny_or_rests_on_one_task_is_no_win():
    data = smooth(grid(10))
    model, history = fitted(data)
    found = compare(model, data, history.split)
    even = replace(found.model, errors=torch.full_like(found.model.errors, 0.1))
    found = replace(found, baselines=[replace(b, evaluation=even) for b in found.baselines])
    lucky = torch.where(found.groups == found.groups[0], 0.01, 0.11).double()
    for errors, wins in ((0.99 * even.errors, False), (lucky, False), (0.8 * even.errors, True)):
        verdict = replace(found, model=replace(even, errors=errors)).verdict
        assert verdict.startswith("The model beats" if wins else "The model is not clearly better")


def test_two_samples_are_enough():
    data = mno.Dataset(alpha=[0.0, 1.0], x=grid(9), y=[[1.0] * 9, [1.0] * 8 + [2.0]])
    model, history = fitted(data)
    assert all(
        b.evaluation.rmse == pytest.approx(1 / 3)
        for b in compare(model, data, history.split).baselines
    )


@pytest.mark.skipif("MNO_EXT_TEST_DATA" not in os.environ, reason="needs MNO_EXT_TEST_DATA")
@pytest.mark.parametrize(("name", "limit"), [("burgers", 0.0018), ("darcy", 0.145)])
def test_the_kernel_on_public_data(name, limit, monkeypatch):
    monkeypatch.undo()
    folder = Path(os.environ["MNO_EXT_TEST_DATA"]) / "neuraloperator"
    parts = [torch.load(folder / f"{name}_{p}_16.pt", weights_only=True) for p in ("train", "test")]
    u, y = (torch.cat([part[key].flatten(1).float() for part in parts]) for key in "xy")
    train, test = torch.arange(len(y)).split([len(part["y"]) for part in parts])
    data = mno.Dataset(u=u, x=grid(y.shape[1] // 16, 16), y=y)
    assert baseline_errors(data, Split(train, test, "inputs", "the test file"))[2] <= limit


def noisy_runs():
    """Every run has noise of its own, which a model can only know by having learned that run."""
    rng = np.random.default_rng(0)
    alpha, x = rng.random((30, 3)), grid(10)
    y = 2 + alpha[:, :1] * x.T + 0.1 * rng.normal(size=(30, 10))
    return mno.Dataset(alpha=alpha, x=x, y=y, schema=mno.Schema(alpha=["$a^", "<b>", "c"]))


@pytest.mark.parametrize("kind", ["kernel", "average", "networks"])
def test_a_model_that_has_learned_every_run_is_scored_out_of_fold(kind, tmp_path):
    data = noisy_runs()
    model, history = fit_with_history(data, "kernel", steps=20, progress=False)
    if kind != "kernel":
        network = fitted(data)[0]
        model = mno.Mean([model if kind == "average" else network, network])
    comparison = write_report(model, data, history, tmp_path / "page.html")
    known, samples = history.out_of_fold, comparison.model.samples
    errors = (known.y[..., 0] - data.y).norm(dim=1) / data.y.norm(dim=1)
    assert samples.sort().values.equal(torch.arange(30))
    assert comparison.model.errors == pytest.approx(errors[samples])
    assert len(comparison.baselines) == 2 + (kind == "networks")
    for baseline in comparison.baselines:
        assert baseline.evaluation.samples.equal(samples) and baseline.evaluation.rmse > 0.09

    page = (tmp_path / "page.html").read_text("utf-8")
    assert "out of fold" in page and known.description in page and "Sobol indices" in page
    assert f"Worst case: relative error {percent(float(errors.max()))}" in page
    if kind != "networks":
        with pytest.raises(ValueError, match="was trained on this split's validation samples"):
            compare(model, data, split_data(data))
