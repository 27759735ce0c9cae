"""What a modal model takes from the data: its nodes, its modes and the span of its inputs."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mno_ext.data import Dataset, Samples
from mno_ext.data.subsets import bounded_part, inputs_only, random_part
from mno_ext.models import ModalMNO, Surrogate
from mno_ext.models.datasets import amplitudes
from mno_ext.models.kernel.mesh import even_metric
from mno_ext.training.inputs import MAX_SCALARS
from mno_ext.training.modal.layout import LOOKED_SAMPLES
from mno_ext.training.processes import Processes
from mno_ext.training.structure import INPUT_VARIANCE, principal_directions

SAMPLES_PER_MODE, SPARE_MODES = 8, 16  # for finding the modes
NEGLIGIBLE = 1e-6  # a mode with less than this share of the first one's spread holds rounding
CENTRED_SAMPLES = 2048
TASK_VARIANCE = 16.0  # in place of INPUT_VARIANCE, if the layers read nothing but a function alpha
# On the phases of a shift, which most operators ignore, and on whose weights a new model has zeros.
PHASE_GAIN = 0.1


def network_inputs(model: ModalMNO, chunk: Samples) -> tuple[Tensor, Tensor | None]:
    """`model.inputs` of samples in physical units."""
    scaling, device = model.scaling, model.head.device
    assert scaling is not None
    alpha, u = (
        None if rows is None or affine is None else affine.standardize(rows.to(device))
        for rows, affine in ((chunk.alpha, scaling.alpha), (chunk.u, scaling.u))
    )
    return model.inputs(alpha, u)


def node_numbers(model: ModalMNO, data: Dataset) -> Tensor | None:
    """The point of `data` at each node, if every sample has a value at every node."""
    assert model.scaling is not None
    if not data.shared_points or data.mask is not None or data.points != len(model.nodes.points):
        return None
    found = model.nodes.numbers(model.scaling.x.standardize(data.x.to(model.head.device))[None])
    return None if found is None or len(found.unique()) < data.points else found[0].argsort()


def pairs(model: ModalMNO, data: Dataset, samples: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """In pieces: the network's inputs, and the values (B, J C) that the modes must add up to."""
    scaling, numbers = model.scaling, node_numbers(model, data)
    assert scaling is not None and numbers is not None
    is_sorted = bool((numbers.diff() > 0).all())
    for chunk in data.chunks(samples):
        assert chunk.y is not None
        y = torch.atleast_3d(chunk.y).to(model.head.device)
        if not model._is_output_affine():
            y = scaling.y.warped(y, amplitudes(scaling, chunk))
        # A chunk is a copy. For speed it stays in float32, and loses its offset in two parts.
        shift = scaling.y.shift.to(y.dtype)
        y = (
            y.sub_(shift)
            .sub_((scaling.y.shift - shift).to(y.dtype))
            .div_(scaling.y.scale.to(y.dtype))
        )
        rows, shifts = network_inputs(model, chunk)
        y = (y if is_sorted else y[:, numbers]).to(model.table.dtype)
        y = y if model.ring is None or shifts is None else model.ring.shifted(y, shifts)
        yield rows, y.flatten(1)


def has_coefficients(model: Surrogate, data: Dataset) -> bool:
    """Whether `model` is a modal one whose coefficients `data` gives."""
    if not isinstance(model, ModalMNO):
        return False
    return model.scaling is None or node_numbers(model, data) is not None


@torch.no_grad()
def prepare(
    model: ModalMNO, data: Dataset, train: Tensor, is_new: bool, processes: Processes
) -> None:
    """Find the modes once, for all processes."""

    def work() -> dict[str, Tensor]:
        (_follow_data if is_new else _renew_modes)(model, data, train)
        return {name: values.cpu() for name, values in model.state_dict().items()}

    model.load_state_dict(processes.lead(work))


def _follow_data(model: ModalMNO, data: Dataset, train: Tensor) -> None:
    """Complete a new model that has its scaling."""
    scaling = model.scaling
    assert scaling is not None
    model.nodes.points.copy_(scaling.x.standardize(data.x.to(model.head.device)))
    model.nodes.metric.copy_(even_metric(model.nodes.points.cpu()))
    if (ring := model.ring) is not None:
        affines = [each for each in (scaling.alpha, scaling.u) if each is not None]
        shift, scale = torch.cat([each.table[:2] for each in affines], 1)[:, ring.columns]
        unit = scale.amax(1, keepdim=True)
        ring.table.copy_(torch.stack([scale, shift - shift.mean(1, keepdim=True)]) / unit)
    model.centre.zero_()
    rows = _inputs(model, [(data, random_part(train, CENTRED_SAMPLES))])
    model.centre.copy_(rows.mean(0))
    if model.axes is not None:
        u = (rows - model.centre)[:, model.alpha_dim :].cpu()
        values, vectors = (
            each.flip(-1)[..., : model.axes.shape[1]] for each in principal_directions(u)
        )
        model.axes.zero_()[:, : len(values)] = vectors * (INPUT_VARIANCE / values.sum()).sqrt()
    y = _outputs(model, data, train)
    mean = y.mean(0)
    _set_modes(model, mean, y.sub_(mean) / len(y) ** 0.5)


