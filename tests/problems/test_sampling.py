"""The hierarchy of Def. 2.5, on an operator whose outputs can be recomputed from the record."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mno_ext.problems import Box, GaussianField, Problem, Sines, sample, sampling

SQUARE = Box([0, 0], [1, 2])
SENSORS = Box(0, 1).grid(5, centres=True)


def linear(alpha, u, x):
    return alpha[:, :1] * x[..., 0] + u(SENSORS)[:, 2:3] * x[..., 1] + alpha[:, 1:]


PROBLEM = Problem(
    operator=linear,
    domain=SQUARE,
    alpha=Box([1, 3], [2, 4]),
    ood_alpha=Box([5, 7], [6, 8]),
    u=Sines(),
    u_sensors=SENSORS,
    grid=SQUARE.grid(2, 3),
)


def rows(data):
    return data.take(torch.arange(len(data)))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("n_x", [None, 7])
@pytest.mark.parametrize(("n_alpha", "n_u"), [(1, 1), (7, 7), (45, 7), (2, 131)])
def test_every_label_belongs_to_its_task_input_and_point(n_alpha, n_u, n_x, swap):
    data = sample(PROBLEM, n_alpha=n_alpha, n_u=n_u, n_x=n_x, swap=swap)
    alpha, u, x, y, _ = rows(data)
    assert y.shape == (n_alpha * n_u, n_x or 6)
    assert_close(y, alpha[:, :1] * x[..., 0] + u[:, 2:3] * x[..., 1] + alpha[:, 1:])
    distinct = (len(alpha.unique(dim=0)), len(u.unique(dim=0)))
    assert distinct == ((n_alpha * n_u, n_u) if swap else (n_alpha, n_alpha * n_u))


def test_random_points_are_fresh_for_each_pair_and_fill_the_domain():
    x = sample(PROBLEM, n_alpha=20, n_u=10, n_x=30).x
    assert x.shape == (20, 10, 30, 2)
    flat = x.flatten(0, 2)
    assert len(flat.unique(dim=0)) == 6000
    assert [*flat.amin(0), *flat.amax(0)] == pytest.approx([0, 0, 1, 2], abs=0.01)


@pytest.mark.parametrize(
    ("options", "shape"), [({"n_x": (4, 5)}, (4, 5)), ({"n_x": 9, "points": "grid"}, (3, 3))]
)
def test_grid_points_are_shared(options, shape):
    x = sample(PROBLEM, n_alpha=2, n_u=2, **options).x
    assert torch.equal(x, SQUARE.grid(*shape).flatten(0, 1).float())


def test_noise_is_independent_and_changes_only_the_outputs():
    clean, noisy = (sample(PROBLEM, n_alpha=30, n_u=10, n_x=50, noise=s) for s in (0, 0.25))
    assert all(torch.equal(getattr(clean, n), getattr(noisy, n)) for n in ("alpha", "u", "x"))
    noise = noisy.y - clean.y
    assert [noise.mean(), noise.std()] == pytest.approx([0, 0.25], abs=0.006)
    assert noise.flatten(0, 1).mean(0).std() == pytest.approx(0.25 / 300**0.5, rel=0.3)


@pytest.mark.parametrize("swap", [False, True])
def test_the_seed_decides_the_data_whatever_the_batch_size(monkeypatch, swap):
    options = {"n_alpha": 6, "n_u": 5, "n_x": 4, "noise": 0.1, "seed": 3, "swap": swap}
    whole = sample(PROBLEM, **options).arrays()
    monkeypatch.setattr(sampling, "_BATCH_PAIRS", 3)
    assert_close(sample(PROBLEM, **options).arrays(), whole, atol=0, rtol=0)


def test_sweeps_keep_the_levels_above():
    small = sample(PROBLEM, n_alpha=3, n_u=4, n_x=5, noise=0.1)
    more_tasks = sample(PROBLEM, n_alpha=50, n_u=4, n_x=5, noise=0.1)
    assert all(torch.equal(v[:3], small.arrays()[n]) for n, v in more_tasks.arrays().items())
    assert torch.equal(sample(PROBLEM, n_alpha=3, n_u=9, n_x=5).alpha, small.alpha)
    assert torch.equal(sample(PROBLEM, n_alpha=3, n_u=4, n_x=8).u, small.u)


def test_seeds_and_the_out_of_distribution_set_share_nothing():
    sets = [
        rows(sample(PROBLEM, n_alpha=10, n_u=1, n_x=3, seed=seed, out_of_distribution=ood))
        for seed in (0, 1, 2, 2**70)
        for ood in (False, True)
    ]
    for name in ("alpha", "u", "x"):
        assert len(torch.cat([getattr(s, name) for s in sets]).unique(dim=0)) == 80
    assert sets[0].alpha.max() <= 4 < sets[1].alpha.min()


def test_global_random_state_is_left_alone():
    before = torch.get_rng_state(), np.random.get_state()
    sample(PROBLEM, n_alpha=2, n_u=2, n_x=2, noise=1)
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_equal(np.random.get_state(), before[1])


def test_a_field_on_a_grid_with_channels_from_numpy_and_no_task():
    grid = SQUARE.grid(4, 6)
    problem = Problem(
        operator=lambda alpha, u, x: np.stack([u(x), 2 * u(x)], -1),
        domain=SQUARE,
        u=GaussianField(SQUARE, length_scale=0.5),
        u_sensors=grid.numpy(),
        grid=grid,
    )
    data = sample(problem, n_alpha=1, n_u=3, dtype=torch.float64)
    assert (data.alpha, data.u_shape, data.y.dtype) == (None, (4, 6), torch.float64)
    assert_close(data.y, torch.stack([data.u, 2 * data.u], -1))
    with pytest.raises(ValueError, match="n_alpha must be 1"):
        sample(problem, n_alpha=2, n_u=3)


def test_a_problem_without_an_input_function():
    problem = Problem(operator=lambda a, u, x: a * x[..., 0], domain=Box(0, 1), alpha=Box(1, 2))
    alpha, u, x, y, _ = rows(sample(problem, n_alpha=4, n_u=1, n_x=3))
    assert u is None
    assert_close(y, alpha * x[..., 0])


def test_an_operator_that_works_in_place_does_not_change_the_record():
    def careless(alpha, u, x):
        y = linear(alpha, u, x)
        alpha.zero_(), x.zero_()
        return y

    options = {"n_alpha": 2, "n_u": 150, "dtype": torch.float64}
    found = sample(replace(PROBLEM, operator=careless), **options)
    assert_close(found.arrays(), sample(PROBLEM, **options).arrays())


def test_batches_are_bounded_and_reported():
    done = []
    sample(PROBLEM, n_alpha=2, n_u=300, progress=done.append)
    assert sum(done) == 600
    assert max(done) <= 128


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_alpha": 0}, "n_alpha"),
        ({"n_u": 2.5}, "n_u"),
        ({"n_x": -1}, "n_x"),
        ({"points": "random"}, "n_x"),
        ({"points": "sobol"}, "points"),
        ({"points": "grid", "n_x": 10}, "use 9"),
        ({"noise": -1}, "noise"),
        ({"noise": float("nan")}, "noise"),
        ({"seed": -1}, "seed"),
        ({"seed": None}, "seed"),
        ({"dtype": torch.int32}, "dtype"),
        ({"n_alpha": np.int64(2**32), "n_u": np.int64(2**32)}, "limit of 1,000,000;"),
        ({"n_x": 10**12}, "limit of 1,000,000,000;"),
        ({"n_x": 10**400, "points": "grid"}, "limit"),
    ],
)
def test_bad_requests_are_refused_before_any_solve(options, message):
    problem = replace(PROBLEM, operator=lambda *_: pytest.fail("the operator ran"))
    with pytest.raises(ValueError, match=message):
        sample(problem, **{"n_alpha": 2, "n_u": 2, **options})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y.T, r"must return shape \(4, 6\)"),
        (lambda y: y[:1], r"got \(1, 6\)"),
        (lambda y: None, "tensor or an array"),
        (lambda y: y * 1j, "complex"),
        (lambda y: y * 1e60, "pair 0 is not finite"),
        (lambda y: y / torch.tensor([[1], [1], [0], [1]]), "pair 2 is not finite"),
    ],
)
def test_bad_outputs_are_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        sample(replace(PROBLEM, operator=lambda *a: spoil(linear(*a))), n_alpha=2, n_u=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"u_sensors": None}, "needs u_sensors"),
        ({"u_sensors": torch.zeros(5)}, "u_sensors must have shape"),
        ({"alpha_sensors": SENSORS}, "not a function"),
        ({"ood_alpha": Sines()}, "needs alpha_sensors"),
        ({"alpha": [0, 1]}, "must be a Box"),
        ({"grid": SENSORS}, "grid must have shape"),
    ],
)
def test_bad_problems_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(PROBLEM, **changes)
