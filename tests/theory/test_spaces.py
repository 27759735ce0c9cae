import math

import pytest
import torch

from mno_ext import theory
from theory.cases import LINE, SQUARE, WIDE, hard_inputs


@pytest.mark.parametrize("space", [LINE, SQUARE, WIDE])
def test_samples_are_members_and_use_the_whole_slope(space):
    functions = space.sample(20, seed=3)
    assert space.contains(functions).all()
    tighter = theory.LipschitzSpace(space.dim, space.half_width, 0.9 * space.lipschitz, space.bound)
    assert not tighter.contains(functions).all()


def test_membership_rejects_steep_large_and_nan_functions():
    def functions(points):
        x = points[:, 0]
        return torch.stack([0.5 * x.abs(), 0.51 * x, 1.01 + 0 * x, math.nan * x])

    assert LINE.contains(functions).tolist() == [True, False, False, False]


@pytest.mark.parametrize("space", [LINE, SQUARE])
def test_cover_has_its_radius_and_is_the_coarsest(space):
    cover = space.cover(0.12)
    farthest = torch.cdist(space.grid(61), cover.sensors).amin(dim=1).max()
    assert farthest == pytest.approx(cover.radius)
    assert cover.radius <= 0.12 < theory.Cover(space, cover.per_axis - 1).radius


@pytest.mark.parametrize("per_axis", [1, 2, 5])
@pytest.mark.parametrize("space", [LINE, SQUARE, WIDE])
def test_lifting_interpolates_and_errs_by_at_most_l_delta(space, per_axis):
    cover, points = theory.Cover(space, per_axis), space.grid(71)
    rho = cover.partition(points)
    assert rho.min() >= 0
    assert (rho.sum(dim=1) - 1).abs().max() < 1e-14
    distance = (points[:, None] - cover.sensors).norm(dim=-1)
    assert (rho * distance).sum(dim=1).max() <= cover.radius + 1e-14

    functions = hard_inputs(cover, 9, seed=0)
    lifted = cover.lift(cover.project(functions))
    torch.testing.assert_close(cover.project(lifted), cover.project(functions))
    assert (lifted(points) - functions(points)).abs().max() == pytest.approx(cover.error)


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_product_norms_meet_assumption_3(p):
    a, b = torch.tensor([3.0, 0.0, 2.0, 1.0]), torch.tensor([4.0, 5.0, 0.0, 1.0])
    norm, larger = theory.product_norm(a, b, p), torch.maximum(a, b)
    assert (larger <= norm).all() and (norm <= 2 ** (1 / p) * larger).all()
    assert norm[1:3].tolist() == [5, 2]


@pytest.mark.parametrize(
    ("name", "value"), [("dim", 0), ("dim", 1.5), ("half_width", 0), ("bound", math.nan)]
)
def test_bad_constants_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        theory.LipschitzSpace(**{**vars(LINE), name: value})
