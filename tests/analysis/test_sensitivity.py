import json
import math

import numpy as np
import pytest
import torch
from scipy.stats import qmc

import mno_ext as mno
from mno_ext.analysis import PredictionWarning
from mno_ext.analysis.design.runs import Part
from mno_ext.analysis.design.ties import tied_groups
from mno_ext.cli import main

LINE = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]


class Formula(mno.Surrogate):
    physical_units = True

    def __init__(self, function, data, channels):
        super().__init__(data.alpha_dim, data.u_dim, 1, len(channels) or None)
        self.function, self.schema = function, data.schema.having("y", channels or [None])

    def compute(self, alpha, u, x):
        return self.function(*alpha.T[..., None], *([] if u is None else [u]), x[..., 0])


def known(function, alpha, names="abcdefgh", u=None, x=LINE[:1], channels=()):
    """An exact model that remembers these runs."""
    schema = mno.Schema(alpha=list(names)[: alpha.shape[1]])
    data = mno.Dataset(alpha=alpha, u=u, x=x, schema=schema)
    model = Formula(function, data, channels)
    mno.set_support(model, data)
    return model


def cube(runs, columns, seed=0):
    return qmc.LatinHypercube(columns, seed=seed).random(runs)


def ishigami(a, b, c, x):
    return a.sin() + 7 * b.sin() ** 2 + 0.1 * c**4 * a.sin()


ISHIGAMI = torch.tensor([[0.3139, 0.4424, 0], [0.5576, 0.4424, 0.2437]], dtype=torch.float64)


def test_ishigami_and_the_coverage_of_its_intervals():
    model = known(ishigami, math.pi * (2 * cube(200, 3) - 1))
    found = mno.sensitivity(model)
    assert found.factors == ["a", "b", "c"] and not found.notes
    assert torch.cat([found.first_order, found.total]) == pytest.approx(ISHIGAMI, abs=0.015)
    ranges, inside = dict.fromkeys("abc", (-math.pi, math.pi)), []
    for seed in range(8):
        found = mno.sensitivity(model, ranges=ranges, samples=1024, seed=seed)
        low, high = torch.cat([found.first_order_interval, found.total_interval]).unbind(-1)
        inside.append((low <= ISHIGAMI) & (high >= ISHIGAMI))
        assert (high - low).mean() < 0.12
    assert torch.stack(inside).double().mean() > 0.85


def test_sobols_g_function():
    weights = torch.tensor([0, 1, 4.5, 9, 99])
    parts = 1 / (3 * (1 + weights) ** 2)
    whole = (1 + parts).prod() - 1

    def g(*columns):
        return (((4 * torch.cat(columns[:-1], 1) - 2).abs() + weights) / (1 + weights)).prod(
            1, True
        )

    found = mno.sensitivity(known(g, cube(300, 5)))
    assert found.first_order[0] == pytest.approx(parts / whole, abs=0.01)
    assert found.total[0] == pytest.approx(parts * (whole + 1) / (1 + parts) / whole, abs=0.01)


@pytest.mark.parametrize("points", [20, 3000])
def test_points_weigh_by_their_variance_and_channels_stay_apart(points):
    def fields(a, b, x):
        return torch.stack([1e6 + a * x + 0.1 * b, 1e-9 * b * x, 3 + 0 * a * x], -1)

    x = torch.linspace(0, 1, points, dtype=torch.float64)[:, None]
    found = mno.sensitivity(known(fields, cube(99, 2), x=x, channels=["T", "p", "c"]), samples=1024)
    share = float(x.square().mean() / (x.square().mean() + 0.01))
    assert found.total[:2].flatten() == pytest.approx([share, 1 - share, 0, 1], abs=0.02)
    assert found.to_dict()["channels"]["c"]["total"] == {"a": None, "b": None}


