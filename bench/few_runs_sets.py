"""Small studies: standard test functions of engineering design, and fields with closed forms.

A function takes each parameter as a column (S, 1). It returns y as (S, 1) for a number or (S, J)
for a field, or a tuple of these for several channels.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import cos, exp, log, pi, sin, sqrt
from scipy.stats import qmc

import mno_ext as mno

TEST_RUNS = 400
LINE = np.linspace(0, 1, 48)


@dataclass(frozen=True)
class Study:
    """A range is (low, high), or (low, high, "log") if it is drawn evenly in its logarithm, or a
    list of labels. The function need not take every parameter."""

    function: Callable
    runs: int
    ranges: dict
    about: str
    x: np.ndarray | None = None
    noise: float = 0.0  # as a share of each channel's standard deviation between runs
    has_input: bool = False

    def data(self, runs: int, seed: int) -> tuple[mno.Dataset, np.ndarray]:
        """A Latin hypercube of runs, and their y without noise."""
        return self.at(qmc.LatinHypercube(len(self.ranges), seed=seed).random(runs), seed)

    def at(self, unit: np.ndarray, seed: int = 0) -> tuple[mno.Dataset, np.ndarray]:
        random, values, columns, quantities = np.random.default_rng(seed + 1), {}, [], []
        for (name, span), share in zip(self.ranges.items(), unit.T[..., None], strict=True):
            if isinstance(span, list):
                values[name] = (share * len(span)).astype(int)
                columns.append(values[name] == np.arange(len(span)))
            else:
                low, high, *is_log = span
                values[name] = low * (high / low) ** share if is_log else low + (high - low) * share
                columns.append(values[name])
            quantities.append(mno.Quantity(name, labels=span if isinstance(span, list) else ()))
        u = None
        if self.has_input:
            waves = np.arange(1, 7)[:, None]
            u = 1 + random.normal(size=(len(unit), 6)) @ (sin(pi * waves * LINE) / waves**2) / 2
        y = self.solve(values | {"u": u})
        noisy = y + self.noise * sqrt(y.var(0).mean(0)) * random.normal(size=y.shape)
        schema = mno.Schema(alpha=quantities)
        x = np.zeros((1, 1)) if self.x is None else self.x
        noisy = noisy[..., 0] if y.shape[-1] == 1 else noisy
        return mno.Dataset(alpha=np.hstack(columns) * 1.0, u=u, x=x, y=noisy, schema=schema), y

    def solve(self, values: dict) -> np.ndarray:
        """(S, J, C)"""
        y = self.function(*(values[name] for name in inspect.signature(self.function).parameters))
        return np.stack(y if isinstance(y, tuple) else [y], -1)


def borehole(rw, r, tu, hu, tl, hl, length, kw):
    ratio = log(r / rw)
    return (
        2 * pi * tu * (hu - hl) / (ratio * (1 + 2 * length * tu / (ratio * rw**2 * kw) + tu / tl))
    )


def piston(m, s, v0, k, p0, ta, t0):
    a = p0 * s + 19.62 * m - k * v0 / s
    v = s / (2 * k) * (sqrt(a**2 + 4 * k * p0 * v0 * ta / t0) - a)
    return 2 * pi * sqrt(m / (k + s**2 * p0 * v0 * ta / (t0 * v**2)))


def friedman(a, b, c, d, e):
    return 10 * sin(pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def fin(h, thickness, length, base, metal):
    """The temperature and the heat flux along a fin with an insulated tip."""
    k = np.array([45.0, 200.0, 390.0])[metal]
    m = sqrt(2 * h / (k * thickness))
    rest, scale = m * length * (1 - LINE), (base - 293) / np.cosh(m * length)
    return 293 + scale * np.cosh(rest), k * m * scale * np.sinh(rest)


def yielding(modulus, strength, hardening, strain):
    """The stress in a bar that is stretched past its elastic limit."""
    stretch = strain * LINE
    return np.minimum(modulus * stretch, strength + hardening * (stretch - strength / modulus))


def rod(conductivity, loss, u):
    """-k y'' + loss y = u, with y = 0 at both ends, by finite differences."""
    inner = np.eye(len(LINE) - 2)
    second = (2 * inner - np.eye(len(inner), k=1) - np.eye(len(inner), k=-1)) / LINE[1] ** 2
    matrix = conductivity[..., None] * second + loss[..., None] * inner
    return np.pad(np.linalg.solve(matrix, u[:, 1:-1, None])[..., 0], ((0, 0), (1, 1)))


def wing_weight(area, fuel, aspect, sweep, q, taper, chord, load, gross, paint):
    slant = cos(np.radians(sweep))
    shape = (aspect / slant**2) ** 0.6 * taper**0.04 * (100 * chord / slant) ** -0.3
    loads = fuel**0.0035 * q**0.006 * (load * gross) ** 0.49
    return 0.036 * area**0.758 * shape * loads + area * paint


def circuit(rb1, rb2, rf, rc1, rc2, beta):
    gain = beta * (rc2 + 9)
    terms = (12 * rb2 / (rb1 + rb2) + 0.74) * gain + 11.35 * rf + 0.74 * rf * gain / rc1
    return terms / (gain + rf)


def robot_arm(l1, l2, l3, l4, a2, a3, a4):
    return abs(l1 + exp(1j * a2) * (l2 + exp(1j * a3) * (l3 + exp(1j * a4) * l4)))


PLACES = np.stack(np.meshgrid([0.5, 1, 1.5, 2, 2.5], np.linspace(3, 60, 20), indexing="ij"), -1)
PLACES = PLACES.reshape(-1, 2)


def spill(mass, diffusion, place, delay):
    """The concentration in a channel after two spills; the second starts suddenly."""
    s, t = PLACES.T

    def plume(distance, age):
        return mass / sqrt(4 * pi * diffusion * age) * exp(-(distance**2) / (4 * diffusion * age))

    return plume(s, t) + (t > delay) * plume(s - place, np.maximum(t - delay, 1e-3))


def beam(load, span, stiffness, slope, support):
    """The sag and the bending moment under a linear load, with pinned, mixed or fixed ends."""
    powers = np.arange(6)

    def row(order, at):
        factors = np.prod([powers - each for each in range(order)] or [1 + 0 * powers], 0)
        return factors * np.asarray(at)[..., None] ** np.maximum(powers - order, 0)

    ends = [[row(0, 0), row(0, 1), row(a, 0), row(b, 1)] for a, b in ((2, 2), (1, 2), (1, 1))]
    matrix, leading = np.array(ends)[support[:, 0]], np.hstack([1 / 24 + 0 * slope, slope / 120])
    rest = np.linalg.solve(matrix[..., :4], -matrix[..., 4:] @ leading[..., None])[..., 0]
    terms = np.hstack([rest, leading]) * load * span**2
    return terms @ row(0, LINE).T * span**2 / stiffness, -terms @ row(2, LINE).T


def layer(peclet, decay, inlet):
    """y'' / peclet = y' + decay y, from y = inlet to y = 0 across a boundary layer."""
    fast, slow = (peclet * (1 + sign * sqrt(1 + 4 * decay / peclet)) / 2 for sign in (1, -1))
    return inlet * (exp(slow * LINE) - exp(slow + fast * (LINE - 1))) / (1 - exp(slow - fast))


