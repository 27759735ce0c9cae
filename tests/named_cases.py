"""Small solver files of the heat equation, and a command line that runs in a test's folder."""

import json
import shlex

import numpy as np
import pandas
import pytest

from mno_ext.cli import main

EVEN = np.linspace(0, 1, 32)


def modes(c, x, decay=1.0):
    return (c * decay) @ np.sin(np.pi * np.c_[1 : c.shape[-1] + 1] * x)


def heat(alpha, c, x):
    """y_t = 0.02 nu y_xx - rate y at t = 1, from sine amplitudes c."""
    k = np.pi * np.arange(1, c.shape[-1] + 1)
    return modes(c, x, np.exp(-0.02 * alpha[:, :1] * k**2 - alpha[:, 1:]))


def runs(count, seed, x=EVEN):
    rng = np.random.default_rng(seed)
    alpha, c = rng.uniform(0.1, 1, (count, 2)), rng.uniform(-1, 1, (count, 4))
    return {
        "nu": alpha[:, 0],
        "rate": alpha[:, 1],
        "u0": modes(c, x),
        "x": x,
        "T": heat(alpha, c, x),
    }


def tall(arrays):
    """A row for each point."""
    shape = arrays["T"].shape
    columns = {"run": np.arange(shape[0])} | arrays
    columns = {k: v[:, None] if v.ndim == 1 and k != "x" else v for k, v in columns.items()}
    return pandas.DataFrame({k: np.broadcast_to(v, shape).ravel() for k, v in columns.items()})


class Shell:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, line, status=0):
        """What the command prints; its errors if it is to fail."""
        found = main(shlex.split(line))
        printed = self.capsys.readouterr()
        assert found == status, printed
        return printed.err if status else printed.out

    def train(self, data, steps=40, more=""):
        return self(f"train {data} --out run --steps {steps} --quiet --no-report {more}")

    def error(self, data):
        return json.loads(self(f"evaluate run {data} --json"))["relative_l2"]["mean"]

    def table(self, given):
        self(f"predict run {given} --out predicted.csv --overwrite")
        return pandas.read_csv("predicted.csv")


@pytest.fixture
def mno_shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)
