"""The two stages, each sent to the kernels or to the reference."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import choice, crossover, libraries, reference
from .autograd import PointStage, SampleStage, Settings


def _obstacle(
    tensors: Sequence[Tensor],
    networks: Sequence[Sequence[Tensor]],
    constants: Sequence[Tensor | None],
) -> str | None:
    """Why no kernel can run on these tensors, if none can."""
    if choice.transform_active():
        return "torch.func and forward-mode derivatives need plain torch"
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "an exported program must run without this package"
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in constants):
        return "the kernels give no gradient to Fourier frequencies or to the output's scaling"
    device = tensors[0].device
    if tensors[0].dtype != torch.float32:
        return f"the kernels are float32, not {tensors[0].dtype}"
    try:
        library = libraries.library(device)
    except libraries.Unavailable as error:
        return str(error)
    widths = [int(bias.shape[0]) for layers in networks for bias in layers[1::2]]
    if widths:
        depth = max(len(layers) // 2 for layers in networks)
        precision = choice.PRECISIONS.index(choice.precision(device))
        if not library.fits(max(widths), depth, precision, device.index or 0):
            return f"{depth} layers of width {max(widths)} do not fit the GPU's shared memory"
    return None


def use_kernels(
    stage: str,
    backend: str,
    tensors: Sequence[Tensor],
    networks: Sequence[Sequence[Tensor]],
    faster: Callable[[], bool],
    constants: Sequence[Tensor | None] = (),
) -> bool:
    if backend == "reference" or any(tensor.numel() == 0 for tensor in tensors):
        return False
    obstacle = _obstacle(tensors, networks, constants)
    if backend == "auto":
        if obstacle is None and faster():
            return True
        if obstacle is not None or not tensors[0].is_cpu:  # a CPU's limits are measured
            choice.note_plain_torch(stage, obstacle or "cuBLAS should be faster at this size")
        return False
    if obstacle is not None:
        raise RuntimeError(f'backend("native") cannot run this call: {obstacle}')
    return True


def prepare_dynamo() -> None:
    """Dynamo runs an import that it meets. Doing this one at start-up would cost over a second."""
    if torch.compiler.is_dynamo_compiling():
        from . import dynamo  # noqa: F401


def _samples(
    backend: str,
    alpha_branch: list[Tensor],
    u_branch: list[Tensor],
    head: Tensor,
    theta: Tensor | None,
    plan: Tensor | None,
    activation: str,
) -> Tensor:
    tensors = [head, alpha_branch[0], u_branch[0], *([] if theta is None else [theta])]
    precision = choice.precision(head.device)
    if not use_kernels(
        "the sample stage",
        backend,
        tensors,
        [alpha_branch[1:-2], u_branch[1:-2]],
        lambda: crossover.samples_faster(alpha_branch, u_branch, head, theta, plan is not None),
    ):
        branches = alpha_branch, u_branch
        if backend == "auto" and plan is not None and any(len(b) > 1 for b in branches):
            # Branches that are too large for the kernels must not take the sparse sum with them.
            left, right = ([reference.features(b, activation).to(head.dtype)] for b in branches)
            return _samples(backend, left, right, head, theta, plan, activation)
        return reference.sample_stage(alpha_branch, u_branch, head, theta, plan, activation)
    return SampleStage.apply(
        *(Settings(activation, precision), len(alpha_branch)),
        *(plan, head, theta, *alpha_branch, *u_branch),
    )


def _points(
    backend: str,
    x: Tensor,
    coefficients: Tensor,
    layers: list[Tensor],
    frequencies: Tensor | None,
    table: Tensor | None,
    target: Tensor | None,
    mask: Tensor | None,
    activation: str,
    clip: float,
) -> Tensor:
    precision = choice.precision(x.device)
    # With no layers, a user's own trunk has done all but one matrix product.
    if not layers or not use_kernels(
        "the point stage",
        backend,
        [coefficients, x],
        [layers],
        lambda: crossover.points_faster(x, coefficients, layers),
        constants=(frequencies, table),
    ):
        return reference.point_stage(
            *(x, coefficients, layers, frequencies, table, target, mask),
            *(activation, clip),
        )
    return PointStage.apply(
        *(Settings(activation, precision, clip), torch.is_grad_enabled()),
        *(frequencies, table, mask, target, x, coefficients, *layers),
    )


def sample_stage(
    alpha_branch: list[Tensor],
    u_branch: list[Tensor],
    head: Tensor,
    theta: Tensor | None,
    plan: Tensor | None,
    activation: str,
) -> Tensor:
    """The coefficients (G, T, I, K): sum_pkl theta_pkl l_p(alpha) b_k(u) head_l.

    Args:
        alpha_branch: [alpha (G, T, m), weight, bias, ..., weight, bias], or [l (G, T, P)].
        u_branch: [u (G, I, q), weight, bias, ..., weight, bias], or [b (G, I, H)].
        head: (N, K), the trunk's last layer, so that tau is never formed per point.
        theta: dense (P, H, N); with a plan, the values (nnz,) or None for ones.
        plan: where the non-zeros are, from `sparse.make_plan`.
    """
    prepare_dynamo()
    return _samples(choice.chosen_backend(), alpha_branch, u_branch, head, theta, plan, activation)


def point_stage(
    x: Tensor,
    coefficients: Tensor,
    layers: list[Tensor],
    *,
    activation: str,
    frequencies: Tensor | None = None,
    table: Tensor | None = None,
    target: Tensor | None = None,
    mask: Tensor | None = None,
    clip: float = math.inf,
) -> Tensor:
    """The clipped outputs (G, T, J, C), or their mean squared distance from `target`.

    Args:
        x: (G, J, d); the T samples of a group share its points.
        coefficients: (G, T, C, W + 1), the weights and then the bias on the last hidden layer.
        layers: the trunk's hidden layers, [weight, bias, ...].
        frequencies: (F, d), in cycles, for the Fourier features.
        table: (4, C), a shift and a scale for each channel, then bounds that replace `clip`.
        mask: (G, T, J). A masked output or residual is zero, and still counts in the mean.
    """
    prepare_dynamo()
    return _points(
        *(choice.chosen_backend(), x, coefficients, layers, frequencies, table, target, mask),
        *(activation, clip),
    )
