"""The paper's sum with kernel branches, which is a Gaussian process."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..scaling import Float64Buffers, warp
from ..surrogate import Surrogate
from .covariance import BLENDS, PER_COLUMN, PER_FACTOR, cholesky, gram, kernel, own_variance
from .trunk import MeshTrunk

# Bounds on the logarithm of a run's size, and on a standardized output with a logarithmic scale.
LARGEST_LOG = 60.0
_VALUES = 1 << 20  # in the kernels of one piece of a batch


def features(inputs: Tensor, reading: Tensor, axes: Tensor) -> Tensor:
    """(B, D) for standardized alpha and u side by side."""
    origin, knee, centre = reading.unbind()
    return (warp(inputs - origin, knee) - centre) @ axes


class Term(NamedTuple):
    """Where one kernel's part of theta belongs: the ends of ranges of channels and of modes."""

    first_channel: int
    last_channel: int
    first_mode: int
    last_mode: int


class Bank(Float64Buffers):
    """Kernels with the same factors, which are computed together."""

    settings: Tensor  # (G, P), as `covariance.Settings` reads them
    factors: Tensor  # (F, D + 2)
    variances: Tensor  # (G, C): each term's prior variance in each channel, times its weight

    def __init__(self, runs: int, columns: int, outputs: int, factors: int, terms: Any) -> None:
        super().__init__()
        self.terms = [Term(*each) for each in terms]
        size = PER_COLUMN * columns + PER_FACTOR * factors + 1
        shapes = {"settings": (len(terms), size), "factors": (factors, columns + BLENDS)}
        shapes["variances"] = (len(terms), outputs)
        for index, (c0, c1, m0, m1) in enumerate(self.terms):
            shapes[f"theta_{index}"] = (runs, (c1 - c0) * (m1 - m0))
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(shape, dtype=torch.float64))

    def forward(self, z: Tensor, centres: Tensor, total: Tensor) -> Tensor:
        """`total` (1 or B, C, 1 + N) with these kernels' terms added."""
        kernels = kernel(z, centres, self.settings, self.factors).unbind()
        for index, (c0, c1, m0, m1) in enumerate(self.terms):
            part = (kernels[index] @ getattr(self, f"theta_{index}")).view(-1, c1 - c0, m1 - m0)
            total = total + pad(part, (m0, total.shape[2] - m1, c0, total.shape[1] - c1))
        return total


