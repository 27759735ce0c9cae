import csv

import numpy as np
import pytest
import torch
from scipy.stats import qmc

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.training.kernel.building import fit_kernel

X = np.linspace(0, 1, 10)


def cube(runs, columns, seed=0):
    return qmc.LatinHypercube(columns, seed=seed).random(runs)


def runs_at(alpha, names=None, u=None):
    unit = (alpha - alpha.min(0)) / np.ptp(alpha, axis=0).clip(1e-9)
    y = 3 + np.sin(5 * unit[:, :1] + X) * np.cos(4 * unit[:, 1:2]) + (0 if u is None else u[:, :1])
    return mno.Dataset(alpha=alpha, u=u, x=X, y=y, schema=names and mno.Schema(alpha=names))


def kernel(data):
    model = fit_kernel(data, torch.arange(len(data)), seconds=0.3)
    mno.set_support(model, data)
    return model


@pytest.mark.parametrize("kind", ["kernel", "network"])
def test_runs_go_where_the_model_knows_least_and_keep_apart(kind):
    alpha = cube(40, 2)
    alpha = alpha[np.hypot(*(alpha - 0.6).T) > 0.3]
    data = runs_at(alpha)
    model = kernel(data) if kind == "kernel" else mno.fit(data, steps=60, width=16, progress=False)
    found = mno.suggest(model, 4, independent=True).alpha
    assert (found - 0.6).norm(dim=1).min() < 0.25 and torch.pdist(found).mean() > 0.25
    assert found.equal(mno.suggest(model, 4, independent=True).alpha)


def test_the_table_has_names_labels_and_whole_numbers_and_can_be_predicted(tmp_path, capsys):
    unit, labels = cube(30, 4), ["=cmd()", "steel, cold", "-3"]
    label = (3 * unit[:, 3:]).astype(int) == np.arange(3)
    alpha = np.c_[10 ** (4 * unit[:, 0] - 9), 1e9 + unit[:, 1], 3 + 6 * unit[:, 2] // 1, label]
    names = ["D [m2/s]", "start", "@fins", mno.Quantity("metal", labels=labels), "g"]
    mno.save(kernel(runs_at(np.c_[alpha, np.full(30, 9.81)], names)), model := tmp_path / "model")
    command = ["suggest", str(model), "--count", "12", "--out", str(out := tmp_path / "next.csv")]
    assert main(command) == 0
    heading, *rows = csv.reader((text := out.read_text("utf-8")).splitlines())
    assert heading == ["D [m2/s]", "start", "'@fins", "metal", "g"] and len(rows) == 12
    d, start, fins, metal, g = zip(*rows, strict=True)
    assert 1e-9 < min(map(float, d)) < max(map(float, d)) < 1e-5 and len(set(start)) == 12
    assert set(fins) <= set("345678") and set(g) == {"9.81"}
    assert set(metal) <= {"'=cmd()", "steel, cold", "-3"}
    loaded = mno.load(model)
    assert mno.read_for(loaded, out).alpha == pytest.approx(mno.suggest(loaded, 12).alpha)

    assert main([*command, "--seed", "1"]) == 1 and out.read_text("utf-8") == text
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--set", "metal=-3", "--range", "@fins=9:10"]) == 0
    _, *rows = csv.reader(out.read_text("utf-8").splitlines())
    assert {(row[2], row[3]) for row in rows} <= {("9", "-3"), ("10", "-3")}


@pytest.mark.parametrize("follow", [np.multiply, np.add])
def test_new_runs_keep_a_product_or_a_sum(follow):
    alpha = 1 + 3 * cube(30, 2)
    found = mno.suggest(kernel(runs_at(np.c_[alpha, follow(*alpha.T)], list("abc"))), 5)
    a, b, c = found.alpha.numpy().T
    assert c == pytest.approx(follow(a, b), rel=3e-5) and "vary together" in found.notes[0]


def test_an_input_function_is_one_that_was_run():
    u = np.random.default_rng(0).normal(size=(30, 1)) * np.linspace(1, 2, 12)
    found = mno.suggest(kernel(runs_at(cube(30, 2), u=u)), 3)
    assert torch.cdist(found.u, torch.from_numpy(u)).amin(1).max() < 1e-5
    assert list(found.table)[:3] == ["alpha[0]", "alpha[1]", "u[0]"]

    model = kernel(mno.Dataset(u=u, x=X, y=np.sin(u[:, :1] + X)))
    with pytest.raises(ValueError, match="only 0 new runs were found, not 8; give candidates"):
        mno.suggest(model)
    offered = mno.Dataset(u=np.vstack([u[:2], 1.001 * u[2], [3 * u[0] / u[0, 0]] * 2]), x=X)
    assert mno.suggest(model, 2, candidates=offered).table["candidate"] == [3, 2]
    with pytest.raises(ValueError, match="only 2 new runs"):
        mno.suggest(model, 3, candidates=offered)
    with pytest.raises(ValueError, match="from 1 to 256"):
        mno.suggest(model, 10**9)


def test_a_run_beyond_those_that_the_model_keeps_is_not_suggested_again():
    data = runs_at(alpha := cube(600, 2))
    offered = mno.Dataset(alpha=np.vstack([alpha, [[0.5, 0.5]]]), x=X)
    found = mno.suggest(kernel(data), 1, candidates=offered)
    assert found.table["candidate"] == [600] and "only 512 of its 600" in found.notes[0]
