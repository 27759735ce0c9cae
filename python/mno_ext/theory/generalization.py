"""Theorem 3.4: the size of the hypothesis class, its metric entropy, and the bound of Eq. 9.

Sample counts may be Python integers of any size, such as 10**1000.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

import scipy  # its slow subpackages load at their first use

from ._ranges import counting, non_negative, one_of, positive
from .rates import Rate, exp_or_inf, log_ratio


def _log_sum(logs: Iterable[float]) -> float:
    return float(scipy.special.logsumexp(list(logs)))


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


@dataclass(frozen=True)
class Family:
    """exp(log_count) networks of Def. 2.2, with L, K and kappa = exp(log_weight)."""

    log_count: float
    depth: float
    nonzeros: float
    log_weight: float


@dataclass(frozen=True)
class Architecture:
    """The sizes of a separable class: the families (l, b, tau), or (b, tau) if concatenated."""

    families: tuple[Family, ...]

    @property
    def log_theta_entries(self) -> float:
        return sum(family.log_count for family in self.families)

    @property
    def log_parameters(self) -> float:
        """The log of ||Theta||_0 + sum of count * K, as in Remarks 3.2 and 3.26, theta dense."""
        networks = (family.log_count + _log(family.nonzeros) for family in self.families)
        return _log_sum([self.log_theta_entries, *networks])


@dataclass(frozen=True)
class Constants:
    """The constants that Theorem 3.1 and Prop. 3.25 leave open. 1 is a convention, not a result."""

    C: float = 1.0
    """Scales N, the trunk's nodes per axis."""
    C_prime: float = 1.0
    """Scales H."""
    C_double_prime: float = 1.0
    """Scales P."""
    C_U: float = 1.0
    """The sensors of u cover at the radius C_U eps / 2."""
    C_W: float = 1.0
    """The same for alpha. Theorem 3.1 calls it C_zeta."""
    cover: float = 1.0
    """A cover at radius delta has cover * delta^-dim points."""
    depth: float = 1.0
    """Hidden in each L."""
    nonzeros: float = 1.0
    """Hidden in each K."""
    weight: float = 1.0
    """Hidden in each kappa."""

    def __post_init__(self) -> None:
        positive(**{field.name: getattr(self, field.name) for field in fields(self)})


def theorem_architecture(
    eps: float,
    *,
    d_W: int,
    d_U: int,
    d_V: int,
    form: str = "separable",
    constants: Constants | None = None,
) -> Architecture:
    """The classes F_1, F_2 and F_3 as Theorem 3.1 prints them, or those of Prop. 3.25.

    Theorem 3.4 uses the separable ones at eps / 2, for any eps; Theorem 3.1 asks for a small one.
    """
    positive(eps=eps)
    counting(d_W=d_W, d_U=d_U, d_V=d_V)
    one_of(("separable", "concatenated"), form=form)
    t, c = -math.log(eps), constants or Constants()

    def sensors(scale: float, dim: int) -> int:
        count = c.cover * exp_or_inf(dim * (t + math.log(2 / scale)))
        if count > 1e75:  # log T grows as the cube of the count, and must fit a float
            raise ValueError(f"eps={eps:g} is too small: it needs over 1e75 sensors")
        return max(1, math.ceil(round(count, 9)))

    def family(n: int, nodes_scale: float, halvings: int) -> Family:
        log_n, precision = math.log(n), t + halvings * math.log(2)
        layers = n**2 * (log_n + precision)
        return Family(
            log_count=n * max(0, math.log(nodes_scale) + log_n / 2 + t),
            depth=max(1, c.depth * layers),
            nonzeros=max(1, c.nonzeros * layers),
            log_weight=math.log(c.weight) + (n / 2 + 1) * log_n + (n + 1) * precision,
        )

    m, q = sensors(c.C_W, d_W), sensors(c.C_U, d_U)
    if form == "concatenated":
        return Architecture((family(m + q, 4 * c.C_prime, 2), family(d_V, 2 * c.C, 1)))
    return Architecture(
        (family(m, 2 * c.C_double_prime, 2), family(q, 8 * c.C_prime, 3), family(d_V, 4 * c.C, 2))
    )


def log_metric_entropy(
    architecture: Architecture, *, log_eta: float, constant: float = 1.0, T_constant: float = 1.0
) -> float:
    """log log N(eta): the log of Eq. 32, with T from Eq. 33, and their hidden constants.

    A kappa below 1 counts as 1, and a negative logarithm in Eq. 32 as 0.
    """
    positive(constant=constant, T_constant=T_constant)
    families = [(f, math.log(f.depth), max(0, f.log_weight)) for f in architecture.families]
    log_T = math.log(T_constant) + architecture.log_theta_entries
    log_T += _log_sum(log_L + (f.depth - 1) * log_kappa for f, log_L, log_kappa in families)
    bracket = [_log(log_T - log_eta)] + [
        _log(f.nonzeros) + _log(log_L + log_kappa + log_T - log_eta)
        for f, log_L, log_kappa in families
    ]
    return math.log(constant) + architecture.log_theta_entries + _log_sum(bracket)


