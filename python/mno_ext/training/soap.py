"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's factors.

A fused training step takes a few milliseconds, so the optimiser's own time matters. This one
keeps the momentum and the factors rotated, and updates the factors only every few steps. In
float32 a step is one call of csrc/cpu/soap.cpp, which also finds the new bases of small tensors, or
of csrc/cuda/soap.cu, which finds them all. In plain torch, tensors of equal shape are batched.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mno_ext.ops import choice, libraries, matmul

# Longer axes are not rotated: a refresh costs the cube of the length.
MAX_ROTATED_AXIS = 512
# Up to this length, finding a new basis costs less than torch's calls for it do.
MAX_NATIVE_BASIS = 64
# Relative to a factor's mean eigenvalue; keeps the whitening from blowing up rounding errors.
DAMPING = 1e-4
# Relative to the largest in its column, a smaller entry is zero to a factorisation. The square of
# any other is a normal float32.
NEGLIGIBLE = 1e-18
# The square of any larger number is a normal float64.
NEGLIGIBLE_DOUBLE = 1e-150


def _around(stack: Tensor, axis: int) -> Tensor:
    """View (G, ...) as (G, before, size, after) around `axis`."""
    return stack.view(len(stack), math.prod(stack.shape[1:axis]), stack.shape[axis], -1)


