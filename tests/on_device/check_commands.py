"""Every command that takes a device. What it finds there must be what it finds on the CPU."""

import json
import os
import signal
from pathlib import Path

import meshio
import numpy as np
import pandas
import pytest
import torch

import decade_cases
import mno_ext as mno
from few_run_cases import tasks, waves
from field_cases import heat
from mesh_cases import beam, plate, settings, write_study
from mno_ext import problems
from mno_ext.cli.parser import build_parser
from mno_ext.training.options import NAMES
from mno_ext.training.soap import Soap

QUICK = "--steps 3 --quiet --no-report"

HALF = torch.tensor([0.5], dtype=torch.float64)


def save(data):
    mno.save_data(data, "data.npz")
    return data


def assert_predicts_alike(on_gpu, mno_shell, given="data.npz"):
    on_gpu(f"predict run {given} --out there.npz")
    mno_shell(f"predict run {given} --out here.npz")
    there, here = np.load("there.npz"), np.load("here.npz")
    assert there.files == here.files
    for name in here.files:
        if here[name].dtype.kind == "f":
            np.testing.assert_allclose(there[name], here[name], rtol=1e-3, atol=1e-4)


def test_no_command_with_a_device_is_left_out():
    commands = build_parser()._subparsers._group_actions[0].choices
    takers = {name for name, sub in commands.items() if "--device" in sub.format_usage()}
    text = Path(__file__).read_text()
    assert {
        name for name in takers if f'on_gpu(f"{name} ' not in text.replace('("', '(f"')
    } == set()


@pytest.mark.parametrize("model", NAMES)
def test_each_model_is_trained_used_and_adapted(model, on_gpu, mno_shell):
    save(heat(32, 16))
    on_gpu(f"train data.npz --out run --model {model} {QUICK}")
    assert json.loads(Path("run/history.json").read_text())["settings"]["device"] == "cuda:0"
    assert_predicts_alike(on_gpu, mno_shell)
    found = json.loads(on_gpu("evaluate run data.npz --json"))["relative_l2"]["mean"]
    assert found == pytest.approx(mno_shell.error("data.npz"), rel=1e-3, abs=1e-6)
    if model not in ("auto", "separable", "mno", "mionet", "deeponet"):  # see examples/adapt.py
        mno.save_data(heat(16, 16, seed=5), "new.npz")
        on_gpu(f"train new.npz --start run --out adapted {QUICK}")


def masked(data):
    mask = torch.rand(data.y.shape, generator=torch.Generator().manual_seed(0)) < 0.8
    return mno.Dataset(alpha=data.alpha, u=data.u, x=data.x, y=data.y, mask=mask, u_shape=(16,))


def scattered():
    return waves(24, x=torch.rand(24, 9, 1, generator=torch.Generator().manual_seed(0)).double())


def darcy():
    return problems.generate("darcy", tasks=6, inputs=2, resolution=12, seed=0)


def travelling():
    """Each input is a shifted copy of one wave."""
    x, phases = torch.arange(16) / 16, tasks(64)[:, :1]
    u = (2 * torch.pi * (x + phases)).sin().exp()
    return mno.Dataset(u=u, x=x, y=u.roll(1, 1) ** 2, u_shape=(16,))


def decades():
    return mno.Dataset(**decade_cases.mixed(60, 0))


# The examples add bands and exact conditions, and the interrupted runs add convolutions.
CASES = {
    "pruned": (lambda: masked(heat(32, 16)), "--density 0.3 --clip 9 --periodic 0=1"),
    "scattered": (scattered, "--model separable"),
    "decades": (decades, "--model separable --output-scale log,amplitude,linear"),
    "kernel": (decades, "--model kernel --coverage 0.7"),
    "frames": (lambda: masked(heat(16, 16, times=np.arange(3.0))), "--model spectral"),
    "shifted": (travelling, "--model modal"),
}


@pytest.mark.parametrize("case", CASES)
def test_other_data_and_options(case, on_gpu, mno_shell):
    make, options = CASES[case]
    save(make())
    on_gpu(f"train data.npz --out run {options} {QUICK}")
    assert_predicts_alike(on_gpu, mno_shell)
    assert case != "shifted" or mno.load("run/model.safetensors").ring is not None


