"""The same SeparableMNO step in plain PyTorch, in each form that an expert would try.

Every form contracts theta once per task and folds the trunk's last layer into the coefficients.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import mno_ext as mno

Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Contraction = Callable[[Tensor, Tensor], Tensor]  # l (A, P), b (A, I, H) -> (A, I, N)
GATHER_TASKS = 16  # on a CPU, chunks that stay in the cache double the gather's speed


def _dense(theta: Tensor) -> Contraction:
    return lambda left, right: right @ (left @ theta.flatten(1)).unflatten(1, theta.shape[1:])


def _gather(values: Tensor, indices: Tensor, rank: int, tasks: int, compiled: bool) -> Contraction:
    p, k, n = indices

    def chunk(left: Tensor, right: Tensor) -> Tensor:
        weighted = left.index_select(0, p) * values[:, None]
        terms = weighted[:, :, None] * right.index_select(0, k)
        return terms.new_zeros(rank, *terms.shape[1:]).index_add(0, n, terms)

    # Only this part is compiled: with the transposes, torch 2.13's CPU code corrupts the heap.
    # On several threads that code adds atomically, which is slower than one thread.
    run = torch.compile(chunk, dynamic=False, options={"cpp.threads": 1}) if compiled else chunk

    def contract(left: Tensor, right: Tensor) -> Tensor:
        pairs = zip(left.split(tasks), right.split(tasks), strict=True)
        parts = [run(a.T.contiguous(), b.permute(2, 0, 1).contiguous()) for a, b in pairs]
        return torch.cat(parts, dim=1).permute(1, 2, 0)

    return contract


def _torch_sparse(values: Tensor, indices: Tensor, ranks: tuple[int, ...]) -> Contraction:
    p, h, n = ranks
    flat = torch.stack([indices[1] * n + indices[2], indices[0]])

    def contract(left: Tensor, right: Tensor) -> Tensor:
        theta = torch.sparse_coo_tensor(flat, values, (h * n, p), check_invariants=False)
        return right @ torch.sparse.mm(theta, left.T).T.unflatten(1, (h, n))

    return contract


def _loss(model: mno.SeparableMNO, contract: Contraction) -> Loss:
    activation = getattr(functional, model.activation)
    *hidden, last = model.trunk.layers

    def loss(alpha: Tensor, u: Tensor, x: Tensor, target: Tensor) -> Tensor:
        z = contract(model.alpha_branch(alpha[:, 0]), model.u_branch(u))
        weights, bias = z @ last.weight, z @ last.bias[:, None]
        for layer in hidden:
            x = activation(layer(x))
        # A broadcast sum fuses under torch.compile; in eager mode a batched product is faster.
        if x.ndim == 2:
            y = weights @ x.T
        elif torch.compiler.is_compiling():
            y = (x * weights.unsqueeze(-2)).sum(-1)
        else:
            y = (weights.unsqueeze(-2) @ x.mT).squeeze(-2)
        return functional.mse_loss((y + bias).clamp(-model.clip, model.clip), target)

    return loss


def forms(model: mno.SeparableMNO) -> tuple[dict[str, Loss], list[Tensor]]:
    """Each form's loss by name, and all the tensors that they give gradients to."""
    parameters: list[Tensor] = list(model.parameters())
    if model.pattern is None:
        loss = _loss(model, _dense(model.theta))
        return {"eager": loss, "compiled": torch.compile(loss, dynamic=False)}, parameters
    values, indices, rank = model.theta, model.pattern.indices, model.ranks[2]
    dense = values.new_zeros(model.ranks).index_put(tuple(indices), values.detach())
    loss = _loss(model, _dense(dense.requires_grad_()))
    tasks = 2**30 if values.is_cuda else GATHER_TASKS
    losses = {
        "dense": loss,
        "dense, compiled": torch.compile(loss, dynamic=False),
        "gather": _loss(model, _gather(values, indices, rank, tasks, compiled=False)),
        "gather, compiled": _loss(model, _gather(values, indices, rank, tasks, compiled=True)),
    }
    if not values.is_cuda:  # it cannot be captured in a CUDA graph
        losses["torch.sparse"] = _loss(model, _torch_sparse(values, indices, model.ranks))
    return losses, [*parameters, dense]
