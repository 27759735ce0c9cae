"""Which back end runs a call, and at what precision."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

BACKENDS = ("auto", "native", "reference")
# In the order of `Precision` in csrc/calls.h.
PRECISIONS = ("float32", "tf32", "bf16")


class _State(threading.local):  # torch.compile(fullgraph=True) cannot read a ContextVar
    def __init__(self) -> None:
        self.backend = "auto"
        self.listener: Callable[[str, str], None] | None = None


_state = _State()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose the back end for the calls that this thread makes inside the block.

    "auto" takes the kernels where they exist and are faster, "native" takes them or raises, and
    "reference" is plain torch.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")
    previous, _state.backend = _state.backend, name
    # A GPU's backward pass would otherwise run on another thread, where a checkpoint would repeat
    # its forward pass on another back end.
    stay = name != "auto" and not torch.compiler.is_compiling()
    try:
        with torch.autograd.set_multithreading_enabled(False) if stay else nullcontext():
            yield
    finally:
        _state.backend = previous


def chosen_backend() -> str:
    return _state.backend


@contextmanager
def listening(say: Callable[[str], None]) -> Iterator[dict[str, str]]:
    """Inside the block, `say` hears once of each stage that this thread runs in plain torch
    without having asked for it. The result maps those stages to the reasons."""
    reasons: dict[str, str] = {}

    def listener(stage: str, why: str) -> None:
        if stage not in reasons:
            reasons[stage] = why
            say(f"Plain torch runs {stage}: {why}.")

    previous, _state.listener = _state.listener, listener
    try:
        yield reasons
    finally:
        _state.listener = previous


def note_plain_torch(stage: str, why: str) -> None:
    """Only passes with gradients count: the others are few, and of other sizes."""
    if _state.listener is not None and torch.is_grad_enabled():
        _state.listener(stage, why)


def transform_active(gradient: Tensor | None = None) -> bool:
    """Whether torch.func, forward mode or a batched `gradient` needs to see inside the stages.

    torch has no public way to ask, so every private name that this package uses is here.
    """
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or (gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient))
    )


def mode_active() -> bool:
    """Whether a dispatch mode, such as a counter of operations, wants to see each operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_ordinary(tensor: object) -> bool:
    """Whether this is a tensor on the CPU whose memory holds its values as they are."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        return False
    return tensor.is_cpu and not (tensor.is_neg() or tensor._is_zerotensor())


def precision(device: torch.device) -> str:
    """What torch's settings allow a matrix product on `device` to round its operands to."""
    if device.type != "cuda":
        return "float32"
    if torch.is_autocast_enabled("cuda"):
        # TF32 has the mantissa of float16 and more range.
        return "bf16" if torch.get_autocast_dtype("cuda") == torch.bfloat16 else "tf32"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"
