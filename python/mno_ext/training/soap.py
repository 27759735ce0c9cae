"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's factors.

A fused training step takes a few milliseconds, so the optimiser's own time matters. This one
batches tensors of equal shape, runs Adam once on one flat buffer, keeps the momentum and the
factors rotated, and updates the factors only every few steps.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from mno_ext.ops import matmul

# Longer axes are not rotated: a refresh costs the cube of the length.
MAX_ROTATED_AXIS = 512
# Relative to a factor's mean eigenvalue; keeps the whitening from blowing up rounding errors.
DAMPING = 1e-4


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


class _Stack:
    """G parameters of one shape, as (G, ...) views of the optimiser's flat buffers.

    Each factor is held in its own basis, so its diagonal estimates its eigenvalues.
    """

    def __init__(self, buffers: Tensor, shape: tuple[int, ...]) -> None:
        self.work, self.mean, self.square = (buffer.view(-1, *shape) for buffer in buffers)
        self.factors = {
            axis: buffers.new_zeros(len(self.work), size, size)
            for axis, size in enumerate(shape, start=1)
            if len(shape) > 1 and 1 < size <= MAX_ROTATED_AXIS
        }
        self.bases: dict[int, Tensor] = {}

    def rotate(self, stack: Tensor, back: bool = False) -> None:
        rotated = stack
        for axis, basis in self.bases.items():
            rotated = _multiply(rotated, basis.mT if back else basis, axis)
        stack.copy_(rotated)

    def start(self, decay: float) -> None:
        for axis, factor in self.factors.items():
            # eigh raises on NaN; a diverged run is reported from its loss instead.
            values, vectors = torch.linalg.eigh(_gram(self.work, axis).nan_to_num(0, 0, 0).double())
            self.bases[axis] = vectors.flip(-1).to(factor.dtype)
            factor.copy_(torch.diag_embed((1 - decay) * values.flip(-1)))

    def update_factors(self, decay: float) -> None:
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
            whitened = self.work
            for other in sorted(weights.keys() - {axis}):
                whitened = (_around(whitened, other) * weights[other]).view(whitened.shape)
            factor.lerp_(_gram(whitened, axis), 1 - decay)

    def refresh_bases(self) -> None:
        """One step of orthogonal iteration, carrying Adam's moments over to the new bases."""
        for axis, factor in self.factors.items():
            order = factor.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
            turn = torch.linalg.qr(factor.gather(2, order[:, None].expand_as(factor))).Q
            self.bases[axis] = matmul(self.bases[axis], turn)
            factor.copy_(matmul(turn.mT, matmul(factor, turn)))
            self.mean.copy_(_multiply(self.mean, turn, axis))
            square = _around(self.square, axis)
            square.copy_(square.gather(2, order[:, None, :, None].expand_as(square)))


class Soap:
    """Updates parameters of one dtype and device. Vectors get plain Adam and no weight decay.

    `subspaces` maps a weight (out, in) to a matrix B (in, r). The weight then moves as W B^T would
    if W (out, r) were the parameter.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        subspaces: Mapping[Tensor, Tensor] | None = None,
        betas: tuple[float, float] = (0.9, 0.9),
        weight_decay: float = 0.0,
        eps: float = 1e-12,
        factors_every: int = 4,
        bases_every: int = 20,
    ) -> None:
        self.betas, self.weight_decay, self.eps = betas, weight_decay, eps
        self.factors_every, self.bases_every = factors_every, bases_every
        self.steps = 0

        subspaces = subspaces or {}
        by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            basis = subspaces.get(parameter)
            shape = parameter.shape if basis is None else (len(parameter), basis.shape[1])
            by_shape[tuple(shape)].append(parameter)
        self.parameters = [parameter for group in by_shape.values() for parameter in group]
        self.subspaces = {i: subspaces[p] for i, p in enumerate(self.parameters) if p in subspaces}
        self.matrices = [parameter for parameter in self.parameters if parameter.ndim > 1]
        sizes = [len(group) * math.prod(shape) for shape, group in by_shape.items()]
        # `work` holds the gradient, then the rotated gradient, and at last the update.
        buffers = self.parameters[0].new_zeros(3, sum(sizes))
        self.work, self.mean, self.square = buffers
        stacks = [_Stack(*pair) for pair in zip(buffers.split(sizes, 1), by_shape, strict=True)]
        self.slots = [slot for stack in stacks for slot in stack.work]
        self.stacks = [stack for stack in stacks if stack.factors]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the parameters' gradients, and clear them."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        for index, basis in self.subspaces.items():
            gradients[index] = gradients[index] @ basis
        torch._foreach_copy_(self.slots, gradients)
        for parameter in self.parameters:
            parameter.grad = None

        beta1, beta2 = self.betas
        for stack in self.stacks:
            if self.steps == 0:
                stack.start(beta2**self.factors_every)
            elif self.steps % self.bases_every == 0:
                stack.refresh_bases()
            stack.rotate(stack.work)
            if self.steps % self.factors_every == 0:
                stack.update_factors(beta2**self.factors_every)
        self.steps += 1

        self.mean.lerp_(self.work, 1 - beta1)
        self.square.mul_(beta2).addcmul_(self.work, self.work, value=1 - beta2)
        torch.sqrt(self.square, out=self.work).add_(self.eps)
        torch.div(self.mean, self.work, out=self.work)
        for stack in self.stacks:
            stack.rotate(stack.work, back=True)

        updates = list(self.slots)
        for index, basis in self.subspaces.items():
            updates[index] = updates[index] @ basis.T
        if self.weight_decay and self.matrices:
            torch._foreach_mul_(self.matrices, 1 - rate * self.weight_decay)
        debias = math.sqrt(1 - beta2**self.steps) / (1 - beta1**self.steps)
        torch._foreach_add_(self.parameters, updates, alpha=-rate * debias)
