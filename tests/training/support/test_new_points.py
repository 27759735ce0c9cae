"""Which query points are supported."""

import numpy as np
import pytest

from support_cases import knowing, marked

ALPHA = np.linspace(1, 2, 20)[:, None]


def grid(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def nodes(count):
    return np.linspace(0, 1, count)


def centres(count):
    return (np.arange(count) + 0.5) / count


def scattered(count, axes=2, seed=0):
    return np.random.default_rng(seed).random((count, axes))


def plate(points):
    return points[np.hypot(*(points - 0.5).T) > 0.3]


def is_marked(trained, x, **options):
    model = knowing({"alpha": ALPHA, "x": trained}, **options)
    return {0: False, 1: True}[marked(model, alpha=ALPHA, x=x)]


@pytest.mark.parametrize(
    "trained",
    [
        grid(nodes(5), nodes(64)),
        grid(nodes(3), nodes(3)),
        grid(centres(4), centres(16)),
        grid(np.arange(16) / 16, np.arange(16) / 16),
        grid(nodes(12) ** 3, (1 - np.cos(np.pi * nodes(9))) / 2),
        grid(np.delete(nodes(11), 4), nodes(8)),
        grid(nodes(5), nodes(64))[3:],
        np.c_[np.repeat(nodes(4), 50), scattered(200, 1)],
        *(scattered(count, seed=seed) for count in (40, 500, 50_000) for seed in range(3)),
        scattered(20 * 10).reshape(20, 10, 2),
    ],
)
def test_any_points_of_the_same_domain(trained):
    assert not is_marked(trained, np.r_[grid(nodes(101), nodes(101)), scattered(5000, seed=9)])
    assert is_marked(trained, [[0.5, 0.5], [0.5, 1.4]]) and is_marked(trained, [[-0.4, 0.5]])


@pytest.mark.parametrize(
    ("times", "inside", "between"),
    [
        ([0, 0.05, 0.1, 1], [0.02, 0.1, 1], [0.3, 0.5, 0.7]),
        ([0, 0.1, 0.2, 0.3, 0.7, 0.8, 0.9, 1], [0.25, 0.85], [0.5]),
        ([0, 0.05, 0.1, 0.15, 0.2, 0.6, 1], [0.12, 0.6], [0.4, 0.8]),
        ([0, 1], [0, 1], [0.5]),
        ([0.5], [0.5], [0.51]),
    ],
)
@pytest.mark.parametrize("form", ["grid", "alone", "own"])
def test_a_gap_between_snapshots(times, inside, between, form):
    def points(times):
        if form == "own":
            t = np.resize(times, (20, 40, 1))
            return np.concatenate([t, scattered(800, 1, len(times)).reshape(t.shape)], -1)
        return grid(times, nodes(32)) if form == "grid" else np.array(times, float)

    assert not is_marked(points(times), points(inside))
    assert all(is_marked(points(times), points([time])) for time in between)


@pytest.mark.parametrize("points", [grid(nodes(40), nodes(40)), scattered(5000)])
def test_a_hole_in_the_domain(points):
    assert not is_marked(plate(points), plate(grid(nodes(200), nodes(200))))
    assert is_marked(plate(points), [[0.5, 0.5]])


def test_the_missing_corner_of_a_solid():
    points = grid(*[nodes(16)] * 3)
    trained = points[points.min(1) < 0.5]
    assert not is_marked(trained, 0.45 * scattered(999, 3)) and is_marked(trained, [[0.9] * 3])


def test_an_axis_that_spans_decades():
    assert not is_marked(np.geomspace(1e-3, 1e3, 13), np.geomspace(1e-3, 1e3, 500))
    assert is_marked(np.geomspace(1e-3, 1e3, 13), [1e-5])


def test_any_place_along_a_periodic_axis():
    trained, periodic = grid(nodes(9), [0, 0.05, 0.1, 0.9]), {1: 1.0}
    assert not is_marked(trained, [[0.5, 0.5], [0.2, -7.3]], periodic=periodic)
    assert is_marked(trained, [[1.5, 0.05]], periodic=periodic)


def test_masked_points_neither_give_support_nor_need_it():
    x = nodes(21)
    early = np.broadcast_to(x <= 0.5, (20, 21))
    model = knowing({"alpha": ALPHA, "x": x, "mask": early})
    mask = early.copy()
    mask[:5, -1] = True
    assert marked(model, alpha=ALPHA, x=x, mask=mask) == 0.25
    padded = np.where(early, x, np.nan)[..., None]
    assert marked(model, alpha=ALPHA, x=padded, mask=early) == 0
