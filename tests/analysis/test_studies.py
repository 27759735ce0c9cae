import csv
import json

import matplotlib.image
import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.analysis import Study, study
from mno_ext.analysis.studies import Setting, mean_interval, ratio_interval, running
from mno_ext.analysis.studies.results import Run
from mno_ext.analysis.studies.sources import Sampled, Subsets
from mno_ext.theory import Bounds, generalization_rate

TINY = {"steps": 2, "repeats": 2, "progress": False, "ranks": (2, 4, 4)}
BASE = Setting(64, 16, None, 0.0, None)


def labelled(tasks=20, inputs=6):
    """y holds its own task, input and point."""
    alpha, x = np.arange(tasks, dtype=float), np.arange(5.0)
    u = np.arange(tasks * inputs, dtype=float).reshape(tasks, inputs, 1)
    return mno.Dataset(alpha=alpha, u=u, x=x, y=1e4 * alpha[:, None, None] + 10 * u + x)


def power_law(tasks, inputs, scatter=0.02):
    """Made-up runs whose error is n_alpha^tasks n_u^inputs, times a luck that a repeat shares."""
    rng, sweep = np.random.default_rng(0), {"n_alpha": [16, 32, 64], "n_u": [4, 8, 16]}
    settings = dict.fromkeys(BASE.having(name, n) for name in sweep for n in sweep[name])
    runs = []
    for repeat, luck in enumerate(rng.lognormal(0, 0.5, 6)):
        for s in settings:
            error = s.n_alpha**tasks * s.n_u**inputs * luck * rng.lognormal(0, scatter)
            runs.append(Run(s, repeat, error, 0.1, s.n_alpha * s.n_u, 100))
    return Study(BASE, sweep, runs, "Made up.")


def test_intervals_cover_95_percent():
    rng, means, ratios = np.random.default_rng(0), 0, 0
    for _ in range(1000):
        first, second = rng.gamma(10, 0.1, 5) * rng.gamma(20, 0.05, (2, 5)) * [[3], [2]]
        mean, ratio = mean_interval(first), ratio_interval(first, second)
        means += mean.low <= 3 <= mean.high
        ratios += ratio.low <= 1.5 <= ratio.high
    assert 925 <= means <= 975 and 925 <= ratios <= 975


@pytest.mark.parametrize(
    ("tasks", "inputs", "choice"),
    [(-1, -0.2, "tasks"), (-0.2, -1, "inputs"), (-0.5, -0.5, "undecided"), (0.1, 0.5, "undecided")],
)
def test_the_advice_follows_the_steeper_sweep(tasks, inputs, choice):
    found = power_law(tasks, inputs)
    assert found.advice.choice == choice
    assert found.advice.tasks.value == pytest.approx(2**tasks, rel=0.05)
    assert found.exponent("n_u").value == pytest.approx(inputs, abs=0.05)


def test_the_theory_has_the_shape_of_theorem_3_4():
    found = power_law(-1, -1)
    rates = [generalization_rate(n, d_W=1, d_U=1).value for n in (16, 64)]
    assert found.theory()[16] == pytest.approx(found.estimate(BASE.having("n_alpha", 16)).value)
    assert found.theory()[64] / found.theory()[16] == pytest.approx(rates[1] / rates[0])


def test_the_error_is_def_2_7_on_fresh_noise_free_pairs():
    found = study("integral", {}, n_alpha=8, n_u=2, n_x=6, noise=5.0, width=8, **TINY)
    sets, seeds = Sampled("integral"), running._seeds(0, 1)
    data, test = sets.training_set(found.base, seeds), sets.test_set(found.base, seeds)
    assert data.y.shape == (8, 2, 6) and data.y.std() > 3 and test.y.std() < 1
    assert torch.cdist(data.alpha, test.alpha).min() > 0.01
    model = mno.fit(data, steps=2, seed=seeds[2], progress=False, width=8, ranks=(2, 4, 4))
    with torch.no_grad():
        squared = (model(test.alpha[:, None], test.u, test.x) - test.y).square().mean()
    assert found.errors()[1] == pytest.approx(float(squared), rel=1e-4)
    assert found.estimate().value == pytest.approx(np.mean(found.errors()))