def _renew_modes(model: ModalMNO, data: Dataset, train: Tensor) -> None:
    """Let a fitted model's weakest modes give way to what is new in `data`, if that is at its
    nodes. Its outputs change only by what those modes held."""
    if not model.head.requires_grad or node_numbers(model, data) is None:
        return
    table = model.table.flatten(0, 1).clone()
    mean, old, y = table[:, 0], table[:, 1:], _outputs(model, data, train)
    _set_modes(model, mean, torch.cat([(old * model.spreads).T, y.sub_(mean) / len(y) ** 0.5]))
    turn = model.table.flatten(0, 1)[:, 1:].T @ old / len(old)
    model.head.copy_(torch.tensordot(turn, model.head, 1))


def _outputs(model: ModalMNO, data: Dataset, train: Tensor) -> Tensor:
    """At least the samples that the number of modes was chosen for, which may have rare shapes."""
    samples = random_part(train, max(LOOKED_SAMPLES, SAMPLES_PER_MODE * model.modes))
    return torch.cat([y for _, y in pairs(model, data, samples)])


def _set_modes(model: ModalMNO, mean: Tensor, rows: Tensor) -> None:
    """To the leading right singular vectors of `rows`, by a randomised subspace iteration."""
    count, root = min(model.modes + SPARE_MODES, *rows.shape), math.sqrt(rows.shape[1])
    mixing = torch.randn(len(rows), count, generator=torch.Generator().manual_seed(0)).to(rows)
    mixing = torch.linalg.qr(rows @ torch.linalg.qr(rows.T @ mixing).Q).Q
    span, upper = torch.linalg.qr(rows.T @ mixing)
    turn, spreads, _ = torch.linalg.svd(upper)
    kept = int((spreads[: model.modes] > NEGLIGIBLE * spreads[0]).sum())
    table = model.table.zero_().view(len(mean), -1)
    table[:, 0], table[:, 1 : 1 + kept] = mean, span @ turn[:, :kept] * root
    model.spreads.zero_()[:kept] = spreads[:kept] / root


def _inputs(model: ModalMNO, sources: Sequence[tuple[Dataset, Tensor]]) -> Tensor:
    views = [(inputs_only(data), samples) for data, samples in sources]
    chunks = (chunk for view, at in views for chunk in view.chunks(bounded_part(view, at)))
    return torch.cat([network_inputs(model, chunk)[0] for chunk in chunks])


@torch.no_grad()
def input_subspace(model: ModalMNO, sources: Sequence[tuple[Dataset, Tensor]]) -> Tensor:
    """Orthogonal columns that span the network's inputs, as `structure.input_subspaces` finds."""
    rows, m = _inputs(model, sources).cpu(), model.alpha_dim or 0
    sizes, phases = [m, rows.shape[1] - m if model.axes is None else 0], 0
    if (ring := model.ring) is not None:
        m, phases = int((ring.others < m).sum()), 2 * len(ring.shape)
        sizes = [m, rows.shape[1] - m - phases]
    blocks = []
    for part in rows[:, : sum(sizes)].split([size for size in sizes if size], 1):
        values, vectors = principal_directions(part)
        gain = (
            min(
                1.0,
                (INPUT_VARIANCE if model.axes is None else TASK_VARIANCE)
                / max(float(values.sum()), 1e-30),
            )
            ** 0.5
        )
        blocks.append(vectors * (gain if part.shape[1] > MAX_SCALARS else 1))
    basis = torch.block_diag(*blocks, PHASE_GAIN * torch.eye(phases))
    return (basis if basis.shape[1] else torch.eye(len(basis))).to(model.head.dtype)


@torch.no_grad()
def start_weights(model: ModalMNO, basis: Tensor) -> None:
    """Those of a first layer that reads only the coordinates along `basis`."""
    first, bound = model.layers[0], basis.shape[1] ** -0.5
    weights = torch.empty(model.width, basis.shape[1] + 1).uniform_(-bound, bound).to(basis)
    first.get_parameter("bias").copy_(weights[:, -1])
    first.get_parameter("weight").copy_(weights[:, :-1] @ basis.T)
    if model.ring is not None:
        first.get_parameter("weight")[:, -2 * len(model.ring.shape) :] = 0
