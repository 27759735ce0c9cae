"""The networks of Theorem 3.1 (Eq. 5) and Prop. 3.25 (Eq. 19), evaluated without storing theta."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..models import DeepONetC, SeparableMNO
from . import convert
from .budget import MAX_CALLS, Plan, plan
from .bumps import INPUT_TOLERANCE, Bumps, Index
from .spaces import Functions, LipschitzSpace, Operator

# G chooses its own quadrature, so its memory is bounded only through the size of each call.
FUNCTIONS_PER_CALL = 256
POINTS_PER_CALL = 256


@dataclass(frozen=True, repr=False)
class ConstructedNetwork:
    """sum theta_pkl l_p(alpha) b_k(u) tau_l(x) with theta_pkl = G[alpha_p][u_k](v_l).

    Make one with `construct`. In the concatenated form there is no l, and b_k reads both inputs.
    """

    G: Operator
    plan: Plan

    def __repr__(self) -> str:
        return str(self.plan)

    @property
    def alpha_sensors(self) -> Tensor:
        """The points (m, d_W) at which the network reads alpha."""
        return self.plan.alpha_cover.sensors

    @property
    def u_sensors(self) -> Tensor:
        """The points (q, d_U) at which the network reads u."""
        return self.plan.u_cover.sensors

    @property
    def l(self) -> Bumps:  # noqa: E743 (the paper's name)
        if self.plan.form != "separable":
            raise AttributeError("the concatenated form has no l: its b reads both alpha and u")
        return self.plan.branches[0]

    @property
    def b(self) -> Bumps:
        return self.plan.branches[-1]

    @property
    def tau(self) -> Bumps:
        return self.plan.trunk

    def theta(self, *indices: Index) -> float:
        """One entry: theta(p, k, l), or theta(k, l) in the concatenated form."""
        families = (*self.plan.branches, self.tau)
        if len(indices) != len(families):
            raise ValueError(f"theta has {len(families)} indices here, got {len(indices)}")
        *values, v = (f.centres(f.node(i))[None] for f, i in zip(families, indices, strict=True))
        return self.theta_block(torch.cat(values, dim=1), v).item()

    def to_model(self) -> SeparableMNO | DeepONetC:
        """The same network as a sparse model, whose branches and trunk are literal ReLU networks.

        It keeps the guarantee, in float64 where float32 would not. It stores only the entries of
        theta that members of W and U can reach and does not check its inputs, so its values at
        other inputs mean nothing. Only the network for a coarse eps is small enough to store.
        """
        return convert.to_model(self.plan, self.theta_block)

    def node_functions(self, values: Tensor) -> tuple[Functions, Functions]:
        """The functions alpha_p and u_k that take `values` (R, m + q) at the sensors."""
        m = self.plan.alpha_cover.count
        return self.plan.alpha_cover.lift(values[:, :m]), self.plan.u_cover.lift(values[:, m:])

    def theta_block(self, values: Tensor, points: Tensor) -> Tensor:
        """G (R, J) at the functions with sensor `values` (R, m + q), and at `points` (J, d)."""
        return torch.cat(
            [
                torch.cat([self._call(rows, v) for v in points.split(POINTS_PER_CALL)], dim=1)
                for rows in values.split(FUNCTIONS_PER_CALL)
            ]
        )

    def _call(self, values: Tensor, points: Tensor) -> Tensor:
        theta = torch.as_tensor(self.G(*self.node_functions(values), points), dtype=torch.float64)
        if theta.shape != (len(values), len(points)):
            raise ValueError(
                f"G must return shape (B, J) = {(len(values), len(points))}, "
                f"got {tuple(theta.shape)}"
            )
        largest = theta.abs().max().item()
        if not largest <= self.plan.V.bound + self.plan.eps:  # what the budget's products assume
            raise ValueError(
                f"G returned a value of size {largest:g}, but V.bound is {self.plan.V.bound:g}"
            )
        return theta

    @torch.no_grad()
    def __call__(self, alpha: Tensor, u: Tensor, x: Tensor) -> Tensor:
        """The network's values (..., J), in float64 on the CPU.

        alpha (..., m) and u (..., q) are values at the sensors, and their leading axes broadcast.
        x is (J, d), or (..., J, d) for points per sample.
        """
        alpha_cover, u_cover = self.plan.alpha_cover, self.plan.u_cover
        alpha = _inside("alpha", alpha, alpha_cover.count, alpha_cover.space.bound)
        u = _inside("u", u, u_cover.count, u_cover.space.bound)
        x = _inside("x", x, self.plan.V.dim, self.plan.V.half_width)
        batch = _batch_shape(alpha, u, x)
        z = torch.cat([t.expand(*batch, -1).reshape(-1, t.shape[-1]) for t in (alpha, u)], dim=1)
        y = z.new_zeros(len(z), x.shape[-2])
        if y.numel() and x.ndim == 2:
            y = self._at_shared_points(z, x)
        elif y.numel():
            for row, points in enumerate(x.expand(*batch, -1, -1).flatten(0, -3)):
                y[row] = self._at_shared_points(z[row, None], points)[0]
        return y.reshape(*batch, x.shape[-2])

    def _at_shared_points(self, z: Tensor, x: Tensor) -> Tensor:
        point, nodes, tau = self.tau.active(x)
        nodes, column = nodes.unique(dim=0, return_inverse=True)
        v = self.tau.centres(nodes)
        coefficients = z.new_zeros(len(z), len(v))
        for sample, values, weight in self._active_terms(z):
            coefficients.index_add_(0, sample, weight[:, None] * self.theta_block(values, v))
        return z.new_zeros(len(z), len(x)).index_add_(1, point, coefficients[:, column] * tau)

    def _active_terms(self, z: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Batches of the non-zero l_p b_k at z (S, m + q): sample, node coordinates, value."""
        branches = self.plan.branches
        inputs = z.split([branch.inputs for branch in branches], dim=1)
        counts = [branch.count(part) for branch, part in zip(branches, inputs, strict=True)]
        terms = torch.stack(counts).prod(dim=0)
        ends = terms.cumsum(0)
        total = int(ends[-1])
        for start in range(0, total, FUNCTIONS_PER_CALL):
            term = torch.arange(start, min(start + FUNCTIONS_PER_CALL, total))
            sample = torch.searchsorted(ends, term, right=True)
            which = term - (ends[sample] - terms[sample])
            centres, weight = [], z.new_ones(len(term))
            for branch, part, count in zip(branches, inputs, counts, strict=True):
                nodes, value = branch.pick(part[sample], which % count[sample])
                centres.append(branch.centres(nodes))
                weight, which = weight * value, which // count[sample]
            if (keep := weight > 0).any():
                yield sample[keep], torch.cat(centres, dim=1)[keep], weight[keep]