def test_a_bounded_study_resumes_only_with_its_bounds_and_says_why_it_has_no_rate(tmp_path):
    def run(theta, **options):
        sweep, bounds = {"n_alpha": [8, 16]}, Bounds(theta=theta)
        return study(labelled(), sweep, width=4, bounds=bounds, out=tmp_path, **TINY, **options)

    assert "rate is not shown: it needs two values of n_alpha from 16" in str(run(0.5))
    with pytest.raises(ValueError, match=r"options was .*'theta': 0\.5"):
        run(0.25, resume=True)


def test_subsets_are_nested_keep_their_labels_and_avoid_the_test_tasks():
    seeds = running._seeds(0, 0)
    sets = Subsets(labelled(), seeds)
    settings = Setting(4, 2, 3, 0.0, None), Setting(18, 5, None, 0.0, None)
    small, large = (sets.training_set(setting, seeds) for setting in settings)
    assert small.y.shape == (8, 3) and len(small.alpha.unique()) == 4 and len(large) == 90
    assert torch.equal(small.y, 1e4 * small.alpha + 10 * small.u + small.x[..., 0])
    assert torch.isin(small.u, large.u).all()
    assert not torch.isin(sets.test_set(settings[1], seeds).alpha, large.alpha).any()


def test_a_resumed_study_equals_an_unbroken_one(tmp_path, monkeypatch):
    def run(data=None, **changes):
        sweep = {"n_alpha": [16, 18], "width": [4]}
        return study(data or labelled(), sweep, **TINY | {"out": tmp_path} | changes)

    unbroken, fit, fits = run(out=None, repeats=3), running._run, []

    def interrupted(*arguments):
        fits.append(arguments)
        if len(fits) == 3:
            raise KeyboardInterrupt
        return fit(*arguments)

    monkeypatch.setattr(running, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run()
    with pytest.raises(ValueError, match=r"study\.json exists"):
        run()
    with pytest.raises(ValueError, match="steps was 2, and is now 3"):
        run(resume=True, steps=3)
    with pytest.raises(ValueError, match="source was data"):
        run(labelled(inputs=7), resume=True)
    assert run(resume=True, repeats=3).runs == unbroken.runs and len(fits) == 6 + 1

    rows = list(csv.DictReader((tmp_path / "study.csv").read_text().splitlines()))
    assert float(rows[1]["error"]) == unbroken.estimate().value and rows[1]["theory"]
    assert str(unbroken) in (tmp_path / "study.md").read_text("utf-8")
    assert matplotlib.image.imread(tmp_path / "study.png").std() > 0.03

    (tmp_path / "study.json").write_text(json.dumps({"format_version": 1, "runs": [3]}))
    with pytest.raises(ValueError, match="not a study that can be resumed"):
        run(resume=True)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("heat", {}, "unknown family"),
        ("integral", {"sweep": {"depth": [2]}}, "cannot sweep 'depth'"),
        ("integral", {"sweep": {"n_u": [0]}}, "n_u must be an integer of at least 1"),
        ("integral", {"sweep": {"noise": [-1]}}, "noise must be finite"),
        ("integral", {"repeats": 1}, "repeats must be an integer of at least 2"),
        ("integral", {"n_alpha": 10**6}, "over the limit"),
        ("integral", {"resume": True}, "resume needs a folder"),
        (labelled(), {"n_alpha": 19}, "at most 18"),
        (labelled(tasks=3), {"sweep": {"n_alpha": [2]}}, "too few tasks"),
    ],
)
def test_bad_requests_are_refused_before_any_fit(source, arguments, message, monkeypatch):
    monkeypatch.delattr(running, "_run")
    with pytest.raises(ValueError, match=message):
        study(source, **arguments)