class Branches(Float64Buffers):
    """From alpha and u to each channel's size and the coefficients of its modes."""

    runs: Tensor  # (n, m + q), physical
    reading: Tensor  # (3, m + q)
    axes: Tensor  # (m + q, D)
    centres: Tensor  # (n, D): the features of the runs
    mean: Tensor  # (C, 1 + N)

    def __init__(self, inputs: int, outputs: int, layout: Mapping[str, Any]) -> None:
        super().__init__()
        runs, columns = layout["runs"], layout["features"]
        shapes = {"runs": (runs, inputs), "reading": (3, inputs), "axes": (inputs, columns)}
        shapes |= {"centres": (runs, columns), "mean": (outputs, 1 + layout["modes"])}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(shape, dtype=torch.float64))
        self.banks: Any = nn.ModuleList(Bank(runs, columns, outputs, *b) for b in layout["banks"])
        self._factors: dict[tuple[int, int], Tensor] = {}  # kept by `posteriors`

    def forward(self, inputs: Tensor) -> Tensor:
        z = features(inputs, self.reading, self.axes)
        widest = max([len(bank.terms) * len(bank.factors) for bank in self.banks])
        step = max(16, _VALUES // (widest * len(self.centres)))
        pieces = []
        for piece in [z] if torch.compiler.is_compiling() else z.split(step):
            total = self.mean.expand(piece.shape[0], -1, -1)
            for bank in self.banks:
                total = bank(piece, self.centres, total)
            pieces.append(total)
        return torch.cat(pieces)

    def posteriors(self, inputs: Tensor, full: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each term's variances (C,), its noise, and its covariance (B, B) or the diagonal."""
        z = features(inputs, self.reading, self.axes)
        for number, bank in enumerate(self.banks):
            for index, vector in enumerate(bank.settings):
                if (number, index) not in self._factors:
                    matrix = gram(self.centres, self.centres, vector, bank.factors)
                    self._factors[number, index] = cholesky(matrix, vector[-1])
                across = pad(gram(self.centres, z, vector, bank.factors), (0, 1), value=1.0)
                factor = self._factors[number, index].to(z.device)
                solved = torch.linalg.solve_triangular(factor, across, upper=False)
                known, ones = solved[:, :-1], solved[:, -1]
                mean = (1 - ones @ known) / ones.norm()  # what the unknown mean adds
                if full:
                    left = gram(z, z, vector, bank.factors) - known.T @ known + mean.outer(mean)
                else:
                    left = (own_variance(z, vector) - known.square().sum(0) + mean**2).clamp(min=0)
                yield bank.variances[index], vector[-1].exp(), left

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._factors = {}


class KernelMNO(Surrogate):
    """sum_pn theta_pn k((alpha, u), (alpha_p, u_p)) tau_n(x), over the training runs p.

    tau are the principal components of the training outputs, and theta has a closed form. `fit`
    makes all of it, with `layout`, which holds the sizes. The model contains its training inputs,
    and computes in float64 whatever its dtype.
    """

    unit: Tensor  # carries the dtype of outputs

    def __init__(
        self,
        alpha_dim: int | None,
        u_dim: int | None,
        x_dim: int,
        channels: int | None = None,
        clip: float | None = None,
        layout: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(alpha_dim, u_dim, x_dim, channels, clip)
        self.layout = layout
        self.register_buffer("unit", torch.ones(()))
        if layout is not None:
            outputs = (channels or 1) + x_dim * layout["moving"]
            self.branches = Branches((alpha_dim or 0) + (u_dim or 0), outputs, layout)
            self.trunk = MeshTrunk(x_dim, outputs, layout)

    @property
    def runs(self) -> Tensor:
        """(n, m + q): the training runs' alpha and u, in physical units."""
        return self.branches.runs

    def split_inputs(self, rows: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The alpha and the u of rows like those of `runs`."""
        alpha, u = rows.tensor_split([self.alpha_dim or 0], -1)
        return alpha if self.alpha_dim else None, u if self.u_dim else None

    @torch.no_grad()
    def mesh(self, alpha: Tensor | None, u: Tensor | None) -> Tensor:
        """The physical points at which outputs are stored: (J, d), or (B, J, d) if they move."""
        assert self.scaling is not None
        if self.trunk.is_moving:
            coefficients = self.branches(self._standardized(alpha, u))[..., 1:]
            return self.scaling.x.restore(self.trunk.at_nodes(coefficients)[..., -self.x_dim :])
        is_known = self.points is not None and len(self.points) == len(self.trunk.nodes)
        return self.points if is_known else self.scaling.x.restore(self.trunk.nodes)  # type: ignore[return-value]

    def compute(self, alpha: Tensor | None, u: Tensor | None, x: Tensor) -> Tensor:
        inputs = self._joined(alpha, u)
        return self.decode(self.branches(inputs), x)

    def decode(self, coefficients: Tensor, x: Tensor) -> Tensor:
        """Standardized outputs (B, J, C) at standardized points (1 or B, J, d)."""
        count = self.channels or 1
        sizes = coefficients[:, None, :count, 0].clamp(-LARGEST_LOG, LARGEST_LOG).exp()
        y = self.trunk(coefficients[..., 1:], x) * sizes - self.trunk.offsets
        if self.scaling is None or (knee := self.scaling.y.knee) is None:
            return y
        bound = torch.where(knee > 0, LARGEST_LOG / self.scaling.y.scale, 1e300)
        return y.minimum(bound).maximum(-bound)

    @torch.no_grad()
    def spread(self, alpha: Tensor | None, u: Tensor | None) -> Tensor:
        """(B, C): the process's standard deviation for runs (B, m) and (B, q), noise included.

        It is the root mean square over the mesh, in standardized units of y, and not calibrated.
        """
        inputs, count = self._standardized(alpha, u), self.channels or 1
        total = inputs.new_zeros(len(inputs), count)
        for variances, noise, left in self.branches.posteriors(inputs, full=False):
            total += (left + noise)[:, None] * variances[:count]
        return total.sqrt() * self.branches(inputs)[:, :count, 0].clamp(max=LARGEST_LOG).exp()

    @torch.no_grad()
    def covariance(self, alpha: Tensor | None, u: Tensor | None) -> Tensor:
        """(B, B): that of these runs' errors without `noise`, summed over modes and channels."""
        inputs = self._standardized(alpha, u)
        total = inputs.new_zeros(len(inputs), len(inputs))
        for variances, _, left in self.branches.posteriors(inputs, full=True):
            total += left * variances[: self.channels or 1].sum()
        return total

    @property
    def noise(self) -> float:
        """The variance of the part of a run that no input explains, in units of `covariance`."""
        banks, count = self.branches.banks, self.channels or 1
        return sum(float(b.settings[:, -1].exp() @ b.variances[:, :count].sum(1)) for b in banks)

    def _standardized(self, alpha: Tensor | None, u: Tensor | None) -> Tensor:
        given = {"alpha": alpha, "u": u}
        for name, rows in given.items():
            if rows is not None and self.scaling is not None:
                given[name] = getattr(self.scaling, name).standardize(rows.to(self.unit.device))
        return self._joined(*given.values())

    def _joined(self, alpha: Tensor | None, u: Tensor | None) -> Tensor:
        if self.layout is None:
            raise ValueError("a KernelMNO is made of its training runs; call fit first")
        return torch.cat([each for each in (alpha, u) if each is not None], -1)

    def _compute_dtype(self) -> torch.dtype:
        return torch.float64
