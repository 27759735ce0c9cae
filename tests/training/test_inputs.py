"""How the columns of an input are told apart where the schema does not say."""

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.schema import Quantity, Schema
from mno_ext.training import fit_with_history
from mno_ext.training.inputs import pieces

X = np.linspace(0, 1, 32)
SMALL = {"ranks": (8, 8, 16), "width": 32, "depth": 2, "progress": False}


def waves(seed, count=300):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)) @ np.sin(np.pi * np.c_[1:4] * X)


def scalars(sizes, own=1.0):
    rng = np.random.default_rng(0)
    return (10 + rng.normal(size=(300, 1)) + own * rng.normal(size=(300, len(sizes)))) * sizes


RNG = np.random.default_rng(1)
BUMP = RNG.uniform(1, 2, (300, 1)) * np.exp(-(((X - 0.5) / RNG.uniform(0.08, 0.1, (300, 1))) ** 2))
SPIKES = np.random.default_rng(2).exponential(5, (300, 32))
SPIKES *= np.random.default_rng(3).random((300, 32)) < 0.03
CASES = {
    "nine of unlike size": (scalars(np.logspace(-3, 5, 9)), [-9]),
    "thirty of unlike size": (scalars(np.logspace(-3, 5, 30)), [-30]),
    "almost equal, of unlike size": (scalars(np.logspace(0, 6, 16), own=0.1), [-16]),
    "two kinds": (scalars(np.r_[[1e-3] * 7, [1e5] * 5]), [-12]),
    "one function": (waves(0), [32]),
    "in float32": (waves(0).astype("f4"), [32]),
    "pressure and velocity": (np.c_[1e5 + 1e4 * waves(0), 0.1 * waves(1)], [32, 32]),
    "velocity and pressure": (np.c_[0.1 * waves(1), 1e5 + 1e4 * waves(0)], [32, 32]),
    "a function and numbers": (np.c_[waves(0) + 1, scalars([1e-6, 1e4])], [32, -2]),
    "steep tails": (BUMP, [32]),
    "narrow pulses": (np.exp(-(((X - np.linspace(0, 1, 40)[:, None]) / 0.02) ** 2)), [32]),
    "spikes and a number": (np.c_[SPIKES, scalars([1e4])], [32, -1]),
    "quiet noise": (np.c_[waves(0), 1e-9 * RNG.normal(size=(300, 12))], [44]),
    "a flattened grid": ((waves(0)[:, :, None] * waves(1)[:, None]).reshape(300, -1), [1024]),
}


@pytest.mark.parametrize("name", CASES)
def test_unnamed_columns_are_cut_into_functions_and_numbers(name):
    rows, expected = CASES[name]
    found = pieces(Schema.unnamed(u=rows.shape[1]), "u", torch.from_numpy(rows))
    sizes = [(at.stop - at.start) * (1 if is_field else -1) for at, is_field in found]
    assert len(sizes) == len(expected) and np.allclose(sizes, expected, atol=1)  # a constant end


def test_the_schema_overrules_the_values():
    rows = torch.from_numpy(np.c_[waves(0), scalars([1, 1e3, 1e6])])
    schema = Schema(
        u=[Quantity("a", shape=32, is_field=False), Quantity("b", sensors={"x": X[:3]})]
    )
    assert [piece.is_field for piece in pieces(schema, "u", rows)] == [False, True]


def error(data, **options):
    return mno.evaluate(mno.fit(data, **SMALL | options), data).relative_l2["mean"]


def test_nine_parameters_of_unlike_size_do_as_well_as_eight():
    def data(count):
        z = scalars(np.ones(count)) - 10
        y = np.tanh(z[:, :1] / 2) * X[::2] + 2
        return mno.Dataset(alpha=(10 + z) * np.logspace(-3, 5, count), x=X[::2], y=y)

    assert error(data(9), steps=150) < 2 * error(data(8), steps=150) < 0.02


def test_two_unnamed_fields_of_unlike_size_do_as_well_as_declared_ones(capsys):
    arrays = {"u": CASES["pressure and velocity"][0], "x": X, "y": waves(0) + np.tanh(waves(1))}
    declared = error(mno.Dataset(**arrays, u_parts=(32, 32)), steps=150)
    assert error(mno.Dataset(**arrays), steps=150) < 1.3 * declared < 0.2
    _, history = fit_with_history(mno.Dataset(**arrays), steps=1, **SMALL | {"progress": True})
    (said,) = history.settings["inputs"]
    assert said.startswith("Read u as a function at 3") and said in capsys.readouterr().err
