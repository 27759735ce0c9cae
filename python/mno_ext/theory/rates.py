"""The paper's approximation rates and minimax envelopes, in logarithms.

Each constant that the paper hides is an argument. Its default of 1 is a convention, not a result.
"nested" is the earlier construction that the paper cites, and "parallel" is the paper's own.
"""

import math
import sys
from dataclasses import dataclass

import scipy  # its slow subpackages load at their first use

from ._ranges import counting, one_of, positive

STRATEGIES = ("nested", "parallel")
_LOG_FLOAT_MAX = math.log(sys.float_info.max)


def exp_or_inf(log: float) -> float:
    return math.exp(log) if log < _LOG_FLOAT_MAX else math.inf


def log_inverse(eps: float) -> float:
    """log(1 / eps), for the eps below 1 that the rates are about."""
    if not 0 < eps < 1:
        raise ValueError(f"eps must lie in (0, 1), got {eps!r}")
    return -math.log(eps)


@dataclass(frozen=True, order=True)
class Size:
    """A count of at least 1, held as log(log(count)), because even its logarithm can overflow."""

    log_log: float

    @classmethod
    def from_log(cls, log: float) -> "Size":
        return cls(math.log(log) if log > 0 else -math.inf)

    @classmethod
    def of(cls, count: "Size | float") -> "Size":
        """`count` itself, or the Size of a plain number."""
        if isinstance(count, Size):
            return count
        positive(count=count)
        return cls.from_log(math.log(count))

    @property
    def log(self) -> float:
        return exp_or_inf(self.log_log)

    def times(self, factor: float) -> "Size":
        return self if math.isinf(self.log) else Size.from_log(self.log + math.log(factor))

    def __str__(self) -> str:
        digits = self.log / math.log(10)
        if digits < 6:
            return f"{10**digits:.6g}"
        if digits < 1e6:
            return f"10^{digits:.1f}"
        return f"10^10^{(self.log_log - math.log(math.log(10))) / math.log(10):.4g}"


@dataclass(frozen=True)
class Rate:
    """A bound on an error. `vacuous` is None, or the reason why the bound says nothing."""

    log: float
    vacuous: str | None

    @property
    def value(self) -> float:
        return exp_or_inf(self.log)


def _tower(t: float, height: int, top: float, d: float) -> Size:
    """With t = log(1/eps): eps^-top, then eps^-(d eps^-top), and so on, `height` times."""
    log_log = math.log(top * t)
    for _ in range(height - 1):
        log_log = math.log(d * t) + exp_or_inf(log_log)
    if math.isinf(log_log):
        raise ValueError(f"eps={math.exp(-t):g} is too small: even log log of the count overflows")
    return Size(log_log)


def log_second_stage_accuracy(eps: float, gamma: float, *, strategy: str = "parallel") -> float:
    """Table 2: log of the accuracy that stage 2 needs when stage 1 has eps^-gamma terms."""
    one_of(STRATEGIES, strategy=strategy)
    positive(gamma=gamma)
    return -log_inverse(eps) * (1 + gamma if strategy == "nested" else 1)


def subnetwork_scalings(
    eps: float,
    *,
    d_W: int,
    d_U: int,
    d_V: int,
    strategy: str = "parallel",
    constant: float = 1.0,
    d: float = 1.0,
) -> dict[str, dict[str, Size]]:
    """Table 3, as table["l" | "b" | "tau"]["count" | "width" | "depth" | "nonzeros" | "weight"].

    `constant` multiplies each entry, and `d` each exponent that is itself a power of eps. The
    widths are the printed O(1), which no bump attains: it is at least as wide as its input.
    """
    one_of(STRATEGIES, strategy=strategy)
    counting(d_W=d_W, d_U=d_U, d_V=d_V)
    positive(constant=constant, d=d)
    t = log_inverse(eps)

    def tower(height: int, top: float) -> Size:
        return _tower(t, height, top, d)

    def row(count: Size, depth: Size, weight: Size) -> dict[str, Size]:
        width = Size.from_log(0)
        sizes = dict(count=count, width=width, depth=depth, nonzeros=depth, weight=weight)
        return {column: size.times(constant) for column, size in sizes.items()}

    if strategy == "nested":
        return {
            "l": row(tower(2, d_W), tower(1, d_W), tower(2, d_W)),
            "b": row(tower(3, d_W), tower(2, d_W), tower(3, d_W)),
            "tau": row(tower(2, d_W), tower(1, d_W), tower(2, d_W)),
        }
    return {
        "l": row(tower(2, d_W), tower(1, 2 * d_W), tower(2, d_W)),
        "b": row(tower(2, d_U), tower(1, 2 * d_U), tower(2, d_U)),
        "tau": row(tower(1, d_V), Size.from_log(math.log(t)), tower(1, 1 + d_V)),
    }


def parameter_count(
    eps: float,
    *,
    d_W: int,
    d_U: int,
    strategy: str = "parallel",
    constant: float = 1.0,
    d: float = 1.0,
) -> Size:
    """The paper's count of non-zeros for accuracy eps: constant * eps^-(d eps^-max(d_W, d_U)).

    That is Remarks 3.2 and 3.26 alike. The nested count of Section 2.3 is one exponential higher.
    The count suffices only for a large enough `d`; `theorem_architecture` needs more than d = 1.
    """
    one_of(STRATEGIES, strategy=strategy)
    counting(d_W=d_W, d_U=d_U)
    positive(constant=constant, d=d)
    height, top = (3, d_W) if strategy == "nested" else (2, max(d_W, d_U))
    return _tower(log_inverse(eps), height, top, d).times(constant)


