"""`evaluate` recognises the samples that were trained on, and scores them apart."""

import json

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.cli.outputs import error_table
from mno_ext.training.seen import recognise
from run_cases import TINY
from support_cases import smooth
from surrogate_cases import run

pytestmark = pytest.mark.filterwarnings(
    "ignore::mno_ext.training.FitWarning", "ignore::mno_ext.analysis.PredictionWarning"
)


def runs(count, seed):
    rng = np.random.default_rng(seed)
    alpha = np.c_[101_325 + 50 * rng.random(count), 10 ** rng.uniform(-3, 1, count)]
    return {"alpha": alpha, "u": 300 + 20 * smooth(rng, (count,))}


def solved(alpha, u, names=("p", "nu")):
    schema = mno.Schema(alpha=names)
    return mno.Dataset(alpha=alpha, u=u, x=[0, 1], y=u[:, 5:7], schema=schema)


@pytest.fixture(scope="module")
def model():
    return mno.fit(solved(**runs(20_000, 0)), steps=1, **TINY)


def printed(form):
    return np.vectorize(lambda value: float(form % value))


COPIES = {
    "exact": lambda values: values,
    "float32": lambda values: values.astype("f4"),
    "jitter": lambda v: v * (1 + 1e-12 * np.random.default_rng(0).normal(size=v.shape)),
    **{form: printed(form) for form in ("%.6g", "%.6e", "%.8g", "%.6f")},
    "six digits in float32": lambda values: printed("%.6g")(values).astype("f4"),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_is_recognised_among_many(model, copy):
    old, new = runs(20_000, 0), runs(500, 1)
    alpha, u = (COPIES[copy](np.r_[old[name][::40], new[name]]) for name in old)
    evaluation = mno.evaluate(model, solved(alpha[:, ::-1].copy(), u, ("nu", "p")))
    assert evaluation.trained_on.tolist() == [True] * 500 + [False] * 500
    assert evaluation.trained_tasks <= 10  # among so many, six digits of two numbers may agree


@pytest.mark.parametrize("copy", ["float32", "%.6g"])
def test_the_original_of_rounded_training_data_is_recognised(copy):
    arrays = runs(100, 0)
    model = mno.fit(solved(*map(COPIES[copy], arrays.values())), steps=1, **TINY)
    assert mno.evaluate(model, solved(**arrays)).trained_on.all()


@pytest.mark.parametrize("copy", ["float32", "%.6g"])
def test_inputs_whose_sizes_span_decades(copy):
    rng = np.random.default_rng(0)
    u = 10 ** rng.uniform(-4, 2, (600, 1)) * smooth(rng, (600,))
    model = mno.fit(mno.Dataset(u=u[:300], x=[0, 1], y=u[:300, 5:7]), steps=1, **TINY)
    found = mno.evaluate(model, mno.Dataset(u=COPIES[copy](u), x=[0, 1], y=u[:, 5:7]))
    assert found.trained_on.tolist() == [True] * 300 + [False] * 300


def test_close_values_of_one_parameter_are_told_apart():
    def draw(seed):
        alpha = np.random.default_rng(seed).uniform(1, 2, (5000, 1))
        return mno.Dataset(alpha=alpha, x=[0.0], y=alpha)

    model = mno.fit(draw(0), steps=1, **TINY)
    assert recognise(model, draw(1), torch.arange(5000)).samples.sum() <= 5


def test_the_headline_is_that_of_the_rest(model, tmp_path):
    old, new = runs(20_000, 0), runs(30, 1)
    is_old = np.arange(30) % 3 == 1
    alpha, u = (np.where(is_old[:, None], old[name][:30], new[name]) for name in old)
    alpha[0] = old["alpha"][99]
    data, numbers = solved(alpha, u), torch.arange(30)
    whole, rest, trained = (mno.evaluate(model, data, numbers[at]) for at in (..., ~is_old, is_old))
    report = whole.to_dict()
    assert (report["samples"], report["trained_on"], report["trained_tasks"]) == (30, 10, 1)
    assert report["relative_l2"] == whole.relative_l2 == rest.relative_l2
    assert report["rmse"] == rest.rmse and report["channels"] == rest.to_dict()["channels"]
    assert report["trained"]["relative_l2"] == trained.relative_l2
    assert torch.equal(whole.samples, numbers) and torch.equal(whole.errors[is_old], trained.errors)
    assert all(text in error_table(whole) for text in ("20 other samples", "10 trained on"))
    assert "trained on all 10 of these" in error_table(trained) and trained.rmse > 0
    mno.save(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 1e6
    assert torch.equal(
        mno.evaluate(mno.load(tmp_path / "model"), data).trained_on, whole.trained_on
    )


def test_new_inputs_for_the_only_tasks_there_are():
    def draw(seed):
        u = np.random.default_rng(seed).random((3, 30, 2))
        return mno.Dataset(alpha=[1, 2, 3], u=u, x=[0, 1], y=u)

    report = mno.evaluate(mno.fit(draw(0), steps=1, **TINY), draw(1)).to_dict()
    assert (report["trained_on"], report["trained_tasks"], report["trained"]) == (0, 0, None)


def test_a_test_file_with_the_seed_of_the_training_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, tasks in (("train.npz", 12), ("test.npz", 15)):
        assert run("generate", "integral", "--tasks", tasks, "--inputs", 3, "--out", name) == 0
    mno.save(mno.fit(mno.load_data("train.npz"), steps=1, **TINY), "model")
    capsys.readouterr()
    assert run("evaluate", "model", "test.npz", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["samples"], report["trained_on"], report["trained"]["samples"]) == (45, 36, 36)
