import json
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

import mno_ext as mno
from mno_ext.analysis import prediction
from mno_ext.cli import commands, demo, main
from mno_ext.data.formats.source import Source
from mno_ext.problems import sampling


@pytest.fixture(autouse=True)
def arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    alpha, u, x = rng.random((40, 1)), rng.random((40, 3)), np.linspace(0, 1, 6)[:, None]
    arrays = {"alpha": alpha, "u": u, "x": x, "y": alpha + u[:, :1] * x.T}
    np.savez("data.npz", **arrays)
    return arrays


@pytest.fixture
def run(capsys, any_model_will_do):
    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


def test_train_evaluate_predict(run, arrays):
    trained = run("train data.npz --out run --steps 80 --clip 5")
    assert "4 held-out tasks of 40" in trained.out and "100%" in trained.err
    assert json.loads(Path("run/history.json").read_text())["records"][-1]["step"] == 80
    assert mno.load("run/model.safetensors").clip == 5
    report = json.loads(run("evaluate run/model.safetensors data.npz --json").out)
    assert report["relative_l2"]["mean"] < 0.1
    assert "p95" in run("evaluate run data.npz").out

    y = arrays.pop("y")
    np.savez("inputs.npz", **arrays)
    run("predict run inputs.npz --out y.npz")
    errors = np.linalg.norm(np.load("y.npz")["y"] - y, axis=1) / np.linalg.norm(y, axis=1)
    assert errors.mean() == pytest.approx(report["relative_l2"]["mean"])
    assert "y.npz exists" in run("predict run inputs.npz --out y.npz", 1).err
    assert "array y is missing" in run("evaluate run inputs.npz", 1).err

    np.savez("far.npz", **arrays | {"alpha": arrays["alpha"] + 3})
    assert "mno: warning: alpha lies outside" in run("predict run far.npz --out far-y.npz").err


def test_a_run_is_replaced_only_when_asked(run):
    run("train data.npz --out run --steps 2 --no-report")
    first = Path("run/model.safetensors").read_bytes()
    assert "--overwrite" in run("train data.npz --out run --seconds 1000", 1).err
    assert "cannot write into" in run("train data.npz --out data.npz --seconds 1000", 1).err
    run("train data.npz --out again --steps 2 --no-report")
    assert Path("again/model.safetensors").read_bytes() == first
    run("train data.npz --out run --steps 2 --seed 1 --overwrite --no-report")
    assert Path("run/model.safetensors").read_bytes() != first


def test_a_diverged_run_saves_nothing(run):
    assert "diverged" in run("train data.npz --out run --steps 40 --learning-rate 1e9", 1).err
    assert not list(Path("run").iterdir())


def test_bad_files_get_one_line(run, arrays):
    arrays["u"][7, 2] = np.nan
    np.savez("nan.npz", **arrays)
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:900])
    for name, message in {"nan": "u[7, 2] is NaN", "cut": "cut off", "no": "No such file"}.items():
        (line,) = run(f"train {name}.npz --out run", 1).err.splitlines()
        assert line.startswith(f"mno: error: {name}.npz") and message in line
    assert not Path("run").exists()
    assert "cannot load the model" in run("evaluate data.npz data.npz", 1).err


@pytest.mark.parametrize("option", ["--seconds nan", "--steps 0", "--clip -1", "--device cuda:99"])
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(f"train data.npz --out run {option}".split())
    assert f"argument {option.split()[0]}" in capsys.readouterr().err


def test_generate(run):
    run("generate conservation --tasks 2 --inputs 3 --seed 1 --out new/set.npz")
    assert mno.load_data("new/set.npz").y.shape == (2, 3, 8192)
    assert "exists" in run("generate conservation --out new/set.npz", 1).err
    run("generate rough-burgers --tasks 2 --resolution 64 --out coarse.npz")
    assert mno.load_data("coarse.npz").y.shape == (2, 20, 64)
    run("generate darcy --tasks 3 --out darcy.h5")
    assert mno.load_data("darcy.h5").y.shape == (1, 3, 841)


def test_the_demo_runs_twice_and_keeps_earlier_files(run, monkeypatch):
    monkeypatch.setattr(demo, "_TASKS", 10)
    monkeypatch.setattr(demo, "_INPUTS", 1)
    assert "unseen tasks" in run("demo --seconds 0.2").out
    assert matplotlib.image.imread("mno-demo/prediction.png").std() > 0.1
    Path("mno-demo/prediction.png").write_text("mine")
    run("demo --seconds 0.2")
    assert Path("mno-demo/prediction.png").read_text() == "mine"
    assert mno.load("mno-demo/run-2/model.safetensors").clip == 1


