"""Builds the emulated CUDA module, and stands it in for a library of kernels."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pybind11
import torch
from filelock import FileLock

ROOT = Path(__file__).parents[2]


def _build():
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
        self.fits, self.block_fits = self.module.fits, self.module.block_fits

    def allow(self, argument):
        if isinstance(argument, list):
            for each in argument:
                self.allow(each)
        elif isinstance(argument, torch.Tensor):
            self.machine.allow_tensor(argument.data_ptr(), argument.nbytes)
        return argument

    def __getattr__(self, name):
        function = getattr(self.module, name)

        def call(context, *arguments):
            self.machine.forget_tensors()
            function((self, *context[1:]), *map(self.allow, arguments))

        return call

    # What the bindings ask of the tensor that stands for the device.
    device = torch.device("cpu")

    def get_device(self):
        return 0

    def new_empty(self, count):
        return self.allow(torch.full((count,), torch.nan))


emulated = functools.cache(Emulated)
