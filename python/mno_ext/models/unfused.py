"""The four models as plain torch operations whose batch and point counts can stay symbolic."""

import copy

import torch
from torch import Tensor, nn

from . import pipeline
from .pipeline import Factorized
from .surrogate import Surrogate

# The most non-zeros in a row of a sparse theta's table, and the most gathered at a time.
ROW, CHUNK = 32, 1 << 16


class _SparseSum(nn.Module):
    """sum_pk theta_pkl l_p b_k by gathers alone, since ONNX has no plain scatter-add.

    The non-zeros of each l fill short rows, padded with zeros. A second table lists each l's rows.
    """

    p: Tensor
    k: Tensor
    values: Tensor
    rows: Tensor

    def __init__(self, indices: Tensor, values: Tensor, rank: int) -> None:
        super().__init__()
        terms, order = indices[2].sort(stable=True)
        counts = terms.bincount(minlength=rank)
        width = max(1, min(ROW, -(-len(terms) // rank)))
        needed = -(-counts // width)
        first, blank = needed.cumsum(0) - needed, int(needed.sum())
        places = torch.arange(len(terms)) + (first * width - counts.cumsum(0) + counts)[terms]
        for name, entries in (("p", indices[0]), ("k", indices[1]), ("values", values)):
            table = entries.new_zeros((blank + 1) * width).index_copy(0, places, entries[order])
            self.register_buffer(name, table.view(-1, width))
        steps = torch.arange(max(1, int(needed.max())))
        self.register_buffer("rows", (first[:, None] + steps).where(steps < needed[:, None], blank))

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        def gather(features: Tensor, table: Tensor) -> Tensor:
            return features.index_select(1, table.flatten()).unflatten(1, table.shape)

        step = CHUNK // self.p.shape[1]
        chunks = [slice(start, start + step) for start in range(0, len(self.p), step)]
        sums = [
            (gather(left, self.p[rows]) * gather(right, self.k[rows]) * self.values[rows]).sum(-1)
            for rows in chunks
        ]
        return gather(torch.cat(sums, 1), self.rows).sum(-1)


class Unfused(Surrogate):
    """Equals `model`, in operations that ONNX has."""

    def __init__(self, model: Factorized) -> None:
        super().__init__(model.alpha_dim, model.u_dim, model.x_dim, model.channels, model.clip)
        self.model = model = copy.deepcopy(model)
        self.schema, self.scaling, self.sparse = model.schema, model.scaling, None
        self.training = model.training
        if model.pattern is not None:
            indices = model.pattern.indices
            ones = torch.ones(indices.shape[1], dtype=model._like().dtype)
            values = ones if model.theta is None else model.theta.detach()
            self.sparse = _SparseSum(indices, values, model.factors[2])
            model.pattern = model.theta = None  # or the program would hold them too

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        model, (p, h, n) = self.model, self.model.factors
        count = next(rows for rows in (alpha, u) if rows is not None).shape[0]
        x = pipeline.trunk_features(model, x, self._like().dtype)
        tau = model.trunk(x.flatten(0, 1)).to(x.dtype).unflatten(0, x.shape[:-1])
        tau = tau.unflatten(-1, (n, -1))  # (1 or B, J, N, C)

        def features(network: nn.Module | None, rows: Tensor | None) -> Tensor:
            if network is None or rows is None:
                return x.new_ones(count, 1)
            return network(rows.to(x.dtype)).to(x.dtype)

        alpha, u = model._branch_rows(alpha, u)
        left, right = features(model.alpha_branch, alpha), features(model.u_branch, u)
        if self.sparse is not None:
            weights = self.sparse(left, right)
        else:
            assert model.theta is not None
            pairs = (left[:, :, None] * right[:, None]).flatten(1)
            weights = pairs @ model.theta.view(p * h, n)
        if x.shape[0] == 1:
            return (weights @ tau[0].transpose(0, 1).flatten(1)).unflatten(1, (x.shape[1], -1))
        return (weights[:, None, :, None] * tau).sum(2)

    def _compute_dtype(self) -> torch.dtype:
        # A periodic coordinate is folded before it is rounded.
        return self._like().dtype if self.model.periodicity is None else torch.float64