def test_info_and_its_check(run, monkeypatch):
    assert "threads" in run("info").out.lower()
    assert "ok" in run("info --check").out
    failure = mno.models.CheckResult("cpu", "separable", error=1.0, tolerance=1e-4)
    monkeypatch.setattr(commands, "self_check", lambda: [failure])
    assert "FAILED" in run("info --check", 1).out


def test_the_module_runs_without_matplotlib_or_a_traceback():
    command = [sys.executable, "-X", "importtime", "-m", "mno_ext", "evaluate", "no", "data.npz"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "mno: error:" in done.stderr
    assert "Traceback" not in done.stderr and " matplotlib" not in done.stderr


def test_training_leaves_a_report_and_survives_its_failure(run, monkeypatch):
    verdict = run("train data.npz --out run --steps 2 --model separable").out.splitlines()[-1]
    assert verdict.startswith("A baseline beats the model")
    assert verdict in Path("run/report.html").read_text("utf-8")
    run("train data.npz --out run --steps 2 --overwrite --no-report")
    assert not Path("run/report.html").exists()

    monkeypatch.setattr(mno.analysis, "write_report", None)
    done = run("train data.npz --out other --steps 2")
    assert "its report failed" in done.err and "p95" in done.out
    assert mno.load("other/model.safetensors").u_dim == 3


def test_density_prunes_theta(run):
    run("train data.npz --out run --steps 20 --density 0.01 --no-report")
    model = mno.load("run/model.safetensors")
    assert model.theta.numel() == pytest.approx(0.01 * np.prod(model.ranks), abs=1)


def test_study(run):
    line = "study data.npz --out study --sweep n_alpha=9,18 --width 4 --steps 2 --repeats 2"
    first = run(line).out
    assert "| n_alpha = 9 " in first and "New tasks, or more inputs per task?" in first
    assert "exists" in run(line, 1).err
    assert run(f"{line} --resume").out == first
    assert "is no file, nor one of" in run("study heat --out other", 1).err


def test_the_version_is_that_of_the_installed_package(monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.version", {"mno-ext": "1.2.3"}.get)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == "mno-ext 1.2.3\n"


@pytest.mark.parametrize("name", ["set.h5", "set.npz"])
def test_generate_writes_each_batch_as_it_comes(run, monkeypatch, name):
    monkeypatch.setattr(sampling, "_BATCH_PAIRS", 2)
    expected = mno.problems.generate("integral", tasks=2, inputs=3, seed=1)
    monkeypatch.setattr(sampling, "MAX_VALUES", 1)  # a limit on memory, which a file does not have
    run(f"generate integral --tasks 2 --inputs 3 --seed 1 --out {name}")
    written = mno.load_data(name)
    assert written.descriptions() == expected.descriptions()
    for key, values in expected.arrays().items():
        assert written.arrays()[key].equal(values)


@pytest.mark.parametrize("name", ["y.h5", "y.npz"])
def test_predict_writes_each_block_as_it_comes(run, monkeypatch, arrays, name):
    run("train data.npz --out run --steps 2 --no-report")
    mask = np.random.default_rng(0).random((8, 5, 6)) < 0.8
    mask[0, :4] = mask[-1, -1] = False  # whole blocks, and the last sample, have no points
    u = arrays["u"].reshape(8, 5, 3)
    data = mno.Dataset(alpha=arrays["alpha"][:8], u=u, x=arrays["x"], mask=mask)
    mno.save_data(data, "inputs.h5")
    expected = mno.predict(mno.load("run/model.safetensors"), data)
    monkeypatch.setattr("mno_ext.analysis.prediction_files.CHUNK_VALUES", 18)
    monkeypatch.setattr(prediction, "MAX_BYTES", 1)
    run(f"predict run inputs.h5 --out {name}")
    np.testing.assert_allclose(Source(name).arrays["y"].read(), expected, atol=1e-5)


def test_predict_never_replaces_its_data(run, arrays):
    assert "is the data" in run("predict run data.npz --out ./data.npz --overwrite", 1).err
    assert set(np.load("data.npz")) == set(arrays)


@pytest.mark.parametrize("name", ["alpha", "u"])
def test_another_grid_of_as_many_values_is_refused(run, arrays, name):
    arrays[name] = np.random.default_rng(0).random((40, 6))
    np.savez("data.npz", **arrays, **{f"{name}_shape": (2, 3)})
    np.savez("turned.npz", **arrays, **{f"{name}_shape": (3, 2)})
    run("train data.npz --out run --steps 2 --no-report")
    run("evaluate run data.npz")
    for line in ("evaluate run turned.npz", "predict run turned.npz --out y.h5"):
        assert f"{name} has a grid of (3, 2), but the model takes" in run(line, 1).err
    assert not Path("y.h5").exists()
