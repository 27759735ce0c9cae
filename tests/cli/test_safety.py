"""Bad runs, signals, two runs in one folder, and sizes that no machine holds."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest

from mno_ext.cli import main
from mno_ext.data.formats.writer import ArrayWriter
from mno_ext.training import memory
from screening_cases import heat

TRAIN = "train data.npz --out run --steps 30 --quiet --no-report"
STUDY = "study data.npz --out run --steps 1 --repeats 2 --sweep n_alpha=8 --quiet"


@pytest.fixture(autouse=True)
def arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **(arrays := heat(np.random.default_rng(0), 40)))
    return arrays


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 1e20])
def test_bad_runs_are_named_and_dropped(run, arrays, value):
    run(TRAIN)
    arrays["y"][[3, 17]] = value
    np.savez("data.npz", **arrays)
    assert "17" in run("evaluate run data.npz", int(not np.isfinite(value))).err
    assert "--bad-runs drop" in run("inspect data.npz").out
    for command in (TRAIN.removesuffix(" --no-report"), STUDY):
        error = run(f"{command} --overwrite", 1).err
        assert "17" in error and "--bad-runs drop" in error
        error = run(f"{command} --overwrite --bad-runs drop").err
        assert "dropped" in error and "failed" not in error
    split = json.loads(Path("run/history.json").read_text())["split"]
    assert {*split["train"], *split["validation"]} == set(range(40)) - {3, 17}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("out", ["out.npz", "out.h5"])
def test_a_signal_leaves_no_temporary_file(run, monkeypatch, number, out):
    previous = signal.signal(number, signal.SIG_DFL)
    monkeypatch.setattr(ArrayWriter, "finish", lambda _: signal.raise_signal(number))
    error = run(f"convert data.npz --u u[sample,x] --y y[sample,x] --out {out}", 128 + number).err
    assert signal.signal(number, previous) == signal.SIG_DFL
    assert number.name in error and os.listdir() == ["data.npz"]


def test_a_folder_is_locked_until_its_process_dies(run):
    line = "train data.npz --out run --seconds 600 --model separable"
    with subprocess.Popen(
        [sys.executable, "-m", "mno_ext", *line.split()], stderr=subprocess.PIPE, text=True
    ) as first:
        try:
            assert any("Validating" in each for each in first.stderr)
            for command in (TRAIN, f"{TRAIN} --resume", f"{TRAIN} --overwrite", STUDY):
                assert "another run is writing into run" in run(command, 1).err
        finally:
            first.kill()
    run(f"{TRAIN} --overwrite")
    assert sorted(os.listdir("run")) == ["history.json", "model.safetensors"]


def test_resuming_does_not_replace_a_finished_model(run):
    run(TRAIN)
    model = Path("run/model.safetensors").read_bytes()
    Path("run/checkpoint.safetensors").touch()
    assert "--overwrite" in run(f"{TRAIN} --resume", 1).err
    assert Path("run/model.safetensors").read_bytes() == model


def test_impossible_sizes_get_one_line(run, monkeypatch):
    monkeypatch.setattr(memory, "_memory", lambda device: 4 << 30)
    values = np.linspace(1, 2, 100_000, dtype="f4")
    np.savez("pairs.npz", alpha=values, u=values[None, :, None], x=[0.0])
    y = np.add.outer(np.arange(8, dtype="f4"), values)[:, None]
    np.savez("channels.npz", alpha=np.arange(8), u=np.arange(8)[:, None], x=[0.0], y=y)
    run(TRAIN)
    for command, text in {
        "predict run pairs.npz --out y.h5": "100,000 x 100,000 samples",
        "train channels.npz --out other": "very many channels",
        "study conservation --out study --width 1000000": "width 1,000,000",
    }.items():
        (line,) = run(command, 1).err.splitlines()
        assert text in line


def test_evaluate_drops_bad_runs(run, arrays):
    run(TRAIN)
    arrays["y"][3], arrays["y"][17] = np.nan, 1e20
    np.savez("data.npz", **arrays)
    found = run("evaluate run data.npz --bad-runs drop --json")
    assert json.loads(found.out)["samples"] == 38 and "sample 17" in found.err


def test_options_that_need_a_start(run):
    assert "--forget goes with --start" in run(f"{TRAIN} --forget", 1).err
    assert "mno convert" in run(f"{TRAIN} --set k=1", 1).err


def test_a_solvers_table_serves_every_command(run):
    k, x = np.repeat(np.linspace(1, 2, 30), 16), np.tile(np.linspace(0, 1, 16), 30)
    names = [f"r{number}" for number in range(30) for _ in range(16)]
    table = pandas.DataFrame({"run": names, "k": k, "x": x, "T": np.exp(-k * x)})
    table.to_csv("all.csv", index=False)
    run("convert all.csv --group run --alpha k --x x --y T --out data.npz --overwrite")
    run(TRAIN)
    run("train all.csv --start run --out next --steps 100 --quiet --no-report")

    two = table[table["run"].isin(["r5", "r20"])]
    for readings in (two, two.drop(columns="k"), two.assign(k=np.nan)):
        readings.to_csv("readings.csv", index=False)
        tasks = json.loads(run("invert next readings.csv --noise 0.01 --starts 1 --json").out)
        found = [task["alpha"][0] for task in tasks["tasks"]]
        assert found == pytest.approx(two["k"].unique(), abs=0.1)

    table.loc[table["run"] == "r9", "k"] = np.nan
    table.to_csv("failed.csv", index=False)
    error = run("evaluate run failed.csv", 1).err
    assert "run r9" in error and "--bad-runs drop" in error
    assert json.loads(run("evaluate run failed.csv --bad-runs drop --json").out)["samples"] == 29
    assert "--bad-runs" not in run("predict run failed.csv --out y.csv", 1).err


def test_a_study_table_holds_no_text_of_the_user(run):
    os.rename("data.npz", "=data.npz")
    run(STUDY.replace("data.npz", "=data.npz"))
    table = pandas.read_csv("run/study.csv")
    assert set(table.pop("variable")) == {"n_alpha"}
    assert all(kind.kind in "if" for kind in table.dtypes)
