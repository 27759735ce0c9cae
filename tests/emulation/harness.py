"""Builds the emulated CUDA module, and stands it in for a library of kernels."""

import ctypes
import functools
import importlib.util
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pybind11
import torch
from filelock import FileLock

ROOT = Path(__file__).parents[2]


class Gpu(NamedTuple):
    multiprocessors: int
    shared_kb: int  # that one block may use
    blocks_per_multiprocessor: int = 32


GPUS = {"H100": Gpu(132, 227), "A100": Gpu(108, 163), "RTX 3090 Ti": Gpu(84, 99)}
# Room for few blocks, so that small tests give a block many tiles.
USUAL_GPU = Gpu(3, 227, 1)


class Launch(NamedTuple):
    kernel: str
    blocks: int


def _build():
    if built := os.environ.get("MNO_EXT_EMULATED"):
        return Path(built)
    folder = ROOT / "build" / f"emulation-{sys.implementation.cache_tag}"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run = functools.partial(subprocess.run, check=True, env=os.environ | {"PATH": path})
    options = ["-DMNO_EXT_EMULATION=ON", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_COMPILER=g++"]
    options += [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # parallel test workers share the build
        run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options])
        run(["cmake", "--build", folder])
    return next(folder.glob("tests/emulation/_emulated*.so"))


class Emulated:
    """Has the functions of mno_ext._cuda, but takes CPU tensors. A kernel may touch only the
    tensors of its call, and its workspace starts as NaN."""

    def __init__(self):
        path = _build()
        self.module = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("_emulated", path)
        )
        self.module.__spec__.loader.exec_module(self.module)
        self.machine = ctypes.CDLL(str(path))
        self.machine.allow_tensor.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self.machine.take_launches.restype = ctypes.c_char_p
        self.fits, self.block_fits = self.module.fits, self.module.block_fits
        self._choose(USUAL_GPU, True, None)

    def _choose(self, gpu, runs, launches):
        self.gpu, self.runs, self.launches = gpu, runs, launches
        count, shared_kb, blocks = gpu
        self.machine.choose_hardware(count, shared_kb * 1024, blocks, runs)

    @contextmanager
    def on(self, gpu=USUAL_GPU, runs=True):
        """Emulate this GPU inside the block, and give a list that receives each Launch. Unless it
        `runs`, the kernels write nothing, and a call of any size takes no time."""
        previous = self.gpu, self.runs, self.launches
        self._choose(gpu, runs, [])
        try:
            yield self.launches
        finally:
            self._choose(*previous)

    def allow(self, argument):
        if isinstance(argument, list | tuple):
            for each in argument:
                self.allow(each)
        elif isinstance(argument, torch.Tensor):
            self.machine.allow_tensor(argument.data_ptr(), argument.nbytes)
        return argument

    def __getattr__(self, name):
        function = getattr(self.module, name)

        def call(context, *arguments):
            self.machine.forget_tensors()
            try:
                function((self, *context[1:]), *map(self.allow, arguments))
            finally:
                lines = self.machine.take_launches().decode()
            if self.launches is not None:
                for kernel, blocks in re.findall(r"([A-Z][a-z]+)Parameters\S* (\d+)", lines):
                    self.launches.append(Launch(kernel.lower(), int(blocks)))

        return call

    # What the bindings ask of the tensor that stands for the device.
    device = torch.device("cpu")

    def get_device(self):
        return 0

    def new_empty(self, count):
        return self.allow(torch.full((count,), torch.nan) if self.runs else torch.empty(count))


emulated = functools.cache(Emulated)
