import errno
import json
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.training import Interrupted, budget, checkpoint, fit_with_history
from run_cases import (
    TINY,
    before_each_step,
    decay,
    decay_physics,
    processes,
    same_bits,
    signal_at,
    train_with_constant_checkpoints,
)

PATH = Path("run/checkpoint.safetensors")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **decay())


def stop_at(step, data, *model, **options):
    with signal_at(step), pytest.raises(Interrupted, match=f"step {step} is in"):
        mno.fit(data, *model, checkpoint=PATH, resume=True, **options)


def images():
    """A convolutional branch, whose dropout draws from torch's own generator."""
    arrays = decay(20, 2)
    return arrays | {"u": arrays["u"] * np.linspace(1, 2, 64), "u_shape": (8, 8)}


@pytest.mark.parametrize(
    ("arrays", "options", "stops"),
    [
        (decay(80, 8, 600), {"steps": 100}, [50]),
        (decay(), {"steps": 50, "density": 0.2}, [1, 20, 27, 50]),
        (images(), {"steps": 25}, [9]),
        (decay(), {"steps": 30, "physics": decay_physics()}, [23]),
    ],
    ids=["plain", "pruned", "dropout", "physics"],
)
def test_a_resumed_run_equals_an_unbroken_one(arrays, options, stops):
    data, options = mno.Dataset(**arrays), options | TINY
    unbroken, expected = fit_with_history(data, **options)
    for step in stops:
        stop_at(step, data, **options)
    steps = []
    with before_each_step(steps.append):
        resumed, history = fit_with_history(data, checkpoint=PATH, resume=True, **options)
    assert len(steps) == options["steps"] - stops[-1]
    same_bits(resumed, unbroken)
    losses = [
        [(r.step, r.train_loss, r.validation_loss) for r in h.records] for h in (history, expected)
    ]
    assert losses[0] == losses[1]


def test_the_best_weights_outlast_a_stop_and_the_same_instance_resumes():
    arrays = decay(10)
    arrays["y"] = np.random.default_rng(0).normal(size=arrays["y"].shape)  # can only overfit
    data, options = mno.Dataset(**arrays), {"steps": 100, "progress": False}

    def new():
        torch.manual_seed(0)
        return mno.SeparableMNO(1, 1, 1, (4, 4, 8), width=16).double()

    unbroken, history = fit_with_history(data, new(), **options)
    assert history.best.step < 90
    stop_at(90, data, model := new(), **options)
    same_bits(mno.fit(data, model, checkpoint=PATH, resume=True, **options), unbroken)


def test_a_time_budget_resumes_with_what_is_left(monkeypatch):
    steps = []  # the clock moves by a second a step
    monkeypatch.setattr(budget.Budget, "elapsed", lambda self: len(steps) - self.started)
    monkeypatch.setattr(budget, "time", type("Clock", (), {"perf_counter": lambda: len(steps)}))
    data = mno.Dataset(**decay())
    with before_each_step(steps.append):
        stop_at(30, data, seconds=50, **TINY)
        _, history = fit_with_history(data, checkpoint=PATH, resume=True, **TINY)
    assert len(steps) == history.records[-1].seconds == history.settings["seconds"] == 50


def test_other_data_or_settings_are_refused_by_name():
    arrays, options = decay(), TINY | {"steps": 9}
    stop_at(2, data := mno.Dataset(**arrays), **options)
    before = PATH.read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        mno.fit(data, checkpoint=PATH, **options)
    options |= {"checkpoint": PATH, "resume": True}
    for name, value in {"steps": 10, "seed": 1, "learning_rate": 0.1, "density": 0.5}.items():
        with pytest.raises(ValueError, match=f"other settings: {name} is .* but {value} here"):
            mno.fit(data, **options | {name: value})
    with pytest.raises(ValueError, match="other settings: width is 16 there, but 8 here"):
        mno.fit(data, **options | {"width": 8})
    arrays["y"][7, 1, 3] += 1e-9
    with pytest.raises(ValueError, match=r"other data: y is \(30, 4, 12\) with checksum"):
        mno.fit(mno.Dataset(**arrays), **options)
    assert PATH.read_bytes() == before


def test_a_damaged_or_newer_checkpoint_is_refused(monkeypatch):
    data = mno.Dataset(**decay())
    model = mno.fit(data, steps=2, checkpoint=PATH, **TINY)
    good = PATH.read_bytes()
    mno.save(model, "model")
    for content, message in [
        (good[:-40], "cannot resume from"),
        (good[:-9] + bytes([good[-9] ^ 1]) + good[-8:], "damaged"),
        (good.replace(rb"format_version\": 4", rb"format_version\": 5"), "format version 5"),
        (Path("model").read_bytes(), "not a checkpoint"),
    ]:
        PATH.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            mno.fit(data, steps=2, checkpoint=PATH, resume=True, **TINY)


def test_a_failed_write_keeps_the_last_checkpoint_and_the_run(monkeypatch):
    data, options = mno.Dataset(**decay()), TINY | {"steps": 12}
    unbroken = mno.fit(data, **options)
    stop_at(5, data, **options)

    def fill_the_disk(path, content):
        with path.open("wb") as file:
            file.write(content[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    options |= {"checkpoint": PATH, "resume": True}
    with signal_at(8), pytest.raises(OSError, match="No space"):
        mno.fit(data, **options)
    with pytest.warns(UserWarning, match="cannot write the checkpoint .* No space"):
        same_bits(mno.fit(data, **options), unbroken)
    assert list(PATH.parent.iterdir()) == [PATH]
    assert checkpoint.read_state(PATH)["position"]["step"] == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_and_the_command_resumes(number, capsys, any_model_will_do):
    line, handler = ["train", "data.npz", "--out", "run", "--no-report"], signal.getsignal(number)
    with signal_at(3, number):
        assert main([*line, "--steps", "6"]) == 128 + number
    assert signal.getsignal(number) is handler and list(PATH.parent.iterdir()) == [PATH]
    assert "step 3 is in" in capsys.readouterr().err
    assert main(line) == 1 and "unfinished run" in capsys.readouterr().err
    assert main([*line, "--resume"]) == 0 and "Resuming at step 3" in capsys.readouterr().err
    assert json.loads(Path("run/history.json").read_text())["records"][-1]["step"] == 6
    assert not PATH.exists()
    assert main([*line, "--resume"]) == 1 and "is finished" in capsys.readouterr().err


def test_kill_9_at_random_moments():
    """The run writes at every step, so it is often in the middle of a write when it dies."""
    line = ["train", "data.npz", "--model", "separable", "--steps", "150", "--no-report"]
    line += ["--quiet", "--resume", "--out"]
    arguments, rng, step = ([*line, "run"], torch.get_num_threads()), random.Random(0), 0

    def saved_step():
        return checkpoint.read_state(PATH)["position"]["step"] if PATH.exists() else 0

    for _ in range(5):
        child = processes.Process(target=train_with_constant_checkpoints, args=arguments)
        child.start()
        while child.is_alive() and saved_step() == step:
            time.sleep(0.05)
        time.sleep(rng.uniform(0, 0.05))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL and saved_step() > step
        if (step := saved_step()) > 50:  # a loaded machine let it run on
            break
    assert main([*line, "run"]) == main([*line, "unbroken"]) == 0
    same_bits(mno.load("run/model.safetensors"), mno.load("unbroken/model.safetensors"))
