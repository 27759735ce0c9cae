"""The constants of Theorem 3.1 and Prop. 3.25: how eps is spent, and what that costs.

docs/theory.md derives each line of the budget.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ._ranges import counting, non_negative, norm_exponent, one_of, positive
from .bumps import Bumps, ProductBumps, SimplexBumps
from .spaces import Cover, LipschitzSpace

MAX_CALLS = 4096
"""The default limit on the pairs (alpha_p, u_k) at which G is evaluated for one sample."""

MAX_SENSORS = 1024  # per function; a simplex vertex costs a sort of that length
MAX_PRODUCT_INPUTS = 20  # per network, whatever max_calls is: a million bumps at one input
SENSOR_SHARE = 0.9  # cost grows with the sensors, while a finer grid is free
GRID_SHARE = 0.3  # of what the sensors leave, for each of the three grids; the products get 0.1
ROUNDING_SHARE = 0.01
FLOAT_FLOOR = 1e-7  # the least eps, relative to the size of the problem's numbers


@dataclass(frozen=True)
class Plan:
    """Everything about a constructed network except G. Print it for the budget and the cost."""

    eps: float
    form: str
    alpha_cover: Cover
    u_cover: Cover
    V: LipschitzSpace
    branches: tuple[Bumps, ...]
    """(l, b) in the separable form, and (b,) in the concatenated form."""
    trunk: Bumps
    budget: dict[str, float]
    """A bound on each source of error."""

    @property
    def promised_error(self) -> float:
        """The bound on the sup error, at most eps. All but its allowance for rounding is proved."""
        return sum(self.budget.values())

    @property
    def bumps(self) -> str:
        return "product" if isinstance(self.trunk, ProductBumps) else "simplex"

    @property
    def worst_calls(self) -> int:
        """The most pairs (alpha_p, u_k) that one sample can need.

        With product bumps, constant inputs reach it, because all sensors meet a ramp together.
        """
        if self.bumps == "product":
            return 2 ** sum(branch.inputs for branch in self.branches)
        return math.prod(branch.inputs + 1 for branch in self.branches)

    @property
    def typical_calls(self) -> float:
        """The mean for sensor values that fall independently within their cells."""
        if self.bumps == "product":
            return (4 / 3) ** sum(branch.inputs for branch in self.branches)
        return self.worst_calls

    @property
    def log_theta_entries(self) -> float:
        return sum(family.log_size for family in (*self.branches, self.trunk))

    def __str__(self) -> str:
        names = ("l", "b", "tau")[-len(self.branches) - 1 :]
        families = zip(names, (*self.branches, self.trunk), strict=True)
        lines = [
            f"{self.form} network, {self.bumps} bumps, sup error <= {self.promised_error:.4g}",
            *(f"  {source:<14}{error:.3g}" for source, error in self.budget.items()),
            f"sensors: {self.alpha_cover.count} for alpha, {self.u_cover.count} for u",
            "networks: " + ", ".join(f"{f.nodes}^{f.inputs} {name}" for name, f in families),
            f"theta: 10^{self.log_theta_entries / math.log(10):.1f} entries, none stored",
            f"values of G per sample: typically {self.typical_calls:.0f}, "
            f"at worst {self.worst_calls} (constant inputs included)",
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class _Problem:
    """The arguments of `plan` other than eps, with both Lipschitz constants in the sup norm."""

    W: LipschitzSpace
    U: LipschitzSpace
    V: LipschitzSpace
    lipschitz_alpha: float
    lipschitz_u: float
    form: str
    bumps: str
    max_calls: int

    @property
    def one_sensor_errors(self) -> tuple[float, float]:
        """The sensor errors of alpha and u with one sensor each. k per axis divides them by k."""
        return (
            self.lipschitz_alpha * Cover(self.W, 1).error,
            self.lipschitz_u * Cover(self.U, 1).error,
        )

    @property
    def float_floor(self) -> float:
        inputs = self.lipschitz_alpha * self.W.bound + self.lipschitz_u * self.U.bound
        return FLOAT_FLOOR * (self.V.bound + self.V.lipschitz * self.V.radius + inputs)

    def covers(self, eps: float) -> tuple[Cover, Cover] | None:
        """The cheapest covers within the sensors' share of eps, or None if none fits the limits."""
        if eps < self.float_floor:
            return None
        alpha_error, u_error = self.one_sensor_errors
        k_alpha = np.arange(1.0, MAX_SENSORS + 1)
        left = SENSOR_SHARE * eps - alpha_error / k_alpha
        k_alpha, left = k_alpha[left > 0], left[left > 0]
        k_u = np.maximum(np.ceil(u_error / left), 1)
        with np.errstate(over="ignore"):  # an infinite count simply does not fit
            m, q = k_alpha**self.W.dim, k_u**self.U.dim
            separable = self.form == "separable"
            fits = np.maximum(m, q) <= MAX_SENSORS
            if self.bumps == "product":
                calls = np.maximum(2 ** (m + q), 2.0**self.V.dim)
                widest = np.maximum(m, q) if separable else m + q
                fits &= np.maximum(widest, self.V.dim) <= MAX_PRODUCT_INPUTS
            else:
                calls = (m + 1) * (q + 1) if separable else m + q + 1
        fits &= calls <= self.max_calls
        if not fits.any():
            return None
        best = np.lexsort((alpha_error / k_alpha + u_error / k_u, calls, ~fits))[0]
        return Cover(self.W, int(k_alpha[best])), Cover(self.U, int(k_u[best]))

    def refusal(self, eps: float) -> str:
        """Why eps does not fit, and the least eps of two digits that does."""
        start = math.floor(math.log10(max(eps, self.float_floor))) - 1
        stop = math.ceil(math.log10(max(2 * sum(self.one_sensor_errors), self.float_floor, eps)))
        ladder = (float(f"{n}e{power}") for power in range(start, stop + 1) for n in range(10, 100))
        fitting = next((value for value in ladder if self.covers(value)), None)
        if eps < self.float_floor:
            cause = "is finer than float64 can guarantee for these constants"
        else:
            per_axis = math.ceil(sum(self.one_sensor_errors) / (SENSOR_SHARE * eps))
            m, q = (
                per_axis**space.dim if error else 1
                for error, space in zip(self.one_sensor_errors, (self.W, self.U), strict=True)
            )
            cause = (
                f"needs about {m} sensors for alpha and {q} for u, which is past the limit "
                f"for {self.bumps} bumps (max_calls={self.max_calls} values of G per sample, "
                f"{MAX_PRODUCT_INPUTS if self.bumps == 'product' else MAX_SENSORS} sensors)"
            )
        remedy = "no eps fits; raise max_calls" if fitting is None else f"eps={fitting:g} would fit"
        return f"eps={eps:g} {cause}; {remedy}"

    def spend(self, eps: float, alpha_cover: Cover, u_cover: Cover) -> Plan:
        """Size the grids and the products from what the sensors leave of eps."""
        W, U, V = self.W, self.U, self.V
        budget = {
            "alpha sensors": self.lipschitz_alpha * alpha_cover.error,
            "u sensors": self.lipschitz_u * u_cover.error,
        }
        left = (1 - ROUNDING_SHARE) * eps - sum(budget.values())

        # Each grid's error with 2 nodes per axis. With N nodes it is N - 1 times smaller.
        reach = ProductBumps.reach if self.bumps == "product" else SimplexBumps.reach
        coarsest = {
            "alpha grid": self.lipschitz_alpha * reach * 2 * W.bound,
            "u grid": self.lipschitz_u * reach * 2 * U.bound,
            "x grid": V.lipschitz * V.radius,
        }
        # N is odd, so that zero is a node.
        P, H, N = (
            2 * max(1, math.ceil(error / (2 * GRID_SHARE * left))) + 1
            for error in coarsest.values()
        )
        alpha_box, u_box = (W.bound,) * alpha_cover.count, (U.bound,) * u_cover.count
        if self.form == "separable":
            grids = [(alpha_box, P), (u_box, H)]
        else:
            P = H = max(P, H)
            grids = [(alpha_box + u_box, H)]
        grids.append(((V.half_width,) * V.dim, N))
        for (source, error), nodes in zip(coarsest.items(), (P, H, N), strict=True):
            budget[source] = error / (nodes - 1)

        def product_error(families: list[Bumps]) -> float:
            return (V.bound + eps) * (math.prod(1 + family.defect for family in families) - 1)

        families: list[Bumps] = [SimplexBumps(*grid) for grid in grids]
        if self.bumps == "product":
            levels = 1
            families = [ProductBumps(*grid, levels) for grid in grids]
            while product_error(families) > (1 - 3 * GRID_SHARE) * left:
                levels += 1
                families = [ProductBumps(*grid, levels) for grid in grids]
        budget["products"] = product_error(families)
        budget["rounding"] = ROUNDING_SHARE * eps / 2  # half, so the float sum stays below eps
        *branches, trunk = families
        return Plan(eps, self.form, alpha_cover, u_cover, V, tuple(branches), trunk, budget)


def plan(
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
) -> Plan:
    """The sizes, error budget and cost of `construct` with the same arguments. It needs no G."""
    positive(eps=eps)
    non_negative(lipschitz_alpha=lipschitz_alpha, lipschitz_u=lipschitz_u)
    eps, lipschitz_alpha, lipschitz_u = float(eps), float(lipschitz_alpha), float(lipschitz_u)
    counting(max_calls=max_calls)
    one_of(("separable", "concatenated"), form=form)
    one_of(("auto", "product", "simplex"), bumps=bumps)
    if r is not None:
        r_alpha, r_u = r if isinstance(r, tuple | list) else (r, r)
        norm_exponent(r=r_alpha)
        norm_exponent(r=r_u)
        lipschitz_alpha = lipschitz_alpha * W.volume ** (1 / r_alpha)  # Eq. 24
        lipschitz_u = lipschitz_u * U.volume ** (1 / r_u)
    problem = _Problem(W, U, V, lipschitz_alpha, lipschitz_u, form, bumps, max_calls)
    for kind in ("product", "simplex") if bumps == "auto" else (bumps,):
        problem = replace(problem, bumps=kind)
        if covers := problem.covers(eps):
            return problem.spend(eps, *covers)
    raise ValueError(problem.refusal(eps))