def accuracy_for(
    count: Size | float,
    *,
    d_W: int,
    d_U: int,
    strategy: str = "parallel",
    constant: float = 1.0,
    d: float = 1.0,
) -> float:
    """The eps at which `parameter_count` equals `count`: its exact inverse."""
    one_of(STRATEGIES, strategy=strategy)
    counting(d_W=d_W, d_U=d_U)
    positive(constant=constant, d=d)
    target = Size.of(count).times(1 / constant).log_log
    if not math.isfinite(target):
        raise ValueError(f"count must be finite and above constant={constant:g}, got {count}")

    def excess(t: float) -> float:  # increasing in t = log(1/eps), and capped to stay finite
        top = d * t * exp_or_inf(d_W * t) if strategy == "nested" else max(d_W, d_U) * t
        return math.asinh(min(math.log(d * t) + top - target, sys.float_info.max))

    if excess(_LOG_FLOAT_MAX) < 0:
        raise ValueError(f"count={count} is too large: its eps is below the least float")
    return math.exp(-scipy.optimize.brentq(excess, 1e-100, _LOG_FLOAT_MAX, xtol=1e-15, maxiter=500))


def log_ratio(log_log: float, strategy: str, name: str) -> tuple[float, str | None]:
    """From log log n: the log of (log n / log log n), with one more log on each if nested.

    Also says when n is so small that the ratio still falls as n grows.
    """
    one_of(STRATEGIES, strategy=strategy)
    least, turning = ("e^e", "e^e^e = 3.8e6") if strategy == "nested" else ("e", "e^e = 15.2")
    below = math.log(log_log) if strategy == "nested" and log_log > 0 else log_log
    if not below > 0:
        raise ValueError(f"the {strategy} rate is defined only for {name} > {least}")
    early = f"the formula worsens as {name} grows, until {name} = {turning}" if below < 1 else None
    return below - math.log(below), early


def approximation_rate(
    count: Size | float,
    *,
    d_W: int,
    d_U: int,
    strategy: str = "parallel",
    constant: float = 1.0,
    bound: float = 1.0,
) -> Rate:
    """The asymptotic inverse in Remarks 3.2 and 3.26: (log N / log log N)^(-1 / max(d_W, d_U)).

    `bound` is beta_V, which is the error of the zero network.
    """
    counting(d_W=d_W, d_U=d_U)
    positive(constant=constant, bound=bound)
    ratio, vacuous = log_ratio(Size.of(count).log_log, strategy, "the count")
    log = math.log(constant) - ratio / (d_W if strategy == "nested" else max(d_W, d_U))
    if log >= math.log(bound):
        vacuous = f"the zero network already errs by at most bound={bound:g}"
    return Rate(log, vacuous)


def complexity_lower_bound(
    eps: float, *, eta: float, delta: float, r: int = 1, c: float = 1.0
) -> Size:
    """exp(c eps^(-1 / ((eta + 1 + delta) r))), of Theorem 3.8, Lemma 3.10 and Cor. 3.14.

    eta is the cube's exponent (the smaller one, if both inputs have a cube), and r the smoothness.
    """
    counting(r=r)
    positive(delta=delta, c=c)
    if not eta > 1:
        raise ValueError(f"eta must exceed 1, got {eta!r}")
    return Size(math.log(c) + log_inverse(eps) / ((eta + 1 + delta) * r))


@dataclass(frozen=True)
class Envelope:
    """Bounds on the minimax complexity. `vacuous` is None, or why they say nothing."""

    lower: Size
    upper: Size
    vacuous: str | None


def minimax_envelope(
    eps: float,
    *,
    d_W: int,
    d_U: int,
    eta: float,
    delta: float,
    c: float = 1.0,
    d: float = 1.0,
    lower_constant: float = 1.0,
    upper_constant: float = 1.0,
    eps_bar: float = 1.0,
) -> Envelope:
    """Eq. 16. Theorems 3.19 (separable) and 3.29 (concatenated) give this same envelope."""
    positive(lower_constant=lower_constant, eps_bar=eps_bar)
    upper = parameter_count(eps, d_W=d_W, d_U=d_U, constant=upper_constant, d=d)
    least = 1 + 1 / max(d_W, d_U)
    if not eta > least:
        raise ValueError(f"eta must exceed 1 + 1/max(d_W, d_U) = {least:g}, got {eta!r}")
    lower = complexity_lower_bound(eps, eta=eta, delta=delta, c=c).times(lower_constant)
    vacuous = None
    if eps > eps_bar:
        vacuous = f"the theorems hold only for eps <= eps_bar = {eps_bar:g}"
    elif lower > upper:
        vacuous = "the lower bound exceeds the upper, so these constants cannot hold at this eps"
    elif lower.log == 0:
        vacuous = "the lower bound asks for no more than one parameter"
    return Envelope(lower, upper, vacuous)
