"""Training from an equation and its conditions, with no solved runs."""

import re

import pytest
import torch

import mno_ext as mno
from mno_ext.training import FitWarning, Interrupted, fit_with_history
from run_cases import same_bits, signal_at

X, ENDS = torch.linspace(0, 1, 32).double()[:, None], torch.tensor([[0.0], [1.0]]).double()
K = torch.pi * torch.arange(1, 3).double()
GRID = torch.cartesian_prod(X[::3, 0], X[:, 0])
SMALL = {"width": 24, "progress": False}


def inputs(count, seed=0):
    return torch.randn(count, 2, generator=torch.Generator().manual_seed(seed)).double()


def poisson(size=1.0, offset=0.0, ends=ENDS):
    def equation(model, alpha, u, x):
        inner = model.derivative(alpha, u, x, 2) + size * u @ torch.sin(K * x).T
        return (inner, model(alpha, u, ends) - offset) if len(ends) else inner

    u, free = inputs(40, 1), mno.Dataset(u=inputs(100), x=X)
    test = mno.Dataset(u=u, x=X, y=offset + size * u @ (torch.sin(K * X) / K**2).T)
    return free, mno.Physics(equation, free), test


def heat(*conditions):
    def equation(model, alpha, u, x):
        t, s = x.unbind(1)
        found = {
            "start": model(alpha, u, torch.stack([0 * t, s], 1)) - u @ torch.sin(K * x[:, 1:]).T,
            "walls": model(alpha, u, torch.stack([t, s.round()], 1)),
        }
        y_t, y_ss = (model.derivative(alpha, u, x, order) for order in ((1, 0), (0, 2)))
        return y_t - alpha * y_ss, *(found[name] for name in conditions)

    alpha, u = 0.02 + 0.03 * inputs(120, 2)[:, :1].sigmoid(), inputs(120)
    y = u[:, None] * torch.exp(-alpha[:, None] * K**2 * GRID[:, :1]) * torch.sin(K * GRID[:, 1:])
    free = mno.Dataset(alpha=alpha[:100], u=u[:100], x=GRID)
    test = mno.Dataset(alpha=alpha[100:], u=u[100:], x=GRID, y=y[100:].sum(2))
    return free, mno.Physics(equation, free), test


@pytest.mark.filterwarnings("ignore::mno_ext.analysis.PredictionWarning")
@pytest.mark.parametrize(
    ("case", "steps", "limit"),
    [(poisson(1e-5, 3e-3), 80, 0.04), (heat("start", "walls"), 70, 0.1)],
    ids=["tiny on an offset", "heat"],
)
def test_it_finds_the_solution_in_any_units(case, steps, limit):
    free, physics, test = case
    model = mno.fit(free, steps=steps, physics=physics, **SMALL)
    assert mno.evaluate(model, test).of_variation[0] < limit


def test_boundary_values_are_one_more_condition():
    free, physics, test = poisson(1e6, offset=2e5, ends=())
    labels = mno.Dataset(u=free.u, x=ENDS, y=torch.full((100, 2), 2e5))
    model, history = fit_with_history(labels, steps=120, physics=physics, **SMALL)
    assert history.of_residual and mno.evaluate(model, test).of_variation[0] < 0.02


@pytest.mark.filterwarnings("ignore::mno_ext.training.FitWarning")
def test_labels_validate_unless_they_are_a_condition(tmp_path, monkeypatch):
    monkeypatch.setattr("mno_ext.analysis.report.baselines.KERNEL_SECONDS", 0.05)
    u = 1 + inputs(40)[:, :1].sigmoid()

    def decay(model, alpha, u, x):
        return model.derivative(alpha, u, x, 1) + model(alpha, u, x)

    def whole(model, alpha, u, x):
        return decay(model, alpha, u, x), model(alpha, u, ENDS[:1]) - u

    def fit(labels, residual, **options):
        physics = mno.Physics(residual, mno.Dataset(u=u, x=X))
        return fit_with_history(labels, steps=1, physics=physics, **SMALL | options)

    first, last = (mno.Dataset(u=u, x=x, y=u * (-x).exp()) for x in ENDS.split(1))
    assert not fit(last, whole)[1].of_residual
    assert not fit(first, lambda *given: decay(*given).flatten())[1].of_residual
    assert fit(first, decay, coverage=0.5)[0].bands is not None
    assert fit(mno.Dataset(u=u, x=X[9:10], y=torch.ones(40, 1)), decay)[1].of_residual
    model, history = fit(first, decay)
    mno.analysis.write_report(model, first, history, page := tmp_path / "page.html")
    assert history.of_residual and "say nothing of the error elsewhere" in page.read_text()


def test_a_residual_may_repeat_an_exact_condition_but_not_contradict_it():
    free, physics, _ = poisson(offset=1.0)
    with pytest.warns(FitWarning, match="is still"):
        mno.fit(free, steps=1, physics=physics, exact=["y(x=0) = 1", "y(x=1) = 1"], **SMALL)
    with pytest.raises(ValueError, match="contradicts the exact conditions"):
        mno.fit(free, steps=1, physics=physics, exact=["y(x=0) = 1", "y(x=1) = 2"], **SMALL)


