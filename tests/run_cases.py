"""Small runs, ways to stop them, and what other processes do in the tests of large runs."""

import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import mno_ext as mno
from decade_cases import nulls
from mno_ext.cli import main
from mno_ext.training import Interrupted, Physics, checkpoint, fit_with_history, output_choice
from mno_ext.training.soap import Soap

TINY = {"ranks": (4, 4, 8), "width": 16, "depth": 2, "progress": False}

# Each process is forked from one that has imported torch but never run it.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["mno_ext.cli", "torch._dynamo"])


def decay(tasks=30, inputs=4, points=12, seed=0, low=1.0, high=2.0):
    """y = u exp(-alpha x), in the grouped layout."""
    rng = np.random.default_rng(seed)
    alpha, u = rng.uniform(low, high, (tasks, 1)), rng.uniform(1, 2, (tasks, inputs, 1))
    x = np.linspace(0, 1, points)[:, None]
    return {"alpha": alpha, "u": u, "x": x, "y": u * np.exp(-alpha[:, None] * x.T)}


def decay_physics(**options):
    def residual(model, alpha, u, x):
        slope = model.derivative(alpha, u, x, order=1)
        return slope + alpha * model(alpha, u, x), model(alpha, u, 0 * x[:1]) - u

    unlabelled = decay(100, 1, 40, seed=7) | {"y": None}
    return Physics(residual, mno.Dataset(**unlabelled), **options)


def error(model, arrays):
    alpha, u, x, y = (torch.as_tensor(arrays[name]) for name in ("alpha", "u", "x", "y"))
    return float((model(alpha[:, None], u, x).detach() - y).norm() / y.norm())


@contextmanager
def before_each_step(action):
    step = Soap.step

    def watched(optimiser, rate):
        action(optimiser)
        step(optimiser, rate)

    with mock.patch.object(Soap, "step", watched):
        yield


def signal_at(step, number=signal.SIGTERM):
    return before_each_step(lambda soap: soap.steps + 1 == step and signal.raise_signal(number))


def same_bits(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def train_with_constant_checkpoints(line, threads):
    torch.set_num_threads(threads)
    checkpoint.INTERVAL, checkpoint.WRITING_SHARE = 0, 1e9
    main(line)


def one_task_a_row():
    arrays = decay(25, 1)
    return mno.Dataset(**arrays | {name: arrays[name][:, 0] for name in ("u", "y")})


def first_gradients(**options):
    """A batch holds every training sample of its process, so these are of the whole loss."""
    found = []
    with before_each_step(lambda soap: found.extend(p.grad.clone() for p in soap.parameters)):
        mno.fit(one_task_a_row(), steps=1, **TINY, **options)
    return found


def one_of_several(rank, size, folder):
    """Goes through the cases of test_distributed.py, and saves what this process saw."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    where = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", **where)
    seen = {"gradients": first_gradients(distributed=True)}

    # Only the last process is slow, and only it gets a signal.
    is_last, together = rank == size - 1, TINY | {"distributed": True}
    with before_each_step(lambda _: is_last and torch.rand(300_000).sort()):
        model, history = fit_with_history(one_task_a_row(), seconds=1.0, **together)
    seen["timed"] = model.state_dict(), history.records[-1].step

    own = {"loss": torch.nn.functional.l1_loss, "callback": lambda *_: is_last}
    model, history = fit_with_history(one_task_a_row(), steps=99, **own, **together)
    seen["called back"] = model.state_dict(), history.records[-1].step

    with mock.patch.object(output_choice, "LEAST_STEPS", 5):
        model, history = fit_with_history(mno.Dataset(**nulls(60, 0)), steps=40, **together)
    seen["tried"] = model.state_dict(), history.records[-1].step

    model, history = fit_with_history(mno.Dataset(**nulls(20, 0)), steps=12, distributed=True)
    seen["chosen"] = model.state_dict(), len(history.settings["choice"])

    data, path = mno.Dataset(**decay(100)), folder / "checkpoint.safetensors"
    options = together | {"steps": 30, "physics": decay_physics()}
    seen["unbroken"] = mno.fit(data, **options).state_dict()
    try:
        with signal_at(13 if is_last else 0):
            mno.fit(data, checkpoint=path, **options)
    except Interrupted as stop:
        seen["stopped"] = str(stop)
    path = path if rank == 0 else folder / "unseen" / "checkpoint"  # no shared disk is needed
    seen["resumed"] = mno.fit(data, checkpoint=path, resume=True, **options).state_dict()
    try:
        mno.fit(mno.Dataset(**decay(seed=int(is_last))), steps=1, **together)
    except ValueError as refusal:
        seen["refusal"] = str(refusal)
    torch.save(seen, folder / f"{rank}.pt")
    dist.destroy_process_group()
