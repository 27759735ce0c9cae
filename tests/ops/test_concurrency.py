"""Torch's threads, Python's threads, worker processes, and the state that they share."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import mno_ext as mno
from zoo import FORWARD, KINDS, assert_near, both_layouts, every_kind, gradients, inputs, make, runs


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def step(model, *given):
    loss = model(*given)
    return loss, *gradients(loss, model)


@every_kind
@both_layouts
def test_three_torch_threads_agree_with_one_and_repeat(threads, kind, x):
    model = make(kind, ranks=(9, 17, 33), width=40, depth=2)
    alpha, u = torch.randn(2, 1, 2), torch.randn(2, 100, 3)
    points = torch.rand(*((2, 100) if x else ()), 70, 2).requires_grad_()
    target = 3 + torch.rand(2, 100, 70)

    def results(count):
        threads(count)
        return gradients(model(alpha, u, points, target), model, points)

    found = results(3)
    assert_near(found, results(1))
    assert all(map(torch.equal, found, results(3)))


def test_python_threads_share_models():
    models = [make(kind, width=32) for kind in KINDS]
    calls = [(m, *inputs(m, points=200), torch.randn(2, 3, 200)) for m in models * 6]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: step(*call), calls))
    for results, call in zip(found, calls, strict=True):
        assert_near(results, step(*call), 1e-5)


def test_the_backend_belongs_to_one_thread():
    model = make()
    with mno.backend("reference"), runs(FORWARD), ThreadPoolExecutor(1) as pool:
        pool.submit(model, *inputs(model)).result()


@pytest.mark.parametrize("name", ["samples", "points", "matmul"])
def test_kernels_release_the_gil(name, monkeypatch):
    """With the interpreter's own switching off, another thread runs only if the GIL is let go."""
    model, square = make(width=128, depth=2), torch.randn(400, 400)
    given = torch.randn(300, 2), torch.randn(300, 3), torch.rand(1000, 2)
    library = mno.ops.libraries.library(torch.device("cpu"))
    kernel, inside, seen, done = getattr(library, name), [], threading.Event(), threading.Event()

    def watched(context, *arguments):
        # Allocating lets go of the GIL too, so workspace is cut from a list made beforehand.
        if name != "matmul":
            context = (Workspace(kernel, context, arguments), *context[1:])
        inside.append(True)
        kernel(context, *arguments)
        inside.clear()

    def watch():
        while not done.is_set():
            if inside:
                seen.set()
            time.sleep(1e-4)

    monkeypatch.setattr(library, name, watched)
    watcher, interval = threading.Thread(target=watch), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        for _ in range(200):
            mno.ops.matmul(square, square) if name == "matmul" else model(*given)
            if seen.is_set():
                break
    finally:
        done.set()
        watcher.join()
        sys.setswitchinterval(interval)
    assert seen.is_set()


class Workspace:
    """Stands for the call's device, and hands out what a rehearsal of the call allocated."""

    device = torch.device("cpu")

    def __init__(self, kernel, context, arguments):
        made = []
        self.new_empty = lambda count: made.append(torch.empty(count)) or made[-1]
        kernel((self, *context[1:]), *arguments)
        self.new_empty = lambda count: made.pop(0)

    def get_device(self):
        return -1


class Predictions:
    def __init__(self):
        self.models = [make(kind, width=64) for kind in KINDS]
        self.given = inputs(self.models[0], points=300)

    def __len__(self):
        return len(self.models)

    def __getitem__(self, index):
        with torch.no_grad(), mno.backend("native"):
            return self.models[index](*self.given)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_dataloader_worker_forked_after_threaded_calls(threads):
    threads(2)
    data = Predictions()
    expected = list(map(data.__getitem__, range(len(data))))
    loader = DataLoader(data, None, num_workers=1, timeout=120, multiprocessing_context="fork")
    assert_near(list(loader), expected, 1e-5)


def test_subnormals_survive_a_call(threads):
    threads(2)
    model = make(width=64)
    step(model, *inputs(model, points=2000), torch.randn(2, 3, 2000))
    assert (torch.full((1 << 17,), 1e-30) * 1e-10).view(torch.int32).all()


IMPORT = """
import logging, multiprocessing, os, random, signal, sys, threading, warnings
import numpy, torch

def state():
    return dict(
        torch_random=torch.get_rng_state().tolist(), random=random.getstate(),
        numpy_random=str(numpy.random.get_state()), numpy_errors=numpy.geterr(),
        dtype=torch.get_default_dtype(), device=torch.get_default_device(),
        threads=torch.get_num_threads(), grad=torch.is_grad_enabled(),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        precision=torch.get_float32_matmul_precision(),
        subnormal=float(torch.tensor(1e-30) * 1e-10),
        start=multiprocessing.get_start_method(allow_none=True), environment=dict(os.environ),
        logging=(logging.root.level, list(logging.root.handlers)), hook=sys.excepthook,
        interrupt=signal.getsignal(signal.SIGINT), python_threads=threading.active_count(),
        plotting="matplotlib.pyplot" in sys.modules,
    )

def refuse(*_):
    raise AssertionError("a CUDA call at import")

import torch._dynamo  # torch's own, which every optimiser imports as well
torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = refuse
before = state()
from mno_ext import *
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed
assert "mno_ext._cuda" not in sys.modules and not torch.cuda.is_initialized()
"""


def test_import_changes_no_global_state_and_makes_no_cuda_call():
    subprocess.run([sys.executable, "-c", IMPORT], check=True)