@dataclass(frozen=True)
class GeneralizationBound(Rate):
    """The right side of Eq. 9, and the log of each of its five terms, in the paper's order."""

    log_terms: dict[str, float]


def _trivial(log: float, bound: float) -> str | None:
    if log < math.log(4) + 2 * math.log(bound):
        return None
    return f"any clipped network has a squared error of at most 4 bound^2 = {4 * bound**2:g}"


def generalization_bound(
    architecture: Architecture,
    *,
    eps: float,
    n_alpha: int,
    n_u: int,
    n_x: int,
    sigma: float,
    bound: float,
    eta: float | None = None,
    constant: float = 1.0,
    T_constant: float = 1.0,
) -> GeneralizationBound:
    """Eq. 9, for a clipped class of these sizes that holds a network within eps of G.

    It bounds the expected squared error of the exact minimizer of Def. 2.6, which no training run
    is known to reach.

    sigma is the noise level and `bound` is beta_V. The covering radius eta defaults to the
    theorem's 4 bound / n_alpha. The constants are those of `log_metric_entropy`.
    """
    counting(n_alpha=n_alpha, n_u=n_u, n_x=n_x)
    positive(eps=eps, bound=bound)
    non_negative(sigma=sigma)
    log_eta = math.log(4 * bound) - math.log(n_alpha)
    if eta is not None:
        positive(eta=eta)
        log_eta = math.log(eta)
    coarse, fine = (
        log_metric_entropy(architecture, log_eta=radius, constant=constant, T_constant=T_constant)
        for radius in (log_eta, log_eta - math.log(4 * bound))
    )
    entropy = _log_sum([coarse, math.log(math.log(2))])
    log_samples = math.log(n_alpha) + math.log(n_u) + math.log(n_x)
    log_terms = {
        "approximation": math.log(4) + 2 * math.log(eps),
        "cover": log_eta + math.log(8 * sigma + 6),
        "noise x cover": _log(8 * sigma) + log_eta + (entropy - log_samples) / 2,
        "noise": 2 * _log(4 * sigma) + entropy - log_samples,
        "tasks": math.log(112 / 3) + 2 * math.log(bound) + fine - math.log(n_alpha),
    }
    total = _log_sum(log_terms.values())
    return GeneralizationBound(total, _trivial(total, bound), log_terms)


def _log_sample_ratio(n: float, strategy: str) -> tuple[float, str | None]:
    positive(n=n)
    return log_ratio(_log(math.log(n)), strategy, "n")


def balanced_eps(
    n_alpha: float, *, d_W: int, d_U: int, constants: Constants | None = None
) -> float:
    """The eps at which Eq. 9 has Theorem 3.4's rate, for `theorem_architecture(eps / 2)`.

    The proof can afford d / (4 + 2d) * log n / log log n sensors on a domain of dimension d. It
    counts eps^-d of them, where the class has cover * (4 / (C eps))^d, with C_W or C_U for C. This
    is the least eps at which both true counts are affordable: four times the printed value under
    the default constants. At the printed value the bound grows with n.
    """
    counting(d_W=d_W, d_U=d_U)
    c, ratio = constants or Constants(), math.exp(_log_sample_ratio(n_alpha, "parallel")[0])
    return max(
        4 / scale * (d / (4 + 2 * d) * ratio / c.cover) ** (-1 / d)
        for scale, d in ((c.C_W, d_W), (c.C_U, d_U))
    )


def generalization_rate(
    n: float,
    *,
    d_W: int,
    d_U: int,
    strategy: str = "parallel",
    constant: float = 1.0,
    bound: float = 1.0,
) -> Rate:
    """The squared error constant * (log n / log log n)^(-2 / max(d_W, d_U)).

    n counts tasks in Theorem 3.4, input functions in Remark 3.5, and pairs in Remark 3.28.
    "nested" gives the earlier rate of Section 2.4. `bound` is beta_V. With the default constant
    this is a shape and no bound: Eq. 9 at `balanced_eps` is 2304 times larger for d = 1.
    """
    counting(d_W=d_W, d_U=d_U)
    positive(constant=constant, bound=bound)
    ratio, early = _log_sample_ratio(n, strategy)
    log = math.log(constant) - 2 * ratio / (d_W if strategy == "nested" else max(d_W, d_U))
    return Rate(log, _trivial(log, bound) or early)