def _inside(name: str, values: Tensor, width: int, bound: float) -> Tensor:
    values = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    if values.ndim == 0 or values.shape[-1] != width:
        raise ValueError(f"{name} must have shape (..., {width}), got {tuple(values.shape)}")
    if not (values.abs() <= bound * (1 + INPUT_TOLERANCE)).all():
        raise ValueError(
            f"{name} reaches {values.abs().max():g}, outside [-{bound:g}, {bound:g}], "
            "where the network was built"
        )
    return values


def _batch_shape(alpha: Tensor, u: Tensor, x: Tensor) -> torch.Size:
    shapes = f"alpha {tuple(alpha.shape)}, u {tuple(u.shape)} and x {tuple(x.shape)}"
    if alpha.ndim != u.ndim:
        raise ValueError(
            f"alpha and u must have the same number of axes, got {shapes}; "
            "for one task per group of inputs, pass alpha[:, None]"
        )
    if x.ndim not in (2, alpha.ndim + 1):
        raise ValueError(f"x must be (J, d), or (..., J, d) with every leading axis, got {shapes}")
    try:
        return torch.broadcast_shapes(alpha.shape[:-1], u.shape[:-1], x.shape[:-2])
    except RuntimeError:
        raise ValueError(f"the leading axes do not broadcast: {shapes}") from None


def construct(
    G: Operator,
    *,
    W: LipschitzSpace,
    U: LipschitzSpace,
    V: LipschitzSpace,
    lipschitz_alpha: float,
    lipschitz_u: float,
    eps: float,
    r: float | tuple[float, float] | None = None,
    form: str = "separable",
    bumps: str = "auto",
    max_calls: int = MAX_CALLS,
) -> ConstructedNetwork:
    """A network within `eps` of G for every alpha in W, u in U and x, with no training.

    It shows Theorem 3.1 at work and is no surrogate: it calls G at every evaluation, usually at
    many pairs of functions for each sample. The result prints its error budget and that cost.

    Args:
        G: takes two batches of B functions and points (J, d), and returns (B, J) in float64.
        W, U, V: the spaces of alpha, of u and of the outputs (Assumption 1).
        lipschitz_alpha, lipschitz_u: how fast the sup norm of G can change with each input, over
            all continuous functions within W.bound and U.bound (Assumption 2).
        eps: the sup error to guarantee.
        r: the inputs' distance is in L^r, not the sup norm. A pair gives alpha's, then u's.
        form: "separable" (Theorem 3.1) or "concatenated" (Prop. 3.25).
        bumps: "product" (those that the paper cites), "simplex" (far fewer are active), or
            "auto", which takes the first of these that fits `max_calls`.
        max_calls: the most pairs of functions that G may be given for one sample, at any input.

    Raises:
        ValueError: if eps would pass the limit. The message names an eps that fits.
    """
    if not callable(G):
        raise ValueError(f"G must be a callable G(alpha, u, x), got {type(G).__name__}")
    sizes = plan(
        W=W,
        U=U,
        V=V,
        lipschitz_alpha=lipschitz_alpha,
        lipschitz_u=lipschitz_u,
        eps=eps,
        r=r,
        form=form,
        bumps=bumps,
        max_calls=max_calls,
    )
    logging.getLogger(__name__).info("%s", sizes)
    return ConstructedNetwork(G, sizes)
