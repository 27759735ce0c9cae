"""The solvers against closed forms, their order of convergence, and independent solutions."""

import math
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate
import scipy.io
import scipy.special
import torch
from torch.testing import assert_close

from mno_ext.problems import FAMILIES, PDE_FAMILIES, Box, GaussianField
from mno_ext.problems.families import (
    conservation,
    integral,
    klein_gordon,
    reaction_advection,
    variable_diffusion,
    variable_wave,
)

GRID = FAMILIES["conservation"].grid.flatten(0, 1)
# Corners, nodes of the grid, and points between its nodes.
POINTS = torch.cat(
    [
        Box([0, 0], [2, 2]).grid(2, 2).flatten(0, 1),
        GRID[::37],
        Box([0, 0], [2, 2]).draw(np.random.default_rng(0), 300),
    ]
)
T, X = POINTS.T


def row(*values):
    return torch.tensor([values], dtype=torch.float64)


def function(formula):
    """A batch of one function of one variable."""
    return lambda points: formula(points[:, 0])[None]


def error(found, truth):
    return ((found - truth).norm(dim=-1) / truth.norm(dim=-1)).max().item()


def draw(name, count, seed=0):
    family, rng = FAMILIES[name], np.random.default_rng(seed)
    return family.ood_alpha.draw(rng, count), family.u.draw(rng, count)


def test_conservation_matches_the_cole_hopf_solution():
    a1, a2, nu = 0.7, 1.3, 0.1 / math.pi

    def exact(t, x):
        height, phase = torch.exp(-nu * math.pi**2 * t), math.pi * (x - a1 * t)
        return 2 * nu * math.pi / a2 * height * phase.sin() / (1.1 + height * phase.cos())

    found = conservation.solve(row(a1, a2, 0, 0.1), function(lambda x: exact(0 * x, x)), POINTS)
    assert error(found, exact(T, X)) < 1e-5


def test_conservation_matches_raissis_burgers_shock():
    path = Path(os.environ.get("MNO_EXT_TEST_DATA", "")) / "raissi_pinns" / "burgers_shock.mat"
    if not path.exists():
        pytest.skip("set MNO_EXT_TEST_DATA to the folder of public data")
    file = {k: torch.tensor(v) for k, v in scipy.io.loadmat(path).items() if k[0] != "_"}
    points = torch.cartesian_prod(file["t"][:, 0], file["x"][:, 0])
    start = function(lambda x: -torch.sin(math.pi * x))
    found = conservation.solve(row(0, 1, 0, 0.01), start, points, cells=1024, steps=2000)
    assert error(found, file["usol"].T.flatten()) < 1e-5


def test_reaction_advection_matches_a_decaying_wave_and_bernoullis_equation():
    start = function(lambda x: 0.5 + 0.4 * torch.sin(3 * math.pi * x))
    found = reaction_advection.solve(row(0.01, 0.9, 0, 2, 2), start, POINTS)
    wave = torch.exp(-0.09 * math.pi**2 * T) * torch.sin(3 * math.pi * (X + 0.9 * T))
    assert error(found, 0.5 + 0.4 * wave) < 1e-5

    found = reaction_advection.solve(row(0, 0, 1.1, 1, 2.5), start, GRID)
    exact = (1 + (start(GRID[:, 1:]) ** -2.5 - 1) * torch.exp(-2.75 * GRID[:, 0])) ** -0.4
    assert error(found, exact) < 1e-6


def test_klein_gordon_matches_a_standing_wave_and_duffings_oscillator():
    start = function(lambda x: torch.sin(2 * math.pi * x))
    omega = math.sqrt((1.2 * 2 * math.pi) ** 2 + 0.9**2 * 1.2**4)
    found = klein_gordon.solve(row(1.2, 0.9, 0), start, POINTS)
    assert error(found, torch.cos(omega * T) * start(X[:, None])) < 1e-5

    found = klein_gordon.solve(row(1.2, 0.9, 1.1), function(torch.ones_like), POINTS)
    stiffness = 0.9**2 * 1.2**4 + 1.1
    cn = scipy.special.ellipj(math.sqrt(stiffness) * T.numpy(), 1.1 / (2 * stiffness))[1]
    assert error(found, torch.from_numpy(cn)) < 1e-6


def test_variable_wave_holds_each_speed_until_the_next_time():
    k, switch = 3 * math.pi, 2 * 21 / 63  # the first output time after 0.65
    speed = function(lambda t: (t < 0.65).double() * 0.8)
    found = variable_wave.solve(speed, function(lambda x: torch.sin(k * x)), GRID)
    t, x = GRID.T
    turn = 0.8 * k * t.clamp(max=switch)
    gain = turn.cos() - 0.8 * k * turn.sin() * (t - switch).clamp(min=0)
    assert error(found, gain * torch.sin(k * x)) < 1e-12


def test_variable_diffusion_matches_logistic_growth_and_a_legendre_mode():
    start = function(lambda x: 0.5 + 0.4 * torch.sin(math.pi * x))
    found = variable_diffusion.solve(function(torch.zeros_like), start, POINTS)
    assert error(found, 1 / (1 + (1 / start(X[:, None]) - 1) * torch.exp(-T))) < 1e-8

    # With a = c (1 - s^2), a tiny P_3(s) grows at the rate 1 - 12 c, and has a jump at x = 0.
    mode = function(lambda x: 1e-9 * (5 * (x - 1) ** 3 - 3 * (x - 1)))
    found = variable_diffusion.solve(function(lambda x: 0.01 * x * (2 - x)), mode, GRID)
    assert error(found, mode(GRID[:, 1:]) * torch.exp(0.88 * GRID[:, 0])) < 1e-7


