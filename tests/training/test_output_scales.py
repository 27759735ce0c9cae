"""The scale that `fit` chooses for y, and what it gains."""

import copy

import numpy as np
import pytest
import torch

import decade_cases as cases
import mno_ext as mno
from mno_ext.data import stream
from mno_ext.models import OutputScale
from mno_ext.problems import FAMILIES, generate
from mno_ext.training import Interrupted, Physics, fit_with_history, output_choice
from own_models import Blend, Modulated
from run_cases import TINY, before_each_step, same_bits, signal_at

# Where the test is of a way to train, and not of the default network's accuracy.
SMALL = {"ranks": (8, 8, 24), "width": 32, "depth": 2, "steps": 300, "progress": False}


def draw(case, count=400, seed=0):
    return mno.Dataset(**case(count, seed))


def errors(model, case):
    return mno.evaluate(model, draw(case, 100, 1)).channel_errors


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(output_choice, "LEAST_STEPS", 5)


@pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
class TestAccuracy:
    @pytest.mark.parametrize(
        ("case", "kinds"),
        [
            (cases.positive, ["log"]),
            (cases.with_boundary, ["log"]),
            (cases.scalar, ["log"]),
            (cases.reactor, ["linear", "log"]),
            (cases.amplitudes, ["amplitude"]),
            (cases.linear_amplitudes, ["amplitude"]),
            (cases.inverse, ["amplitude"]),
            (cases.nulls, ["linear"]),
        ],
    )
    def test_small_samples_are_as_good_as_large_ones_and_keep_their_sign(self, case, kinds):
        with mno.backend("native"):
            model, history = fit_with_history(draw(case), steps=300, progress=False)
            test = draw(case, 200, 1)
            found = mno.evaluate(model, test).channel_errors[:, -1]
            predicted, y = mno.predict(model, test), test.y
        assert model.scaling.output_kinds() == kinds and history.records[-1].step == 300
        smallest = torch.atleast_3d(y)[..., -1].norm(dim=1).argsort()[: len(y) // 4]
        assert found.mean() < 0.01 and found[smallest].mean() < 0.015
        if case in (cases.with_boundary, cases.nulls):
            assert predicted.min() >= 0
        elif "log" in kinds:
            assert (predicted.sign() == y.sign()).all()
            assert (predicted / y).log().abs().mean() < 0.01

    @pytest.mark.parametrize("kind", ["mno", "deeponet", "mionet", "own", "blend"])
    def test_every_model(self, kind):
        torch.manual_seed(0)
        members = [Modulated(2, 2, 1, 3), mno.SeparableMNO(2, 2, 1, (4, 4, 8), 16, 2, channels=3)]
        given = {"own": members[0], "blend": Blend(members)}.get(kind, kind)
        model = mno.fit(draw(cases.mixed), given, steps=300, progress=False)
        assert model.scaling.output_kinds() == ["log", "amplitude", "linear"]
        assert errors(model, cases.mixed).median(0).values.max() < 0.1

    @pytest.mark.parametrize("own_points", [False, True])
    def test_masked_and_own_points(self, own_points):
        arrays = cases.mixed(400, 0)
        mask = np.random.default_rng(0).random((400, 32)) < 0.7
        arrays["y"][~mask] = np.nan
        if own_points:
            arrays["x"] = np.broadcast_to(arrays["x"][:, None], (400, 32, 1)).copy()
        model = mno.fit(mno.Dataset(**arrays, mask=mask), **SMALL)
        assert errors(model, cases.mixed).median(0).values.max() < 0.05

    def test_a_users_loss_sees_physical_units(self):
        def relative(predicted, target):
            return ((predicted - target).norm(dim=1) / target.norm(dim=1)).mean()

        data = draw(cases.mixed)
        model = mno.fit(data, loss=relative, **SMALL)
        assert errors(model, cases.mixed).median(0).values.max() < 0.05

    def test_a_physics_loss_whose_boundary_value_starts_decades_off(self):
        def residual(model, alpha, u, x):
            rate = (3 + 8 * alpha[:, :1]) * (1 + alpha[:, 1:] * x.T)
            slope, y = model.derivative(alpha, u, x, 1)[..., 1], model(alpha, u, x)[..., 1]
            return slope + rate * y, model(alpha, u, 0 * x[:1])[..., 1] - 800

        physics = Physics(residual, mno.Dataset(**cases.reactor(200, 2) | {"y": None}))
        model = mno.fit(draw(cases.reactor, 100), steps=200, physics=physics, progress=False)
        assert model.scaling.output_kinds()[1] == "log"
        assert errors(model, cases.reactor).mean(0).max() < 0.015

    def test_data_on_disk(self, tmp_path, monkeypatch):
        mno.save_data(draw(cases.mixed), tmp_path / "data.h5")
        monkeypatch.setattr(stream, "BUFFER_VALUES", 30_000)
        data = mno.load_data(tmp_path / "data.h5", in_memory=False)
        model, history = fit_with_history(data, **SMALL)
        assert history.settings["streamed"]
        assert errors(model, cases.mixed).median(0).values.max() < 0.05


@pytest.mark.parametrize("family", FAMILIES)
def test_ordinary_data_trains_as_on_a_linear_scale(family, short_trials):
    data = generate(family, tasks=12, inputs=6, seed=0)
    model, history = fit_with_history(data, steps=40, **TINY)
    assert history.settings["outputs"] is None and history.records[-1].step == 40
    same_bits(model, mno.fit(data, steps=40, output_scale="linear", **TINY))


@pytest.mark.parametrize("name", ["burgers", "darcy"])
def test_public_fields_stay_linear(name, public_data, short_trials):
    fields = torch.load(public_data / "neuraloperator" / f"{name}_train_16.pt", weights_only=True)
    u, y = fields["x"].flatten(1).float(), fields["y"].flatten(1)
    data = mno.Dataset(u=u, x=torch.arange(y.shape[1]), y=y)
    model, history = fit_with_history(data, steps=40, **TINY)
    assert not isinstance(model.scaling.y, OutputScale) and history.records[-1].step == 40


def test_a_trial_overrules_a_wrong_guess_inside_the_budget(monkeypatch):
    monkeypatch.setattr(output_choice, "ROUGH", 1.0)
    arrays, steps = cases.nulls(400, 0), []
    arrays["mask"] = np.ones((400, 32), bool)  # its smoothness is then unknown
    with before_each_step(steps.append):
        model, history = fit_with_history(mno.Dataset(**arrays), steps=1200, **TINY)
    assert model.scaling.output_kinds() == ["linear"] and len(steps) == 1200
    assert "in trials of 150 steps" in history.settings["outputs"][0]
    assert mno.fit(mno.Dataset(**arrays), steps=1, **TINY).scaling.output_kinds() == ["log"]


def test_a_choice_by_trial_repeats_and_resumes(short_trials, tmp_path):
    data, options = draw(cases.nulls, 100), TINY | {"steps": 80}
    whole, history = fit_with_history(data, **options)
    assert history.records[-1].step == 60
    with pytest.raises(Interrupted), signal_at(25):
        mno.fit(data, checkpoint=tmp_path / "state", **options)
    with pytest.raises(ValueError, match="output_scale is None there"):
        mno.fit(data, checkpoint=tmp_path / "state", resume=True, output_scale="log", **options)
    steps = []
    with before_each_step(steps.append):
        resumed, again = fit_with_history(
            data, checkpoint=tmp_path / "state", resume=True, **options
        )
    same_bits(resumed, whole)
    assert len(steps) == 35 and again.settings["outputs"] == history.settings["outputs"]


def test_a_trial_that_overruns_its_seconds_is_given_up(monkeypatch):
    monkeypatch.setattr(output_choice, "LEAST_SECONDS", 0)
    monkeypatch.setattr(output_choice, "TRIAL_SHARE", 1e-6)
    _, history = fit_with_history(draw(cases.nulls, 100), seconds=0.3, **TINY)
    assert history.settings["outputs"] == ["Learning y on a linear scale, never negative."]


def test_the_option_forces_a_scale_or_says_why_not():
    data = draw(cases.mixed, 100)

    def fitted(scale, model="separable", **options):
        options = options | (TINY if isinstance(model, str) else {"progress": False})
        return mno.fit(data, model, steps=1, output_scale=scale, **options)

    assert not isinstance(fitted("linear").scaling.y, OutputScale)
    assert not isinstance(
        fitted("auto", bounds=mno.theory.Bounds(theta=1.0)).scaling.y, OutputScale
    )
    model = fitted(["amplitude", "linear", "auto"])
    assert model.scaling.output_kinds() == ["amplitude", "linear", "linear"]
    with pytest.raises(ValueError, match=r"y\[1\] has both signs"):
        fitted("log")
    for wrong in ("exp", ["log"], None):
        with pytest.raises(ValueError, match="for each of the 3 channels"):
            fitted(wrong)
    with pytest.raises(ValueError, match="a fitted model keeps its scale"):
        fitted("linear", model)


def test_adapting_keeps_the_scale_and_refuses_what_is_not_on_it():
    model, new = mno.fit(draw(cases.positive, 100), steps=20, **TINY), cases.positive(30, 1)
    adapted = mno.fit(mno.Dataset(**new), copy.deepcopy(model), steps=5, progress=False)
    assert adapted.scaling.y.table[:2].equal(model.scaling.y.table[:2])
    assert adapted.scaling.y.growth.equal(model.scaling.y.growth)
    for value, word in ((-1e-3, "negative"), (0, "zero")):
        new["y"][7, 3] = value
        with pytest.raises(ValueError, match=f"keeps y positive, but the new data has {word}"):
            mno.fit(mno.Dataset(**new), model, steps=5, progress=False, bad_runs="keep")


def test_a_held_out_value_of_the_other_sign_rules_out_a_logarithm():
    arrays = cases.positive(100, 0)
    _, history = fit_with_history(mno.Dataset(**arrays), steps=1, **TINY)
    arrays["y"][history.split.validation[0], 0] *= -1
    scaling = mno.fit(mno.Dataset(**arrays), steps=1, **TINY).scaling
    assert scaling.output_kinds() == ["amplitude"] and not scaling.y.sign.any()


def test_sparse_inputs_that_may_give_nothing_are_not_learned_as_logarithms():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 64)
    u = (rng.random((200, 64)) < 0.03) * rng.exponential(5, (200, 64))
    data = mno.Dataset(u=u, x=x, y=u @ np.exp(-5 * abs(x[:, None] - x)))
    model = mno.fit(data, steps=2, progress=False, bad_runs="keep")
    assert model.scaling.output_kinds() == ["linear"]


@pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
def test_adapting_is_refused_only_where_the_amplitude_is_far_off():
    def tasks(count, low, high):
        alpha, x = np.linspace(low, high, count)[:, None], np.linspace(0, 1, 16)
        return mno.Dataset(alpha=alpha, x=x, y=10 ** (4 * np.sin(1.5 * alpha)) * np.sin(5 * x))

    model = mno.fit(tasks(100, 0, 1), steps=100, progress=False)
    assert model.scaling.output_kinds() == ["amplitude"]
    with pytest.raises(ValueError, match=r"amplitude .* is off by a factor of"):
        mno.fit(tasks(40, 2, 2.5), model, steps=100, progress=False)
    mno.fit(tasks(40, 1, 1.5), model, steps=200, progress=False)
    assert mno.evaluate(model, tasks(17, 1.01, 1.49)).relative_l2["mean"] < 0.03