def test_a_small_residual_with_a_large_error_is_noticed():
    def swing(model, alpha, u, x):
        start = model.derivative(alpha, u, ENDS[:1], 1), model(alpha, u, ENDS[:1]) - 1
        return model.derivative(alpha, u, x, 2) + alpha**2 * model(alpha, u, x), *start

    alpha = 12 + inputs(40)[:, :1].sigmoid()
    free = mno.Dataset(alpha=alpha, x=X)
    with pytest.warns(FitWarning, match="y may be off by") as found:
        model = mno.fit(free, steps=10, physics=mno.Physics(swing, free), **SMALL)
    said = float(re.search(r"off by (\d+)%", str(found[-1].message))[1]) / 100
    y = (alpha * X.T).cos()
    assert said == pytest.approx(float((model(alpha, None, X).detach() - y).norm() / y.norm()), 0.2)


def test_channels_of_unlike_sizes_and_a_nonlinear_equation():
    def equation(model, alpha, u, x):
        y, slopes = model(alpha, u, x), model.derivative(alpha, u, x, 1)
        start = model(alpha, u, ENDS[:1]) - torch.tensor([1e4, 0.0])
        return (
            slopes[..., 0] + 1e-4 * alpha * y[..., 0] ** 2,
            slopes[..., 1] - 1e-9 * y[..., 0],
            start,
        )

    alpha = 1 + inputs(50)[:, :1].sigmoid()
    free = mno.Dataset(alpha=alpha, x=X, schema=mno.Schema(y=["n [1/m3]", "dose"]))
    model = mno.fit(free, steps=1, physics=mno.Physics(equation, free), **SMALL)
    assert model.schema.titles("y") == ["n [1/m3]", "dose"]
    y = torch.stack([1e4 / (1 + alpha * X.T), 1e-5 * (alpha * X.T).log1p() / alpha], -1)
    assert torch.allclose(model.scaling.y.shift, y.mean((0, 1)), rtol=0.1, atol=0)
    assert torch.allclose(model.scaling.y.scale, y.std((0, 1)), rtol=0.1, atol=0)


def test_a_residual_is_never_called_an_error(tmp_path, capsys):
    free, physics, test = poisson(ends=())
    with pytest.warns(FitWarning, match="held-out residual is still"):
        model, history = fit_with_history(
            free, steps=2, physics=physics, exact=["y(x=0) = 0", "y(x=1) = 0"], width=8
        )
    shown = capsys.readouterr().err
    assert "not an error in y" in shown and ", held-out residual " in shown
    assert "not an error in y" in history.to_dict()["split"]["description"]
    mno.save(model, tmp_path / "model")
    model = mno.load(tmp_path / "model")
    assert model.accuracy.of_residual and not mno.predict(model, test)[:, [0, -1]].any()
    with pytest.raises(ValueError, match="no solved runs"):
        mno.analysis.write_report(model, free, history, tmp_path / "page.html")
    assert mno.calibrate(model, test, 0.8).count == 40
    assert not mno.fit(test, model, steps=2, progress=False).accuracy.of_residual


def test_held_out_inputs_take_no_step():
    free, physics, _ = poisson()
    drawn = []

    def watched(model, alpha, u, x):
        drawn.extend(u[:, 0].tolist() * (model.training and model.scaling is not None))
        return physics.residual(model, alpha, u, x)

    _, history = fit_with_history(free, steps=5, physics=mno.Physics(watched, free), **SMALL)
    assert drawn and not {*drawn} & {*free.u[history.split.validation, 0].tolist()}


def test_a_missing_condition_is_noticed():
    free, physics, _ = poisson(ends=ENDS[:1])
    with pytest.raises(ValueError, match="many solutions"):
        mno.fit(free, physics=physics)
    free, physics, _ = heat("start")
    with pytest.warns(FitWarning, match="hardly fix y"):
        mno.fit(free, steps=1, physics=physics, **SMALL)
    free, physics, _ = poisson(size=0)
    with pytest.raises(ValueError, match="y = 0 meets"):
        mno.fit(free, physics=physics)


def test_a_missing_condition_is_noticed_beyond_the_solved_runs(recwarn):
    _, whole, test = poisson()
    few = mno.Dataset(u=0.1 * test.u, x=X, y=0.1 * test.y)
    mno.fit(few, steps=1, physics=whole, **SMALL)
    assert not any("many solutions" in str(each.message) for each in recwarn)
    with pytest.warns(FitWarning, match="many solutions, and .* lie beyond the solved runs"):
        mno.fit(few, steps=1, physics=poisson(ends=())[1], **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coverage": 0.9}, "bands need solved runs"),
        ({"model": "kernel"}, "needs solved runs"),
        ({"output_scale": "log"}, "linear scale"),
        ({"physics": None}, "or an equation"),
        ({"physics": mno.Physics(lambda m, *a: m(*a).mean(), poisson()[0])}, "row for each sample"),
    ],
)
def test_what_needs_labels_is_refused(options, message):
    free, physics, _ = poisson()
    with pytest.raises(ValueError, match=message):
        mno.fit(free, **{"physics": physics} | options)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    free, physics, _ = poisson()
    options = {"steps": 4, "physics": physics} | SMALL
    with signal_at(2), pytest.raises(Interrupted):
        mno.fit(free, checkpoint=tmp_path / "state", **options)
    resumed = mno.fit(free, checkpoint=tmp_path / "state", resume=True, **options)
    same_bits(resumed, mno.fit(free, **options))
