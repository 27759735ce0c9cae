"""The compiled modules, one per device type, each loaded when it is first needed."""

import ctypes
import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType

import torch


class Unavailable(RuntimeError):
    """A device has no kernels that can run."""


@functools.cache
def _cpu() -> ModuleType:
    return use_instruction_set(os.environ.get("MNO_EXT_ISA", ""))


def use_instruction_set(name: str) -> ModuleType:
    """The CPU module, set to run `name`, or the best set if that is empty."""
    module = importlib.import_module("mno_ext._cpu")
    # The kernels run on torch's own thread pool, through this stable C symbol.
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    module.configure(ctypes.cast(parallel_for, ctypes.c_void_p).value, name)
    return module


@functools.cache
def _cuda(index: int) -> ModuleType | str:
    """The CUDA module, or why it cannot run on this GPU."""
    if importlib.util.find_spec("mno_ext._cuda") is None:
        problem = "mno-ext was built without its CUDA kernels; install it again where nvcc is found"
    else:
        module = importlib.import_module("mno_ext._cuda")
        with torch.cuda.device(index):  # asking makes the device current
            problem = module.problem(index)
        if not problem:
            return module
    warnings.warn(
        f"cuda:{index} has no fused kernels and uses plain torch: {problem}", stacklevel=2
    )
    return problem


def library(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return _cpu()
    found = _cuda(device.index) if device.type == "cuda" else f"{device.type} has no kernels"
    if isinstance(found, str):
        raise Unavailable(found)
    return found


def launch(name: str, like: torch.Tensor, precision: int, *arguments: object) -> None:
    """Call a function of the library of `like`, on torch's current stream and threads."""
    function, threads = getattr(library(like.device), name), torch.get_num_threads()
    if like.is_cpu:
        function((like, 0, precision, threads), *arguments)
        return
    with torch.cuda.device(like.device):
        stream = torch.cuda.current_stream(like.device).cuda_stream
        function((like, stream, precision, threads), *arguments)


def describe() -> dict[str, str]:
    """The back ends, instruction set and threads in use."""
    facts = {
        "torch": str(torch.__version__),
        "cpu": "native kernels",
        "instruction set": f"{_cpu().isa()} (available: {', '.join(_cpu().available_isas())})",
        "threads": str(torch.get_num_threads()),
    }
    if not torch.cuda.is_available():
        built = importlib.util.find_spec("mno_ext._cuda") is not None
        facts["cuda"] = f"torch sees no GPU (kernels {'built' if built else 'not built'})"
        return facts
    for index in range(torch.cuda.device_count()):
        found = _cuda(index)
        state = f"plain torch ({found})" if isinstance(found, str) else "native kernels"
        facts[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)}, {state}"
    return facts