def test_the_choice_between_a_kernel_and_a_network(on_gpu, mno_shell, monkeypatch):
    monkeypatch.setattr("mno_ext.training.auto.choice.LEAST_WORTH", 0)
    monkeypatch.setattr("mno_ext.training.auto.scores.Scores.best_shares", lambda *_: HALF)
    save(heat(32, 16))
    assert "an average of the kernel" in on_gpu(f"train data.npz --out run {QUICK}")
    assert_predicts_alike(on_gpu, mno_shell)
    on_gpu(f"train data.npz --start run --out adapted {QUICK}")


@pytest.mark.parametrize("model", ["separable", "spectral"])
def test_an_interrupted_run_resumes_to_the_same_weights(model, on_gpu, monkeypatch):
    save(darcy())  # its convolutions have dropout, which draws on the device
    line, step = f"train data.npz --model {model} {QUICK} --out", Soap.step
    on_gpu(f"{line} whole")

    def interrupted(self, rate):
        step(self, rate)
        if self.steps == 2:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Soap, "step", interrupted)
    on_gpu(f"{line} run", status=128 + signal.SIGINT)
    on_gpu(f"{line} run --resume")
    found, wanted = (mno.load(f"{run}/model.safetensors").state_dict() for run in ("run", "whole"))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("model", ["separable", "kernel", "spectral"])
def test_questions_to_a_model(model, on_gpu, mno_shell):
    save(heat(32, 16))
    mno_shell(f"train data.npz --out run --model {model} {QUICK}")
    mno.save_data(heat(4, 16), "readings.npz")

    line = "run readings.npz --noise 0.1 --starts 2 --json"
    found, wanted = on_gpu(f"invert {line}"), mno_shell(f"invert {line}")
    found, wanted = (json.loads(text)["tasks"][0]["alpha"] for text in (found, wanted))
    assert found == pytest.approx(wanted, rel=1e-3)

    line = "run --samples 128 --json"
    found, wanted = on_gpu(f"sensitivity {line}"), mno_shell(f"sensitivity {line}")
    assert numbers(found) == pytest.approx(numbers(wanted), abs=1e-3)

    on_gpu("suggest run --count 2 --out there.csv")
    assert len(pandas.read_csv("there.csv")) == 2


def numbers(text):
    found = []
    json.loads(text, parse_float=lambda number: found.append(float(number)))
    return found


@pytest.mark.parametrize(
    ("make", "roles", "model"),
    [
        (plate, "--alpha cx radius k --u source --y T", "kernel"),
        (beam, "--alpha span k --u load --y sag", "separable"),
    ],
)
def test_meshes(make, roles, model, on_gpu, mno_shell):
    mno_shell(f"convert {write_study('runs', make, 16)} --key name {roles} --out data.npz")
    on_gpu(f"train data.npz --out run --model {model} {QUICK}")
    line = f"run runs/run_01.vtu {settings('runs', 1)} --out"
    on_gpu(f"predict {line} there.vtu"), mno_shell(f"predict {line} here.vtu")
    there, here = (meshio.read(f"{f}.vtu").point_data[roles.split()[-1]] for f in ("there", "here"))
    np.testing.assert_allclose(there, here, rtol=1e-3, atol=1e-4)


def test_a_study(on_gpu):
    save(heat(48, 16))
    on_gpu("study data.npz --out study --sweep n_u=2,4 --repeats 2 --steps 2 --quiet")
    assert len(pandas.read_csv("study/study.csv")) >= 2


def test_the_demo_and_its_report(on_gpu, monkeypatch):
    for name, count in {"_TASKS": 12, "_TEST_TASKS": 2, "_INPUTS": 2}.items():
        monkeypatch.setattr(f"mno_ext.cli.demo.{name}", count)
    on_gpu("demo --seconds 0.3")
    assert Path("mno-demo/report.html").exists() and Path("mno-demo/prediction.png").exists()
