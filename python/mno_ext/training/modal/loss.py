"""A modal model's mean squared error, from the coefficients of its modes alone."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from mno_ext import ops
from mno_ext.data import Dataset, Samples
from mno_ext.data.batches import Batches, BatchShape
from mno_ext.data.stream import StreamedBatches, needs_streaming
from mno_ext.data.subsets import bounded_part, random_part
from mno_ext.models import ModalMNO
from mno_ext.models.modal.model import ACTIVATION
from mno_ext.training.defaults import VALIDATION_SAMPLES
from mno_ext.training.loop import Trainer
from mno_ext.training.loss import EvenLoss
from mno_ext.training.modal.basis import pairs

# On the change of the last layer, relative to the mean square of a hidden unit. With much less,
# the weights would grow until they magnify the rounding of float32.
RIDGE = 1e-9
SOLVED_BATCHES = 64  # of streamed data


class ModalLoss(EvenLoss):
    """Its batches hold the network's inputs as u, and the coefficients as y. A model that is
    affine in u gets alpha apart, and batches of whole tasks.

    The modes are orthogonal, so this is the error at all points, less what the modes leave.
    A validation batch holds that remainder in a last column of y.
    """

    model: ModalMNO
    span: Tensor  # orthonormal columns in which the inputs lie; the first layer reads only those

    def batches(
        self, data: Dataset, samples: Tensor, shape: BatchShape, seed: int
    ) -> Batches | StreamedBatches:
        def stage(data: Dataset, samples: Tensor, seed: int) -> Batches:
            return self._staged(data, samples, shape, seed)

        if needs_streaming(data, samples):
            return StreamedBatches(data, samples, shape, stage, seed)
        return stage(data, samples, seed)

    def validation_batches(
        self, data: Dataset, samples: Tensor, shape: BatchShape, seed: int
    ) -> Batches:
        samples = bounded_part(data, random_part(samples, VALIDATION_SAMPLES))
        return self._staged(data, samples, shape, seed, whole=True)

    @torch.no_grad()
    def _staged(
        self, data: Dataset, samples: Tensor, shape: BatchShape, seed: int, whole: bool = False
    ) -> Batches:
        table, pieces = self.model.table.flatten(0, 1), []
        mean, modes = table[:, 0].contiguous(), table[:, 1:].contiguous()
        for rows, y in pairs(self.model, data, samples):
            found = y.sub_(mean) @ modes / len(mean)
            rest = [(y - found @ modes.T).square().mean(1, keepdim=True)] if whole else []
            pieces.append((rows.cpu(), torch.cat([found, *rest], 1).cpu()))
        rows, y = map(torch.cat, zip(*pieces, strict=True))
        columns, m = (
            torch.arange(y.shape[1]),
            0 if self.model.axes is None else self.model.alpha_dim,
        )
        return Batches(
            Dataset(
                alpha=rows[:, :m] if m else None, u=rows[:, m:], x=columns[:, None].float(), y=y
            ),
            torch.arange(len(y)),
            shape,
            lambda _, values: values,
            seed=seed,
            device=table.device,
            dtype=self.model.head.dtype,
            frames=columns[None],
        )

    def __call__(self, batch: Samples) -> Tensor:
        """The trunk's kernel is a fused network and loss, here with samples in place of points."""
        assert batch.u is not None and batch.y is not None
        first, *rest = self.model.weights()
        rows = batch.u if batch.alpha is None else batch.alpha
        found = ops.point_stage(
            rows.flatten(0, 1)[None] @ self.span,
            self.model.head.flatten(0, -2)[None, :, None],
            [first @ self.span, *rest],
            activation=ACTIVATION,
            target=batch.y.flatten(0, 1).T[None, ..., None] if batch.alpha is None else None,
        )
        if batch.alpha is not None:  # the layers ran once for each task
            matrices = found.view(self.model.modes, -1, len(rows)).permute(2, 1, 0).contiguous()
            found = mse_loss(self.model.factors(batch.u) @ matrices, batch.y)
        return found * self.model.modes

    @torch.no_grad()
    def on_validation(self, batches: Iterable[Samples]) -> float:
        losses = []
        for rows, y in map(_rows, batches):
            errors = (self.model.coefficients(rows) - y[:, :-1]).double()
            losses.append(errors.square().sum(1) + y[:, -1])
        return float(torch.cat(losses).mean())

    @torch.no_grad()
    def normal_equations(self, train: Batches | StreamedBatches) -> Tensor:
        """[H'H, H'Y] for the last hidden layer H and the coefficients Y."""
        streamed = (train.draw() for _ in range(SOLVED_BATCHES))
        total: Tensor | float = 0.0
        for rows, y in map(_rows, train.sweep() if isinstance(train, Batches) else streamed):
            hidden = self.model.hidden(rows).double()
            total = total + hidden.T @ torch.cat([hidden, y.double()], 1)
        return torch.as_tensor(total).cpu()


def _rows(batch: Samples) -> tuple[Tensor, Tensor]:
    assert batch.u is not None and batch.y is not None
    given = [each.expand(*batch.y.shape[:2], -1) for each in batch[:2] if each is not None]
    return torch.cat(given, 2).flatten(0, 1), batch.y.flatten(0, 1)


@torch.no_grad()
def solve_head(loss: ModalLoss, trainer: Trainer) -> None:
    """Replace the last layer by the least-squares one, if that does better on validation."""
    if loss.model.axes is not None:  # it would have about as many unknowns as there are tasks
        return
    head, both = loss.model.head, loss.normal_equations(trainer.train)
    gram, right = torch.stack(trainer.processes.gather(both)).sum(0).tensor_split([len(both)], 1)
    before, old, ridge = trainer.validation_loss(), head.clone(), RIDGE * gram.diagonal().mean()
    gram, right = gram + ridge * torch.eye(len(gram)), right + ridge * old.T.cpu()
    head.copy_(trainer.processes.lead(lambda: torch.linalg.solve_ex(gram, right).result.T))
    if not trainer.validation_loss() < before:
        head.copy_(old)