def _multiply(stack: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """Contract `axis` of each of G tensors with the rows of its own matrix, without copies."""
    view = _around(stack, axis)
    if view.shape[3] == 1:
        return matmul(view[..., 0], matrices).view(stack.shape)
    return matmul(matrices.mT[:, None], view).view(stack.shape)


def _gram(stack: Tensor, axis: int) -> Tensor:
    """(G, size, size): the products of the slices along `axis`."""
    rows = _around(stack, axis).transpose(1, 2).flatten(2)
    return matmul(rows, rows.mT)


def _orthogonalised(columns: Tensor) -> Tensor:
    """The Q of QR factorisations, which a column's scale does not change.

    Units that never fire leave subnormal numbers in a factor. Those slow a CPU down, and some of
    cuSOLVER's factorisations return NaN on them.
    """
    scales = columns.abs().amax(1, keepdim=True).clamp(min=1e-30).log2().floor().exp2()
    return torch.linalg.qr((columns / scales).hardshrink(NEGLIGIBLE)).Q


class _Stack:
    """The state of G parameters of one shape, as tensors (G, ...).

    Each factor is held in its own basis, so its diagonal estimates its eigenvalues.
    """

    def __init__(self, like: Tensor, count: int, shape: tuple[int, ...]) -> None:
        self.gradient, self.update, self.mean, self.square = like.new_zeros(4, count, *shape)
        self.factors = {
            axis: like.new_zeros(count, size, size)
            for axis, size in enumerate(shape, start=1)
            if len(shape) > 1 and 1 < size <= MAX_ROTATED_AXIS
        }
        self.bases = {axis: torch.zeros_like(factor) for axis, factor in self.factors.items()}
        self.small = all(shape[axis - 1] <= MAX_NATIVE_BASIS for axis in self.factors)

    def operands(self) -> tuple[Any, ...]:
        """A `Stack` of csrc/soap_arguments.h. The state only ever changes in place."""
        axes = range(1, self.mean.ndim)
        factors, bases = (list(map(part.get, axes)) for part in (self.factors, self.bases))
        return self.mean, self.square, factors, bases, self.small

    def rotate(self, stack: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            stack = _multiply(stack, basis.mT if back else basis, axis)
        return stack

    def start(self, decay: float) -> None:
        """On the CPU: these matrices are singular, and cuSOLVER's eigh may then not converge."""
        gradient = self.gradient.cpu()
        for axis, factor in self.factors.items():
            # eigh raises on NaN; a diverged run is reported from its loss instead.
            gram = _gram(gradient, axis).nan_to_num(0, 0, 0)
            values, vectors = torch.linalg.eigh(gram.double().hardshrink(NEGLIGIBLE_DOUBLE))
            self.bases[axis].copy_(vectors.flip(-1))
            factor.copy_(torch.diag_embed((1 - decay) * values.flip(-1)))

    def update_factors(self, rotated: Tensor, decay: float) -> None:
        """From the rotated gradient, whitened along the other axes.

        Shampoo's plain products let the few large directions of one axis decide the basis of
        the others.
        """
        weights = {}
        for axis, factor in self.factors.items():
            values = factor.diagonal(dim1=1, dim2=2).abs()
            values = values / values.mean(1, keepdim=True).clamp(min=1e-30)
            weights[axis] = (values + DAMPING).rsqrt()[:, None, :, None]
        for axis, factor in self.factors.items():
            whitened = rotated
            for other in sorted(weights.keys() - {axis}):
                whitened = (_around(whitened, other) * weights[other]).view(whitened.shape)
            factor.lerp_(_gram(whitened, axis), 1 - decay)

    def refresh_bases(self) -> None:
        """One step of orthogonal iteration, carrying Adam's moments over to the new bases."""
        for axis, factor in self.factors.items():
            order = factor.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
            turn = _orthogonalised(factor.gather(2, order[:, None].expand_as(factor)))
            self.bases[axis].copy_(matmul(self.bases[axis], turn))
            factor.copy_(matmul(turn.mT, matmul(factor, turn)))
            self.mean.copy_(_multiply(self.mean, turn, axis))
            square = _around(self.square, axis)
            square.copy_(square.gather(2, order[:, None, :, None].expand_as(square)))


class Soap:
    """Updates parameters of one dtype and device. Vectors get plain Adam and no weight decay.

    `subspaces` maps a weight (out, in) to a matrix B (in, r). The weight then moves as W B^T would
    if W (out, r) were the parameter. A parameter in `stacked` moves as its slices along the first
    axis would if each were a parameter, and costs much less.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        subspaces: Mapping[Tensor, Tensor] | None = None,
        stacked: Iterable[Tensor] = (),
        betas: tuple[float, float] = (0.9, 0.9),
        weight_decay: float = 0.0,
        eps: float = 1e-11,
        factors_every: int = 4,
        bases_every: int = 20,
    ) -> None:
        self.betas, self.weight_decay, self.eps = betas, weight_decay, eps
        self.factors_every, self.bases_every = factors_every, bases_every
        self.steps = 0
        self._clock: Tensor | None = None  # a GPU's own count of the steps

        subspaces = subspaces or {}
        by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        listed, whole = set(stacked), []
        for parameter in parameters:
            if parameter in listed:
                whole.append(parameter)
                continue
            basis = subspaces.get(parameter)
            shape = parameter.shape if basis is None else (len(parameter), basis.shape[1])
            by_shape[tuple(shape)].append(parameter)
        self.parameters = [parameter for group in by_shape.values() for parameter in group]
        self.matrices = [parameter for parameter in self.parameters if parameter.ndim > 1]
        self.matrices += [parameter for parameter in whole if parameter.ndim > 2]
        self.parameters += whole
        self.subspaces = {
            i: subspaces[p].contiguous() for i, p in enumerate(self.parameters) if p in subspaces
        }
        self.stacks = [_Stack(group[0], len(group), shape) for shape, group in by_shape.items()]
        self.slots = [slot for stack in self.stacks for slot in stack.gradient]
        self.stacks += [_Stack(each, len(each), tuple(each.shape[1:])) for each in whole]
        self.slots += [stack.gradient for stack in self.stacks[len(by_shape) :]]
        self._groups = len(by_shape)
        self._operands = [stack.operands() for stack in self.stacks]
        self.has_kernel = all(
            p.dtype == torch.float32 and p.is_contiguous() and p.numel() for p in self.parameters
        )

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"steps": self.steps}
        for index, stack in enumerate(self.stacks):
            state[str(index)] = (
                {"mean": stack.mean, "square": stack.square}
                | {f"factor{axis}": factor for axis, factor in stack.factors.items()}
                | {f"basis{axis}": basis for axis, basis in stack.bases.items()}
            )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up the state of an optimiser that has made at least one step."""
        self.steps, self._clock = state["steps"], None
        for index, stack in enumerate(self.stacks):
            saved = state[str(index)]
            stack.mean.copy_(saved["mean"])
            stack.square.copy_(saved["square"])
            for axis, factor in stack.factors.items():
                factor.copy_(saved[f"factor{axis}"])
                stack.bases[axis].copy_(saved[f"basis{axis}"])

    def step(self, rate: float | Tensor) -> None:
        """Apply the parameters' gradients, and clear them.

        A GPU's kernels count the steps themselves, and read a `rate` that is a tensor when they
        run. After two steps, a CUDA graph can therefore capture a whole period of the factors and
        bases. Its replays do not advance `steps`.
        """
        self._step(rate, self._library())

    @torch.no_grad()
    def _step(self, rate: float | Tensor, library: ModuleType | None) -> None:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        on_cpu = hasattr(library, "soap")
        refresh = self.steps > 0 and self.steps % self.bases_every == 0
        for stack in self.stacks if refresh else ():
            if library is None or (on_cpu and not stack.small):
                stack.refresh_bases()
        due = self.steps % self.factors_every == 0
        decay = self.betas[1] ** self.factors_every if due else 1.0
        weight_decay = self.factors_every * self.weight_decay if due else 0.0
        self.steps += 1
        if library is not None and not on_cpu:
            if self._clock is None:
                self._clock = self.parameters[0].new_full((), self.steps - 1, dtype=torch.int32)
            rate = rate if isinstance(rate, Tensor) else float(rate)
            changing = self._clock, 1 - decay, DAMPING, weight_decay, refresh
            self._kernel_step("soap_in_rounds", gradients, rate, *self.betas, self.eps, *changing)
            return
        rate, self._clock = float(rate), None
        shrink = 1 - rate * weight_decay
        if on_cpu:
            scalars = self.steps, 1 - decay, DAMPING, shrink, refresh
            self._kernel_step("soap", gradients, rate, *self.betas, self.eps, *scalars)
        else:
            self._torch_step(gradients, rate, decay, shrink)

    def _library(self) -> ModuleType | None:
        """The kernels that take this step. The first step needs LAPACK's eigenvectors."""
        if not self.steps or choice.chosen_backend() == "reference":
            return None
        try:
            if self.has_kernel:
                return libraries.library(self.parameters[0].device)
            why = "the kernels need contiguous float32 parameters"
        except libraries.Unavailable as error:
            why = str(error)
        choice.note_plain_torch("the optimiser", why)
        return None

    def _kernel_step(self, name: str, gradients: list[Tensor], *scalars: object) -> None:
        libraries.launch(
            *(name, self.parameters[0], 0, self._operands, self.parameters),
            [gradient.contiguous() for gradient in gradients],
            [self.subspaces.get(index) for index in range(len(gradients))],
            *scalars,
        )
        torch.autograd.graph.increment_version(self.parameters)

    def _torch_step(
        self, gradients: list[Tensor], rate: float, decay: float, shrink: float
    ) -> None:
        for index, basis in self.subspaces.items():
            gradients[index] = gradients[index] @ basis
        torch._foreach_copy_(self.slots, gradients)
        rotated = []
        for stack in self.stacks:
            if self.steps == 1 and stack.factors:
                stack.start(decay)
            rotated.append(stack.rotate(stack.gradient))
            if decay < 1:
                stack.update_factors(rotated[-1], decay)

        self._adam(rotated, rate)
        stacks = [stack.rotate(stack.update, back=True) for stack in self.stacks]
        updates = [row for rows in stacks[: self._groups] for row in rows] + stacks[self._groups :]
        for index, basis in self.subspaces.items():
            updates[index] = updates[index] @ basis.T
        if shrink != 1 and self.matrices:
            torch._foreach_mul_(self.matrices, shrink)
        torch._foreach_add_(self.parameters, updates)

    def _adam(self, gradients: list[Tensor], rate: float) -> None:
        """Leave Adam's step in each stack's `update`, by taking it from zero."""
        updates = [stack.update for stack in self.stacks]
        torch._foreach_zero_(updates)
        steps = updates[0].new_full((), self.steps, dtype=torch.float32)
        torch._fused_adam_(
            updates,
            gradients,
            [stack.mean for stack in self.stacks],
            [stack.square for stack in self.stacks],
            [],
            [steps] * len(updates),
            lr=rate,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
        )
