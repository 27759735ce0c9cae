"""`auto`: the choice between a kernel, networks and their average."""

import signal

import pytest
import torch
from scipy.stats import spearmanr

import mno_ext as mno
from few_run_cases import X, error, tasks, wave, waves
from mno_ext.models.records import fingerprint
from mno_ext.training import Interrupted, fit_with_history
from mno_ext.training.auto import choice
from mno_ext.training.auto.scores import Scores
from mno_ext.training.constraints import Constraints

pytestmark = pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")


def fit(data, model="auto", **options):
    return fit_with_history(data, model, progress=False, **options)


def rough(count, seed=0):
    alpha = tasks(count, seed)
    return mno.Dataset(alpha=alpha, x=X, y=wave(alpha, X) + (alpha[:, :1] - 1 - X.T).abs())


@pytest.fixture
def always_averages(monkeypatch):
    """Short trials, after which the networks of all folds get a share, however poor they are."""
    monkeypatch.setattr(choice, "LEAST_TRIAL_STEPS", 1)
    monkeypatch.setattr(choice, "OVERFITTED", 0)
    monkeypatch.setattr(choice, "HOPELESS", {True: 1e9})
    monkeypatch.setattr(Scores, "best_shares", lambda *_: torch.tensor([0.25]).double())


def test_an_exact_kernel_ends_the_fit_early_and_has_every_run():
    data = waves(50)
    model, history = fit(data, seconds=60)
    assert isinstance(model, mno.KernelMNO) and len(model.runs) == 50
    assert "none is trained" in history.settings["choice"][-1]
    split, known = history.split, history.out_of_fold
    assert sorted([*split.train.tolist(), *split.validation.tolist()]) == list(range(50))
    assert len(split.validation) == 10 and len(known.samples) == 50 and len(known.folds) == 5
    assert history.best.train_loss < history.best.validation_loss


def test_a_network_is_tried_and_loses_fairly():
    model, history = fit(rough(30), steps=30)
    assert isinstance(model, mno.KernelMNO)
    assert history.settings["choice"][-1].startswith("Chose the kernel: the network has")


def test_a_kernel_is_passed_over_where_it_cannot_serve():
    generator = torch.Generator().manual_seed(0)
    u = torch.randn(500, 40, generator=generator)
    noise = mno.Dataset(u=u, x=torch.linspace(0, 1, 30), y=u[:, :30].square())
    model, history = fit(noise, steps=12)
    assert history.settings["choice"][0].startswith("No kernel is tried: it would leave")
    assert history.out_of_fold is None and history.records[-1].step == 12
    model, _ = fit(waves(20), steps=12, callback=lambda *_: None)
    assert not isinstance(model, mno.KernelMNO)


def test_an_average_is_chosen_only_where_it_helps():
    data = waves(40)
    scores, y = Scores(data, torch.arange(40)), data.y[..., None]
    one, other = 0.01 * torch.randn(2, *y.shape, generator=torch.Generator().manual_seed(0))
    assert scores.best_shares(y + one, y + other) == 0.5
    assert scores.best_shares(y + one, y + 9 * other) == 0
    assert scores.best_shares(y + 9 * one, y + other) == 1


def test_an_average_resumes_bit_for_bit_and_is_saved_and_adapted(
    always_averages, tmp_path, monkeypatch
):
    data, options = rough(25), {"steps": 40, "coverage": 0.9}
    model, history = fit(data, **options)
    assert type(model) is mno.Mean and len(model.members) == 6 and model.bands.count == 25

    apply, steps = Constraints.apply, []

    def counted(self, *given):
        steps.append(None)
        if len(steps) == 20:
            signal.raise_signal(signal.SIGTERM)
        return apply(self, *given)

    monkeypatch.setattr(Constraints, "apply", counted)
    with pytest.raises(Interrupted):
        fit(data, checkpoint=tmp_path / "run", **options)
    with pytest.raises(ValueError, match="has other data"):
        fit(rough(25, 1), checkpoint=tmp_path / "run", resume=True, **options)
    resumed, again = fit(data, checkpoint=tmp_path / "run", resume=True, coverage=0.9)
    assert len(steps) < 55 and fingerprint(resumed) == fingerprint(model)
    assert again.settings["choice"] == history.settings["choice"]
    assert resumed.bands.half_width.equal(model.bands.half_width)

    mno.save(model, tmp_path / "model")
    loaded, test = mno.load(tmp_path / "model"), rough(20, 2)
    assert error(loaded, test) == pytest.approx(before := error(model, test))
    assert fit(rough(15, 3), loaded, steps=20)[0] is loaded
    assert len(loaded.members[0].runs) == 40 and error(loaded, test) < before


@pytest.mark.parametrize(("name", "count", "steps"), [("kernel", 60, 100), ("separable", 200, 300)])
def test_bands_cover_new_runs_and_rank_their_errors(name, count, steps):
    def fronts(count, seed):
        alpha = tasks(count, seed)
        x = torch.linspace(0, 1, 48).double()
        return mno.Dataset(
            alpha=alpha, x=x, y=alpha[:, 1:] ** 3 * (20 * (x - alpha[:, :1] / 3)).tanh()
        )

    model, _ = fit(fronts(count, 0), name, steps=steps, coverage=0.9)
    test = fronts(200, 1)
    y, low, high = mno.predict_band(model, test)
    assert 0.85 < ((low <= test.y) & (test.y <= high)).double().mean() < 0.97
    assert spearmanr((high - low).flatten(), (y - test.y).abs().flatten())[0] > 0.5
    part = mno.Dataset(alpha=test.alpha[:3], x=test.x[5:9])
    assert torch.allclose(mno.predict_band(model, part).high, high[:3, 5:9], atol=1e-3)


def test_asking_for_bands_does_not_change_a_kernel():
    plain, banded = (fit(rough(25), "kernel", steps=20, coverage=c)[0] for c in (None, 0.9))
    assert fingerprint(plain) == fingerprint(banded) and plain.bands is None
