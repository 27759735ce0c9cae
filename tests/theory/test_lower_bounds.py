import math
from dataclasses import replace

import pytest
import torch

from mno_ext import theory
from theory.cases import LINE, SQUARE, WIDE, constants

CUBES = [
    theory.Cube(LINE, eta=2.1),
    theory.Cube(WIDE, eta=5, r=1),
    theory.Cube(SQUARE, eta=1.6, r=3),
    theory.Cube(replace(LINE, bound=0.01), eta=3, r=math.inf),
]


def unit(count, terms, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(count, terms, dtype=torch.float64, generator=generator)


def phi(x):
    return torch.cos(x[:, 0] / 2)


@pytest.mark.parametrize("cube", CUBES)
def test_the_cube_lies_in_the_lipschitz_class(cube):
    assert cube.space.contains(cube.sample(10)).all()
    long = replace(cube, terms=400)  # the corner y = 1 is the steepest member
    assert cube.space.contains(long.element(torch.ones(1, 400))).all()


def test_the_amplitude_is_sharp_in_one_dimension():
    corner = theory.Cube(LINE, eta=5).element(torch.ones(1, 32))
    assert not replace(LINE, lipschitz=0.49).contains(corner).any()


@pytest.mark.parametrize("cube", CUBES)
def test_the_basis_has_unit_norm_by_lemma_b_1(cube):
    points = theory.Cover(cube.space, 2003 if cube.space.dim == 1 else 101).sensors
    cell = (cube.space.volume / len(points)) ** (1 / cube.r)
    norms = cell * torch.linalg.vector_norm(cube.basis(points), ord=cube.r, dim=1)
    assert (norms - 1).abs().max() < 1e-3


@pytest.mark.parametrize("cube", CUBES)
def test_the_duals_are_biorthogonal_and_bounded(cube):
    torch.testing.assert_close(cube.duals(cube.basis), torch.eye(32, dtype=torch.float64))
    y = unit(5, 32)
    torch.testing.assert_close(cube.coordinates(cube.element(y)), y)
    signs = cube.duals(lambda points: cube.basis(points)[:2].sign())
    assert signs.abs().max() <= 1.03 * cube.dual_bound * cube.space.volume ** (1 / cube.r)
    assert (cube.frequencies.amax(dim=1).diff() >= 0).all()


def test_a_cube_needs_a_large_enough_exponent_and_coordinates_in_range():
    with pytest.raises(ValueError, match="eta must exceed"):
        theory.Cube(SQUARE, eta=1.5)
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        CUBES[0].element(unit(1, 32) + 1)


@pytest.mark.parametrize("factor", ["alpha", "u"])
def test_the_product_cube_keeps_its_coordinates_and_is_zero_in_the_other_factor(factor):
    product, y = theory.ProductCube(CUBES[0], factor), unit(4, 32)
    pair = product.element(y)
    torch.testing.assert_close(product.duals(*pair), y * CUBES[0].sides)
    other = pair[factor == "alpha"](SQUARE.grid(3))
    assert other.shape == (4, 9) and not other.any()
    assert all(LINE.contains(functions).all() for functions in product.sample(3))


def test_the_stand_in_hides_a_sign_in_every_cell():
    cube = CUBES[0]
    F = theory.StandInFunctional(cube)
    cells = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    y = torch.zeros(256, 32, dtype=torch.float64)
    y[:, F.blocks[3]] = 0.25 + cells.double() / 2
    torch.testing.assert_close(F(cube.element(y)) / F.heights[3], F.signs[3].double())
    assert abs(F.signs[3].sum()) < 64
    for k, height in enumerate(F.heights):  # polynomial in d = 2^k, against 2^d signs
        assert height >= F.heights[0] / 2 ** (k * (cube.eta + 1) + cube.eta)


def test_the_stand_in_keeps_its_lipschitz_constant():
    cube = theory.Cube(LINE, eta=2.1, terms=3)
    F, y = theory.StandInFunctional(cube, lipschitz=0.5), unit(400, 3)
    first, second = cube.element(y), cube.element(0.99 * y + 0.01 * unit(400, 3, seed=1))
    points = LINE.grid(201)
    slopes = (F(first) - F(second)).abs() / (first(points) - second(points)).abs().amax(dim=1)
    assert 0.1 < slopes.max() <= 0.5
    assert F(first).abs().max() <= F.bound


def test_the_rank_one_lift_returns_the_functional_and_meets_assumption_2():
    cube = CUBES[0]
    F, alpha, u = theory.StandInFunctional(cube, lipschitz=0.5), cube.sample(6), LINE.sample(6)
    G, x = theory.rank_one_lift(F, phi), LINE.grid(5)
    assert torch.equal(G(alpha, u, x)[:, 2], F(alpha))
    net = theory.construct(G, **constants(lipschitz_u=0), eps=0.01)
    assert (net(alpha(net.alpha_sensors), u(net.u_sensors), x) - G(alpha, u, x)).abs().max() <= 0.01


def test_the_symmetric_lift_uses_the_cube_with_the_smaller_exponent():
    line, square, x = CUBES[0], CUBES[2], LINE.grid(5)
    on_line, on_square = line.sample(6), square.sample(6)
    expected = torch.outer(theory.StandInFunctional(square)(on_square), phi(x))
    assert torch.equal(theory.symmetric_lift(line, square, phi)(on_line, on_square, x), expected)
    assert torch.equal(theory.symmetric_lift(square, line, phi)(on_square, on_line, x), expected)
