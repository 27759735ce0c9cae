"""Conditions that hold to rounding, in every use of a model."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.models.exact.fields import Spline
from mno_ext.training import Interrupted
from run_cases import same_bits, signal_at

T, S = torch.tensor(np.linspace(0, 1, 5)), torch.tensor(np.linspace(0, 0.7, 8))
X = torch.cartesian_prod(T, S)
SCHEMA = mno.Schema(alpha=["rate", "wall [K]"], u=mno.Quantity("T0", shape=8), x=["t", "s"], y="T")
ROD = ["T(s=0) = 300", "T(s=0.7) = wall", "T(t=0) = T0"]
EDGE = (X[:, 0] == 0) | (X[:, 1] == 0) | (X[:, 1] == 0.7)
TINY = {"ranks": (3, 3, 8), "width": 12, "depth": 1}


def rod(runs=60, seed=0, points=slice(None)):
    draws = torch.rand(runs, 3, generator=torch.Generator().manual_seed(seed)).double()
    alpha = torch.stack([1 + draws[:, 0], 310 + 10 * draws[:, 1]], 1)
    wave = 9 * draws[:, 2:] * torch.exp(-alpha[:, :1] * X[:, 0]) * (math.pi * X[:, 1] / 0.7).sin()
    y = 300 + (alpha[:, 1:] - 300) * X[:, 1] / 0.7 + wave
    return mno.Dataset(alpha=alpha, u=y[:, :8], x=X[points], y=y[:, points], schema=SCHEMA)


def fit(data, model="separable", **options):
    options = (TINY if model == "separable" else {}) | {"steps": 5} | options
    return mno.fit(data, model, progress=False, **options)


def edge_error(model, data):
    return float((model(data.alpha, data.u, data.x) - data.y)[:, EDGE].detach().abs().max())


def walls(alpha, u, x, raw):
    s = x[..., 1] / 0.7
    return 300 + (alpha[:, 1:] - 300) * s + s * (1 - s) * raw


@pytest.fixture(scope="module")
def fitted():
    return fit(rod(100), steps=60, exact=ROD, coverage=0.8)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("separable", {"output_scale": "log"}),
        ("separable", {"output_scale": "amplitude"}),
        ("spectral", {"width": 4, "depth": 1}),
        ("kernel", {}),
        (mno.Mean([mno.SeparableMNO(2, 8, 2, **TINY), mno.MIONet(2, 8, 2, 4, 8, 1)]), {}),
    ],
    ids=["log", "amplitude", "spectral", "kernel", "mean"],
)
def test_any_model_is_exact_from_its_file(model, options, tmp_path):
    mno.save(fit(rod(12), model, exact=ROD, **options), tmp_path / "model")
    assert edge_error(mno.load(tmp_path / "model"), rod(9, seed=1)) < 1e-12


def test_the_correction_is_continuous_and_does_no_harm(fitted):
    test = rod(20, seed=1)
    near = fitted(test.alpha, test.u, X + 1e-7 * (0.3 - X)) - test.y
    assert near[:, EDGE].abs().max() < 1e-4 < edge_error(fitted.members[0], test)
    assert mno.evaluate(fitted, test).rmse < mno.evaluate(fitted.members[0], test).rmse


def test_faces_beyond_the_points_do_no_harm():
    inner = X[:, 1] > 0
    model, test = fit(rod(points=inner), steps=40, exact=ROD[0]), rod(20, seed=1, points=inner)
    assert (model(test.alpha, test.u, X[~inner]) == 300).all()
    assert mno.evaluate(model, test).rmse < 1.02 * mno.evaluate(model.members[0], test).rmse


def test_bands_have_no_width_where_it_is_exact(fitted):
    test = rod(60, seed=1)
    known = ~mno.unsupported(fitted, test)
    _, low, high = (each[known] for each in mno.predict_band(fitted, test))
    assert (high == low)[:, EDGE].all() and (high > low)[:, ~EDGE].all()
    assert ((low <= test.y[known]) & (test.y[known] <= high))[:, ~EDGE].double().mean() > 0.7


@pytest.mark.parametrize("order", [(0, 2), (1, 1)])
def test_derivatives_are_those_of_the_output(fitted, order):
    data = rod(3)
    given = data.alpha, data.u, X, order
    found, general = fitted.derivative(*given), mno.Surrogate.derivative(fitted, *given)
    assert (found - general).abs().max() < 1e-4 * general.abs().max()
    with torch.inference_mode():
        assert torch.allclose(fitted.derivative(*given), found, atol=1e-5 * general.abs().max())


def test_inversion_export_and_adapting(fitted, tmp_path):
    run = rod(1, seed=2)
    found = mno.invert(fitted, run.u, X, run.y, noise=0.01, starts=1)
    assert abs(found.alpha[1] - run.alpha[0, 1]) < 0.5
    start, test = mno.Exact(fitted.members[0], ROD[2]), rod(4, seed=3)  # a face is slow to trace
    mno.export(start, tmp_path / "model.pt2", dtype=torch.float64)
    assert (tmp_path / "model.pt2").exists()  # only if the file gave the model's outputs
    mno.save(fitted, tmp_path / "model")
    adapted = fit(rod(20, seed=4), mno.load(tmp_path / "model"), steps=2)
    assert adapted.conditions == ROD and edge_error(adapted, test) < 1e-12


def test_channels_have_their_own_conditions():
    x, alpha = torch.linspace(0.1, 1.1, 6), 1 + torch.rand(20, 1)
    y = torch.stack([alpha * x, 2 - alpha * (x - 1.1), alpha.exp() * x], -1)
    exact = ["y[0](x=0.1) = 0.1 * alpha", "y[1](x=1.1) = 2"]
    model = fit(mno.Dataset(alpha=alpha, x=x, y=y), exact=exact)
    found, plain = (each(alpha, None, x[:, None]) for each in (model, model.members[0]))
    assert torch.allclose(found[:, 0, 0], y[:, 0, 0], rtol=2e-7, atol=0)
    assert (found[:, -1, 1] == 2).all()
    assert torch.allclose(found[..., 2], plain[..., 2], atol=1e-5)


@pytest.mark.parametrize("exact", [walls, "T = 300 + (wall - 300) * s / 0.7 + s * (0.7 - s) * raw"])
def test_a_transform_is_trained_through_and_saved(exact, tmp_path):
    model, test = fit(rod(60), steps=40, exact=exact, coverage=0.7), rod(9, seed=1)
    mno.save(model, path := tmp_path / "model")
    own = {"transform": exact} if callable(exact) else {}
    band = mno.predict_band(mno.load(path, **own), test)
    ends = (X[:, 1] == 0) | (X[:, 1] == 0.7)
    assert (band.y - test.y)[:, ends].abs().max() < 1e-11
    assert (band.high - band.low)[:, ends].median() == 0
    assert mno.evaluate(model, test).of_variation[0] < 0.2
    if own:
        with pytest.raises(ValueError, match="load it with transform="):
            mno.load(path)
        with pytest.raises(ValueError, match="other outputs"):
            mno.load(path, transform=lambda alpha, u, x, raw: raw)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    exact = [ROD[0], walls]
    options = {"steps": 6, "exact": exact, "checkpoint": tmp_path / "state", "resume": True}
    with signal_at(3), pytest.raises(Interrupted):
        fit(rod(), **options)
    same_bits(fit(rod(), **options), fit(rod(), steps=6, exact=exact))


def test_a_residual_sees_the_conditions():
    def residual(model, alpha, u, x):
        assert (model(alpha, u, x * torch.tensor([1, 0])) == 300).all()
        return model.derivative(alpha, u, x, (1, 0))

    model = fit(rod(), steps=2, exact=ROD, physics=mno.Physics(residual, rod(seed=1)))
    assert edge_error(model, rod(5, seed=2)) < 1e-12


def test_the_command_line(tmp_path, capsys):
    mno.save_data(rod(), data := tmp_path / "rod.npz")
    words = ["train", str(data), "--steps", "3", "--model", "separable", "--quiet", "--no-report"]
    main([*words, "--out", str(tmp_path / "run"), *(f"--exact={each}" for each in ROD)])
    assert edge_error(mno.load(tmp_path / "run/model.safetensors"), rod(5, seed=1)) < 1e-12
    assert main([*words, "--out", str(tmp_path / "other"), "--exact", "T(s=0) = 0"]) == 1
    assert "contradicts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("exact", "message"),
    [
        ("T(s=0) = 301", r"contradicts 'T\(s=0\) = 301': .* has T = 300 at the point .*not 301"),
        ("T = 7 + s * raw", "contradicts"),
        ("T(s=-0.01) = 0", "do not approach it"),
        ("T(s=0.6999) = 300", "do not approach it"),
        ("dT/ds(s=0) = 0", "give a derivative as a Physics residual"),
        ("T + 1(s=0) = 0", "is none of T"),
        ("T(s=0) = 300 within -1", "cannot be negative"),
        (["T(s=0) = 301", "T(t=0) = T0"], "differ by 1 where they meet"),
        ("T(s=7) = 300", "runs from 0 to 0.7"),
        (["T(s=0) = 300", "y(x[1]=0) = 300"], "already sets"),
        ("T(z=0) = 300", "z is none of t, s"),
        ("T(s=0) = alpha[2]", "not among the 2 columns"),
        ("T(s=0) = u[0:3]", "do not lie on the grid"),
        ("T(s=wall) = 1", "must be a number"),
        ("T(s=0) = log(-rate)", "not finite"),
        ("T(s=0) = print(1)", "is not allowed"),
        ("T(s=0) = rate.real", "is not allowed"),
        ("T = 300", "say where it holds"),
        ("T(s=0)", "write it like"),
        (lambda alpha, u, x, raw: raw[..., None], "must return the shape"),
    ],
)
def test_a_bad_condition_is_refused(exact, message):
    with pytest.raises(ValueError, match=message):
        fit(rod(), exact=exact)


def test_what_cannot_be_read_for_certain_or_held_is_refused():
    alpha, x = torch.rand(9, 1), torch.linspace(0, 1, 5000)
    data = mno.Dataset(alpha=alpha, u=alpha * x, x=x, y=alpha * x, schema=mno.Schema(alpha="pi"))
    for exact, message in (("y(x=1) = pi", "called pi too"), ("y(x=1) = u", "4,096 sensors")):
        with pytest.raises(ValueError, match=message):
            fit(data, exact=exact)


@pytest.mark.parametrize(
    ("position", "x"),
    [(1000.1, torch.linspace(1000.1, 1001.1, 6)), (0, S + math.cos(math.pi / 2))],
    ids=["float32", "trigonometry"],
)
def test_a_rounded_point_is_on_its_face(position, x):
    alpha = 1 + torch.rand(20, 1)
    data = mno.Dataset(alpha=alpha, x=x, y=alpha * (x - x[0]))
    assert not fit(data, exact=f"y(x={position}) = 0")(alpha, None, x[:1, None]).any()
    with pytest.raises(ValueError, match=r"contradicts .* at the point"):
        fit(data, exact=f"y(x={position}) = 0.1")


def test_a_periodic_model_stays_periodic():
    alpha, x = 1 + torch.rand(20, 1), torch.arange(8.0)[:, None] / 4
    data = mno.Dataset(alpha=alpha, x=x, y=alpha * (math.pi * x.T).sin())
    model = fit(data, exact="y(x=0) = 0", periodic={0: 2.0})
    model.reach = [0.5]
    for order in (0, 1):
        here, there = (model.derivative(alpha, None, x + each, order) for each in (0, 2))
        assert torch.allclose(here, there, atol=1e-5)


def test_an_initial_state_has_a_number_for_each_channel():
    u = torch.rand(20, 2).double()
    model = fit(mno.Dataset(u=u, x=T, y=u[:, None] * (1 + T[:, None])), exact="y(x=0) = u")
    assert torch.equal(model(None, u, T[:1, None])[:, 0], u)


def test_within_allows_noise():
    assert fit(rod(), exact="T(s=0) = 301 within 2")(rod().alpha, rod().u, X[:1]).unique() == 301


def test_a_trunk_that_vanishes_gives_the_value_there():
    class Trunk(torch.nn.Linear):
        def forward(self, x):
            return (1 - x**2) * super().forward(x)

    x, alpha = torch.linspace(0, 1, 9), 1 + torch.rand(20, 1)
    data = mno.Dataset(alpha=alpha, x=x, y=2 + alpha * x * (1 - x))
    model = fit(data, mno.SeparableMNO(1, None, 1, (2, 1, 4), 8, 1, trunk=Trunk(1, 4)))
    assert (mno.predict(model, data)[:, [0, -1]] == 2).all()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(4, 7), st.integers(4, 7))
def test_the_spline_reproduces_cubics(seed, rows, columns):
    rng = np.random.default_rng(seed)
    first, second = (rng.permutation((0.1 + rng.random(n)).cumsum()) for n in (rows, columns))
    factors, x = rng.normal(size=(4, 4)), 3 * rng.random((1, 6, 2))
    values = np.polynomial.polynomial.polygrid2d(first, second, factors)
    found = Spline({1: first, 0: second}, {})(torch.tensor(values).view(1, -1), torch.tensor(x))
    expected = np.polynomial.polynomial.polyval2d(x[..., 1], x[..., 0], factors)
    assert np.allclose(found, expected, rtol=1e-6, atol=1e-6)