def test_inputs_are_drawn_as_in_the_runs():
    """Five terms of equal variance, if each has its own distribution."""
    unit = cube(300, 5)
    normal = torch.special.ndtri(torch.from_numpy(unit[:, 1])).numpy()
    label = (unit[:, 2:3] * 3).astype(int) == np.arange(3)
    alpha = np.c_[10 ** (4 * unit[:, 0]), normal, label, (4 * unit[:, 3]) // 1, np.full(300, 7.0)]
    u = (12**0.5 * unit[:, 4:]) * np.linspace(1, 2, 30)

    def terms(k, n, _, iron, lead, fins, fixed, u, x):
        assert (fins == fins.round()).all() and (fixed == 7).all()
        metal = (iron + 2 * lead) * 1.5**0.5
        return k.log10() * 0.75**0.5 + n + metal + fins / 1.25**0.5 + u[:, :1]

    names = ["k", "n", mno.Quantity("metal", labels=["tin", "iron", "lead"]), "fins", "fixed"]
    model = known(terms, alpha, names, u)
    found = mno.sensitivity(model, samples=2048)
    assert found.factors == ["k", "n", "metal", "fins", "u"] and "logarithmic" in found.drawn[0]
    assert found.first_order[0] == pytest.approx([0.2] * 5, abs=0.02)
    found = mno.sensitivity(model, ranges={"metal": "lead", "n": 0, "k": (1, 100)}, samples=2048)
    assert found.total[0] == pytest.approx([1 / 9, 4 / 9, 4 / 9], abs=0.02)
    assert found.notes == ["Held constant: n, metal, fixed."]


TIES = {
    "a copy": (lambda a, b, c: 2 * a, "a + d"),
    "a parabola": (lambda a, b, c: (a - 1.5) ** 2, "a + d"),
    "a correlation": (lambda a, b, c: a + 0.2 * np.sin(1e3 * b), "a + d"),
    "a product": (lambda a, b, c: a * b / c, "a + b + c + d"),
}


@pytest.mark.parametrize("tie", TIES)
def test_tied_parameters_are_one_factor(tie):
    alpha, (follow, name) = 1 + cube(60, 4), TIES[tie]
    alpha = np.insert(alpha, 3, follow(*alpha.T[:3]), 1)
    model = known(lambda a, b, c, d, e, x: a - d / 2 + e, alpha)
    found = mno.sensitivity(model, samples=512)
    assert found.factors[0] == name and "one factor" in found.notes[0]
    if tie == "a copy":  # the two cancel in every run
        assert found.total[0] == pytest.approx([0, 0, 0, 1], abs=0.02)
        with pytest.warns(PredictionWarning, match="outside what the model has seen"):
            assert len(mno.sensitivity(model, independent=True, samples=128).factors) == 5
        with pytest.raises(ValueError, match="a, d vary together"):
            mno.sensitivity(model, ranges={"d": 3})


def test_chance_and_repeated_tasks_make_no_ties_but_a_fixed_sum_does():
    parts = [Part(str(at), "alpha", "number", np.array([at])) for at in range(8)]
    designs = (np.random.default_rng(seed).random((30, 8)).repeat(4, 0) for seed in range(100))
    assert sum(len(tied_groups(rows, parts)) < 8 for rows in designs) <= 4
    assert len(tied_groups(np.random.default_rng(0).dirichlet([1] * 8, 60), parts)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"z": 1}}, "no input 'z'; it has a"),
        ({"ranges": {"a": (2, 1)}}, "a low and a higher end"),
        ({"ranges": {"a": "wide"}}, "a low and a higher end"),
        ({"ranges": {"a": 0.5}}, "no input varies"),
        ({"samples": 3}, "from 128"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        mno.sensitivity(known(lambda a, x: a, cube(20, 1)), **options)


def test_a_model_that_remembers_nothing_takes_runs():
    model = known(lambda a, x: a, cube(20, 1))
    model.support = None
    with pytest.raises(ValueError, match="does not remember"):
        mno.sensitivity(model)
    found = mno.sensitivity(model, mno.Dataset(alpha=cube(20, 1), x=LINE[:1]), samples=512)
    assert float(found.total) == pytest.approx(1, abs=0.02)


def test_the_command(tmp_path, capsys):
    alpha, schema = cube(60, 2), mno.Schema(alpha=["w", "k\x1b"], y=["sag"])
    y = 1 + (3 * alpha[:, :1] + alpha[:, 1:]) * LINE.numpy().T
    data = mno.Dataset(alpha=alpha, x=LINE, y=y, schema=schema)
    mno.save(mno.fit(data, steps=100, width=16, progress=False), path := tmp_path / "model")
    command = ["sensitivity", str(path), "--samples", "512"]
    assert main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["channels"]["sag"]
    assert found["first_order"] == pytest.approx({"w": 0.9, "k\x1b": 0.1}, abs=0.04)
    assert main([*command, "--range", "w=0.4:0.5"]) == 0
    shown = capsys.readouterr().out
    assert shown.splitlines()[1].split()[0] == r"k\x1b" and "0.4 to 0.5" in shown
