"""A stand-in for cuda:0. It computes on the CPU, holds code to CUDA's rules for devices, and
counts what a GPU would launch and where the host would wait for it.

Inside torch the stand-in is the spare PrivateUse1 back end, and `_Renaming` calls that "cuda" to
all other Python code. torch cannot forget a back end, so only a process of its own may import this.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from emulation.harness import GPUS, emulated
from mno_ext.ops import libraries

_setup_privateuseone_for_python_backend("standin")
CPU, CUDA, SPARE = map(torch.device, ("cpu", "cuda:0", "standin:0"))
ROOT = str(Path(__file__).parents[1])


def _words(text):
    return frozenset(text.split())


FACTORIES = _words(
    "empty empty_strided zeros ones full scalar_tensor arange linspace logspace eye rand randn "
    "randint randperm tril_indices triu_indices fft_fftfreq fft_rfftfreq"
)
LAUNCH_NOTHING = _words(
    "empty empty_strided empty_like new_empty new_empty_strided _unsafe_view _local_scalar_dense "
    "is_same_size _has_same_storage_numel"
)
# They read a status on the host. torch's tags name the other operators that wait.
CHECK_A_STATUS = _words(
    "_linalg_check_errors _linalg_eigh _linalg_svd linalg_eig linalg_pinv linalg_matrix_exp "
    "multinomial histc"
)
INDEXING = _words("index index_put index_put_ _index_put_impl_")
# Beside the pointwise operators, these take a CPU tensor with no axes as a number.
TAKE_CPU_SCALARS = INDEXING | _words("fill_ masked_fill_ index_fill index_fill_ floor_divide")
REFUSE_CPU_SCALARS = _words("clamp clamp_")
ONLY_FLOATING = _words("mm bmm addmm baddbmm addbmm mv addmv dot vdot convolution")
ONLY_ON_A_CPU = _words("histogram _histogramdd_bin_edges _histogramdd_from_bin_cts")


@dataclass
class Counts:
    """Each by its name and the line that caused it."""

    operations: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    kernels: list = field(default_factory=list)  # each `Launch` of the package's own


class _State:
    def __init__(self):
        self.faults, self.counts, self.generator = Counter(), None, torch.Generator()
        self.has_run = False


_state = _State()


@cache
def _short_name(file):
    """None unless this is a file of the package, its tests or its examples."""
    is_ours = "/mno_ext/" in file or (file.startswith(ROOT) and "site-packages" not in file)
    return "/".join(Path(file).parts[-2:]) if is_ours and file != __file__ else None


def _place(what, lines=1):
    frame, found = sys._getframe(), []
    while frame and len(found) < lines:
        if name := _short_name(frame.f_code.co_filename):
            found.append(f"{name}:{frame.f_lineno}")
        frame = frame.f_back
    return f"{what} at {' < '.join(found)}"


def _fault(what):
    """The work goes on, so that one run shows every fault, and no `except` can hide one."""
    _state.faults[_place(what, lines=3)] += 1


def _launch(what, count=1):
    _state.has_run = True
    if _state.counts is not None:
        _state.counts.operations[_place(what)] += count


def _wait(what):
    if _state.counts is not None:
        _state.counts.waits[_place(what)] += 1


_NO_TENSORS = {int, float, bool, type(None)}


def _mapped(function, value):
    if isinstance(value, (list, tuple)):
        items = [each if type(each) in _NO_TENSORS else _mapped(function, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, Tensor) else value


def _tensors(value):
    found = []
    _mapped(found.append, value)
    return found


def _host(tensor):
    return tensor.host if isinstance(tensor, DeviceTensor) else tensor


class DeviceTensor(Tensor):
    """Its numbers are those of the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.is_conj() or host.is_neg():
            host = host.resolve_conj().resolve_neg()
        tensor = Tensor._make_wrapper_subclass(
            *(cls, host.shape, host.stride(), host.storage_offset()),
            dtype=host.dtype,
            device=SPARE,
            storage_size=host.untyped_storage().nbytes(),
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace == "mno_ext":
            kernel = torch.library.get_kernel(operator, "CUDA")
            with _Renaming():
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
                return kernel.call_boxed(keys, *args, **kwargs or {})
        return _run(operator, *args, **kwargs or {})

    def tolist(self):
        _wait("tolist")
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            _fault("a CUDA tensor cannot become a NumPy array")
        return self.cpu().numpy(force=force)

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({k: v for k, v in vars(self).items() if k != "host"})
        return twin


@cache
def _traits(operator):
    name, tags, schema = operator.overloadpacket.__name__, set(operator.tags), operator._schema
    reads_values = tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    is_pointwise = torch.Tag.pointwise in tags or name.startswith("_foreach_")
    moves_no_values = operator.is_view or torch.Tag.inplace_view in tags
    return SimpleNamespace(
        name=name,
        launches=not moves_no_values and name not in LAUNCH_NOTHING,
        waits=(reads_values and name not in INDEXING) or name in CHECK_A_STATUS,
        takes_scalars=(is_pointwise or name in TAKE_CPU_SCALARS) and name not in REFUSE_CPU_SCALARS,
        is_random=torch.Tag.nondeterministic_seeded in tags,
        is_in_place=schema.is_mutable,
    )


def _check_copy(to_device, source, non_blocking):
    if to_device != isinstance(source, DeviceTensor):
        if not non_blocking:
            _wait("a copy between host and device")
        elif not (to_device and getattr(source.untyped_storage(), "is_locked", False)):
            _wait("a copy with pageable memory")


def _check_operands(traits, args, kwargs):
    name, operands = traits.name, _tensors((args, *kwargs.values()))
    if name in INDEXING:  # a CUDA tensor takes indices from either side
        indices, operands = _tensors(args[1]), _tensors((args[0], args[2:]))
        if not isinstance(args[0], DeviceTensor):
            _fault("a CPU tensor is indexed or filled with a CUDA tensor")
        if any(each.dtype == torch.bool for each in indices):
            _wait("indexing with a mask")
        if not all(isinstance(each, DeviceTensor) for each in indices):
            _wait("indexing with a CPU tensor")
    strays = [each for each in operands if not isinstance(each, DeviceTensor)]
    is_written = traits.is_in_place and any(each is args[0] for each in strays)
    if is_written or any(each.ndim or not traits.takes_scalars for each in strays):
        _fault(f"{name} got tensors on cuda:0 and on the CPU")
    if kwargs.get("generator") is not None:
        _fault(f"{name} got a CPU generator")
    if name in ONLY_FLOATING and not (args[0].is_floating_point() or args[0].is_complex()):
        _fault(f"CUDA has no {name} for {args[0].dtype}")
    if name in ONLY_ON_A_CPU:
        _fault(f"CUDA has no {name}")
    if name == "linalg_lstsq" and kwargs.get("driver") != "gels":
        _fault("CUDA's lstsq has only the driver gels, which needs full rank")
    if traits.waits and kwargs.get("output_size") is None:
        _wait(name)


@contextmanager
def _own_generator():
    saved = torch.get_rng_state()
    torch.set_rng_state(_state.generator.get_state())
    yield
    _state.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(saved)


def _run(operator, *args, **kwargs):
    """One of torch's operators, with an operand or its result on the device."""
    with torch._C.DisableTorchFunction():
        traits, place = _traits(operator), kwargs.get("device")
        to_device = place is None or place.type == SPARE.type
        if traits.name == "_to_copy":
            _check_copy(to_device, args[0], kwargs.get("non_blocking"))
        elif traits.name in ("copy_", "_foreach_copy_"):
            for target, source in zip(_tensors(args[0]), _tensors(args[1]), strict=True):
                _check_copy(isinstance(target, DeviceTensor), source, any(args[2:]))
        elif not operator.is_view:
            _check_operands(traits, args, kwargs)
        if traits.launches:
            _launch(traits.name)
        options = {name: _mapped(_host, value) for name, value in kwargs.items()}
        if place is not None and to_device:
            options["device"] = CPU
        with _own_generator() if traits.is_random else nullcontext():
            result = operator(*_mapped(_host, args), **options)
        if traits.is_in_place:
            given = {id(_host(each)): each for each in _tensors((args, *kwargs.values()))}
            return _mapped(lambda host: _reshaped(given[id(host)]), result)
        return _mapped(DeviceTensor, result) if to_device else result


def _reshaped(tensor):
    """`tensor`, with the layout that an operator in place has left its numbers in."""
    host = _host(tensor)
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        with torch._C._DisableTorchDispatch():
            torch.ops.aten.as_strided_(tensor, host.shape, host.stride(), host.storage_offset())
    return tensor


def _register_back_end():
    """The operators that reach the device without a `DeviceTensor` to send them to `_run`."""
    kernels, aten = torch.library.Library("aten", "IMPL", "PrivateUse1"), torch.ops.aten
    for packet in map(partial(getattr, aten), FACTORIES):
        for operator in map(partial(getattr, packet), packet.overloads()):
            if any(argument.name == "device" for argument in operator._schema.arguments):
                kernels.impl(operator, partial(_run, operator))
    kernels.impl("_efficientzerotensor", partial(_run, aten.zeros.default))
    # CUDA has a kernel for this; a back end without one gets seven operators.
    kernels.impl("silu_backward", partial(_run, aten.silu_backward.default))
    kernels.impl("_copy_from", lambda source, target, *_: _run(aten.copy_.default, target, source))
    return kernels


_kernels = _register_back_end()


def _renamed(value):
    if isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda":
        if str(value) not in ("cuda", "cuda:0"):
            raise RuntimeError(f"there is no {value}")
        return SPARE
    return value


def _is_on_device(tensor):
    return tensor.device.type == SPARE.type


def _pinned(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().is_locked = True
    return tensor


def _set_data(tensor, values):
    """As `Module.to` does it: the object stays, and here it may have to change its class."""
    if not (isinstance(tensor, DeviceTensor) or isinstance(values, DeviceTensor)):
        tensor.data = values
    elif values is not tensor:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        moved = torch.nn.Parameter(values.clone()) if is_parameter else values.clone()
        moved.requires_grad = tensor.requires_grad
        if tensor.grad is not None:
            moved.grad, tensor.grad = tensor.grad.to(moved), None
        torch.utils.swap_tensors(tensor, moved)


def _from_data(function, data, *args, device=None, **kwargs):
    if isinstance(data, Tensor) or _renamed(device) != SPARE:
        return function(data, *args, device=_renamed(device), **kwargs)
    wanted = kwargs.pop("requires_grad", False)
    return function(data, *args, **kwargs).to(SPARE).requires_grad_(wanted)


def _new_tensor(like, data, *, dtype=None, device=None, **kwargs):
    options = {"dtype": dtype or like.dtype, "device": device or like.device}
    return _from_data(torch.tensor, data, **options, **kwargs)


_REPLACED = {
    Tensor.device.__get__: lambda tensor: CUDA if _is_on_device(tensor) else tensor.device,
    Tensor.is_cuda.__get__: _is_on_device,
    Tensor.data.__set__: _set_data,
    torch._has_compatible_shallow_copy_type: lambda *_: True,
    Tensor.cuda: lambda tensor, *_, **__: tensor.to(SPARE),
    Tensor.pin_memory: _pinned,
    Tensor.new_tensor: _new_tensor,
    torch.tensor: partial(_from_data, torch.tensor),
    torch.as_tensor: partial(_from_data, torch.as_tensor),
}


class _Renaming(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (replacement := _REPLACED.get(function)) is not None:
            return replacement(*args, **kwargs)
        if function is Tensor.to or function is torch._C._nn._parse_to:
            args = map(_renamed, args)
        if "device" in kwargs:
            kwargs = kwargs | {"device": _renamed(kwargs["device"])}
        return function(*args, **kwargs)


def _soap_in_rounds(context, stacks, parameters, gradients, subspaces, rate, *settings):
    """CUDA's step of the optimiser, by the CPU's."""
    beta1, beta2, eps, clock, factor_share, damping, decay, refresh = settings
    clock += 1
    libraries._cpu().soap(
        *(context, [(*stack[:4], True) for stack in stacks], parameters, gradients, subspaces),
        *(float(rate), beta1, beta2, eps, int(clock), factor_share, damping),
        *(1 - float(rate) * decay, refresh),
    )


class _Library:
    """In place of mno_ext._cuda. The CPU's kernels give the numbers.

    While counting, the emulation plans each call instead, and leaves its results unwritten.
    """

    def __getattr__(self, name):
        if _state.counts is not None:
            function = getattr(emulated(), name)
        elif name == "soap":
            raise AttributeError(name)
        else:
            function = (
                _soap_in_rounds if name == "soap_in_rounds" else getattr(libraries._cpu(), name)
            )

        def call(*arguments):
            if not (tensors := _tensors(arguments)):  # a question about the device
                return function(*arguments)
            if not all(isinstance(each, DeviceTensor) for each in tensors):
                _fault(f"the kernel {name} got a CPU tensor")
            arguments, _state.has_run = _mapped(_host, arguments), True
            with torch._C.DisableTorchFunction():
                if _state.counts is None:
                    return function(*arguments)
                with emulated().on(emulated().gpu, runs=False) as launches:
                    function(*arguments)
            _state.counts.kernels += launches
            return _launch(f"the kernels of {name}", len(launches))

        return call


@contextmanager
def counting(hardware):
    """The `Counts` of the block, on one of the emulation's `GPUS`."""
    with emulated().on(hardware):
        _state.counts = Counts()
        try:
            yield _state.counts
        finally:
            _state.counts = None


@contextmanager
def gpu(hardware=GPUS["H100"]):
    """Inside the block torch sees one GPU. It fails at its end if code broke a rule, or if nothing
    ran on the device."""
    _state.__init__()
    generator, backward = _state.generator, torch.autograd._engine_run_backward

    def renaming_backward(*args, **kwargs):  # a mode is off inside the calls that it handles
        with _Renaming():
            return backward(*args, **kwargs)

    random = {
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
    }
    cuda = random | {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "current_stream": lambda *_: SimpleNamespace(cuda_stream=0),
        "get_device_name": lambda *_: "Stand-in",
        "get_device_properties": lambda *_: SimpleNamespace(
            total_memory=80 << 30, multi_processor_count=hardware.multiprocessors
        ),
        "synchronize": lambda *_: _wait("synchronize"),
        "default_generators": (generator,),
        "manual_seed_all": generator.manual_seed,
        "_exchange_device": lambda _: 0,
        "_maybe_exchange_device": lambda _: 0,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.multiple(torch.standin, create=True, **random))
        stack.enter_context(mock.patch.object(libraries, "_cuda", lambda _: _Library()))
        stack.enter_context(mock.patch("torch.autograd._engine_run_backward", renaming_backward))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(_Renaming())
        try:
            yield
        finally:
            assert not _state.faults, "\n".join(["CUDA would refuse this:", *_state.faults])
    assert _state.has_run, "nothing ran on the GPU"
