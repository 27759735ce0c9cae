"""Functions moved between sensors, against their closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mno_ext.data.interpolation import Unreachable, transfer

EVEN = np.linspace(0, 1, 32)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)


def smooth(points):
    """Three functions (3, q) at points (q, d)."""
    return np.stack([np.sin(k * np.pi * points + 0.3).prod(1) for k in (1, 2, 3)])


def grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def moved(values, given, wanted):
    return transfer(given, wanted, "xyz"[: given.shape[1]])(values)


@seeded
@given(st.lists(st.integers(16, 30), min_size=1, max_size=3), st.integers(0, 99))
def test_a_grid_in_any_order_is_interpolated_to_fourth_order(sizes, seed):
    rng = np.random.default_rng(seed)
    here = rng.permutation(grid(*(np.linspace(0, 1, n + rng.integers(1, 9)) for n in sizes)))
    there = rng.permutation(grid(*(np.linspace(0, 1, n) for n in sizes)))
    assert abs(moved(smooth(here), here, there) - smooth(there)).max() < 8e-3


@seeded
@given(st.integers(1, 3), st.integers(0, 99), st.booleans())
def test_sensors_among_the_given_ones_are_picked_exactly(axes, seed, on_grid):
    rng = np.random.default_rng(seed)
    here = grid(*[np.arange(8) / 8] * axes) if on_grid else rng.random((60, axes))
    values, order = rng.normal(size=(2, len(here))), rng.permutation(len(here))
    kept = (here * 4 % 1 == 0).all(1) if on_grid else np.arange(60) % 2 == 0
    rounded = here[order].astype("f4").astype(float)
    assert np.array_equal(moved(values[:, order], rounded, here[kept]), values[:, kept])


@pytest.mark.parametrize(
    "here", [(1 - np.cos(np.pi * EVEN)) / 2, (np.arange(32) + 0.5) / 32, np.arange(64) / 64]
)
def test_chebyshev_points_cell_centres_and_a_periodic_grid_reach_the_ends(here):
    found = moved(smooth(here[:, None]), here[:, None], EVEN[:, None])
    assert abs(found - smooth(EVEN[:, None])).max() < 4e-3


def test_scattered_sensors():
    rng = np.random.default_rng(0)
    edges = grid(*[np.linspace(0, 1, 12)] * 2)
    here, there = np.vstack([rng.random((900, 2)), edges]), rng.random((300, 2))
    assert abs(moved(smooth(here), here, there) - smooth(there)).max() < 0.02
    with pytest.raises(Unreachable, match="do not cover"):
        moved(smooth(here), here * [0.7, 1], there)
    with pytest.raises(Unreachable, match=r"do not (resolve|cover) the sensor at x = "):
        transfer(here[((here - 0.5) ** 2).sum(1) > 0.09], there, "xy")


def test_sensors_on_a_curve_and_a_grid_with_rounding():
    def ring(count):
        angle = np.linspace(0, 2 * np.pi, count, endpoint=False)
        return np.c_[np.cos(angle), np.sin(angle)] / 2 + 0.5

    here, there = ring(300), ring(64)
    assert abs(moved(smooth(here), here, there) - smooth(there)).max() < 0.01
    here, there = grid(np.linspace(0, 1, 200), EVEN), grid(*[np.linspace(0, 1, 15)] * 2)
    here = here + 1e-9 * np.random.default_rng(0).normal(size=here.shape)
    assert abs(moved(smooth(here), here, there) - smooth(there)).max() < 1e-3


def test_each_sample_must_be_resolved_whatever_the_others_hold():
    here = np.linspace(0, 1, 33)
    with pytest.raises(Unreachable, match="do not resolve its values"):
        moved(np.c_[[300, 350]] + np.sin(90 * here), here[:, None], EVEN[:, None])


def test_a_jump_does_not_ring_and_a_positive_function_stays_so():
    here = np.linspace(0, 1, 77)
    values = np.stack([np.where(here < 0.4, 3.0, 12.0), np.where(abs(here - 0.5) < 0.02, 1, 1e4)])
    found = moved(values, here[:, None], EVEN[:, None])
    assert found[0].min() >= 3 and found[0].max() <= 12 and found[1].min() > 0


@pytest.mark.parametrize(
    ("here", "message"),
    [
        (EVEN / 2, "do not cover x from 0 to 1: they lie from 0 to 0.5"),
        (EVEN[2:], "do not cover"),
        (np.linspace(0, 1, 16), "do not resolve x"),
        (np.delete(np.linspace(0, 1, 200), range(80, 110)), "do not resolve x: near 0.5"),
        (np.array([0.5]), "do not cover"),
    ],
)
def test_sensors_that_do_not_cover_or_resolve_are_refused(here, message):
    with pytest.raises(Unreachable, match=message):
        transfer(here[:, None], EVEN[:, None], "x")


def test_a_rough_function_is_not_guessed_between_its_sensors():
    noise = np.random.default_rng(0).normal(size=(20, 33))
    with pytest.raises(Unreachable, match="do not resolve its values along x"):
        moved(noise, np.linspace(0, 1, 33)[:, None], EVEN[:, None])