# fmt: off
# The defaults were developed on these.
TUNING = {
    "borehole": Study(borehole, 60, dict(
        rw=(0.05, 0.15), r=(100, 50_000), tu=(63_070, 115_600), hu=(990, 1110), tl=(63.1, 116),
        hl=(700, 820), length=(1120, 1680), kw=(9855, 12_045)), "a number"),
    "piston": Study(piston, 100, dict(
        m=(30, 60), s=(0.005, 0.02), v0=(0.002, 0.01), k=(1000, 5000), p0=(9e4, 11e4),
        ta=(290, 296), t0=(340, 360)), "a number, 3% noise", noise=0.03),
    "friedman": Study(friedman, 80, dict.fromkeys("abcdefghij", (0, 1)),
        "a number, five idle parameters"),
    "fin": Study(fin, 60, dict(
        h=(5, 5000, "log"), thickness=(1e-3, 4e-3), length=(0.02, 0.06), base=(330, 400),
        metal=["steel", "aluminium", "copper"]), "two fields, a label, decades", LINE),
    "yielding": Study(yielding, 30, dict(
        modulus=(70e3, 210e3), strength=(200, 500), hardening=(1e3, 2e4), strain=(4e-3, 1e-2)),
        "a field with a moving kink", LINE),
    "rod": Study(rod, 120, dict(conductivity=(0.02, 2, "log"), loss=(0, 5)),
        "a field, an input function", LINE, has_input=True),
}
# These were kept out of that work, and give the published figures.
HELD_OUT = {
    "wing": Study(wing_weight, 50, dict(
        area=(150, 200), fuel=(220, 300), aspect=(6, 10), sweep=(-10, 10), q=(16, 45),
        taper=(0.5, 1), chord=(0.08, 0.18), load=(2.5, 6), gross=(1700, 2500),
        paint=(0.025, 0.08)), "a number"),
    "circuit": Study(circuit, 40, dict(
        rb1=(50, 150), rb2=(25, 70), rf=(0.5, 3), rc1=(1.2, 2.5), rc2=(0.25, 1.2), beta=(50, 300),
        **dict.fromkeys("abc", (0, 1))), "a number, three idle parameters, 1% noise", noise=0.01),
    "arm": Study(robot_arm, 200,
        dict.fromkeys(["l1", "l2", "l3", "l4"], (0, 1))
        | dict.fromkeys(["a1", "a2", "a3", "a4"], (0, 2 * pi)), "a number with kinks"),
    "spill": Study(spill, 40, dict(
        mass=(7, 13), diffusion=(0.02, 0.12), place=(0.01, 3), delay=(30.01, 30.295)),
        "a field in space and time", PLACES),
    "beam": Study(beam, 75, dict(
        load=(1, 5), span=(2, 5), stiffness=(1e3, 1e5, "log"), slope=(-0.8, 1),
        support=["pinned", "mixed", "fixed"]), "two fields, a label, decades", LINE),
    "layer": Study(layer, 30, dict(peclet=(0.3, 300, "log"), decay=(0, 3), inlet=(1, 2)),
        "a field, decades, 2% noise", LINE, noise=0.02),
}
# fmt: on
STUDIES = TUNING | HELD_OUT