def finite_difference_solution(name, alpha, u, cells):
    """The equation as printed, by central differences and SciPy's adaptive time steps."""
    h, line = 2 / cells, Box(0, 2)
    if name == "variable-diffusion":
        a = alpha(line.grid(cells + 1))[0, 1:].numpy()
    else:
        a = (alpha(line.grid(64)) if name == "variable-wave" else alpha)[0].numpy()

    def d1(v):
        return (np.roll(v, -1) - np.roll(v, 1)) / (2 * h)

    def d2(v):
        return (np.roll(v, -1) - 2 * v + np.roll(v, 1)) / h**2

    def slope(_, state, n):
        v, rate = state[:cells], state[cells:]
        if name == "conservation":
            return a[3] / np.pi * d2(v) - d1(a[0] * v + a[1] * v**2 / 2 + a[2] * v**3 / 3)
        if name == "reaction-advection":
            return a[0] * d2(v) + a[1] * d1(v) + a[2] * abs(v) ** a[3] * (1 - abs(v) ** a[4])
        if name == "variable-diffusion":
            flux = a * (np.roll(v, -1) - v) / h
            return (flux - np.roll(flux, 1)) / h + v * (1 - v)
        if name == "klein-gordon":
            return np.r_[rate, a[0] ** 2 * d2(v) - a[1] ** 2 * a[0] ** 4 * v - a[2] * v**3]
        return np.r_[rate, a[n] ** 2 * d2(v)]

    start = u(line.grid(cells, centres=True))[0].numpy()
    states = [np.r_[start, 0 * start] if name in ("klein-gordon", "variable-wave") else start]
    for n in range(63):
        run = scipy.integrate.solve_ivp(slope, (0, 2 / 63), states[-1], args=(n,), rtol=1e-6)
        states.append(run.y[:, -1])
    stride = cells // 128
    return torch.from_numpy(np.array(states)[:, stride // 2 : cells : stride].flatten())


@pytest.mark.parametrize("name", PDE_FAMILIES)
def test_full_equation_matches_finite_differences(name):
    alpha, u = draw(name, 1)
    found = FAMILIES[name].operator(alpha, u, GRID)
    coarse, fine = (finite_difference_solution(name, alpha, u, cells) for cells in (128, 384))
    assert error(found, (9 * fine - coarse) / 8) < 1e-4  # Richardson's extrapolation


@pytest.mark.parametrize(
    ("name", "steps", "order"),
    [
        ("conservation", 252, 4),
        ("reaction-advection", 63, 4),
        ("klein-gordon", 63, 4),
        ("variable-diffusion", 63, 2),
    ],
)
def test_order_of_convergence_in_time(name, steps, order):
    alpha, _ = draw(name, 1)
    u = function(lambda x: 0.5 + 0.4 * torch.sin(2 * math.pi * x))  # a power is rough at u = 0
    coarse, middle, fine = (
        FAMILIES[name].operator(alpha, u, GRID, steps=steps * factor) for factor in (1, 2, 4)
    )
    assert math.log2(error(coarse, middle) / error(middle, fine)) == pytest.approx(order, abs=0.3)


def test_convergence_in_space_is_faster_than_any_fixed_order():
    alpha, u = draw("conservation", 2)
    *runs, truth = (conservation.solve(alpha, u, GRID, cells=n) for n in (16, 32, 64, 256))
    first, second = -np.diff(np.log2([error(run, truth) for run in runs]))
    assert second > max(first, 4)


@pytest.mark.parametrize("name", PDE_FAMILIES)
def test_default_resolution_agrees_with_a_refined_run(name):
    solve, (alpha, u) = FAMILIES[name].operator, draw(name, 4)
    refined = solve(alpha, u, POINTS, cells=384, steps=756)
    assert error(solve(alpha, u, POINTS), refined) < 1e-4


def test_integral_family_matches_quadrature():
    alpha, u = draw("integral", 20)  # enough that some kernels and inputs share a frequency
    x = Box(0, 1).grid(7)
    nodes, weights = map(torch.from_numpy, scipy.special.roots_sh_legendre(40))
    s = nodes[:, None]
    exact = torch.stack([(alpha(end - end * s) * u(end * s)) @ weights * end for end in x], 1)
    assert_close(integral.solve(alpha, u, x), exact, atol=1e-12, rtol=0)


def test_solvers_refuse_what_they_cannot_solve():
    alpha, u = draw("variable-wave", 1)
    with pytest.raises(ValueError, match=r"times in \[0, 2\]"):
        variable_wave.solve(alpha, u, row(2.5, 1))
    with pytest.raises(ValueError, match="multiple of 63"):
        variable_wave.solve(alpha, u, GRID, steps=100)
    with pytest.raises(ValueError, match="negative"):
        variable_diffusion.solve(function(lambda x: x - 1), u, GRID)
    field = GaussianField(Box(0, 1), length_scale=1).draw(np.random.default_rng(0), 1)
    with pytest.raises(ValueError, match="Sines"):
        integral.solve(field, field, row(0.5))
