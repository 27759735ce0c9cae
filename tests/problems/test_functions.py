"""The distributions have the statistics they state, at any point."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mno_ext.problems import Box, GaussianField, Rescaled, Sines

SQUARE = Box([0, -1], [1, 1])
DISTRIBUTIONS = [
    Sines(dim=2, terms=3),
    GaussianField(SQUARE, length_scale=0.3),
    Rescaled(Sines(dim=2), on=SQUARE.grid(9, 11)),
]


def rng(seed=0):
    return np.random.default_rng(seed)


def test_box_is_uniform_with_independent_axes():
    box = Box.around([10, -1], 0.2)
    draws = box.draw(rng(), 20000)
    assert draws.amin(0).tolist() == pytest.approx([8, -1.2], abs=2e-3)
    assert draws.amax(0).tolist() == pytest.approx([12, -0.8], abs=2e-3)
    assert_close(
        ((draws - box.low) / box.width).T.cov() * 12, torch.eye(2).double(), atol=0.03, rtol=0
    )


def test_grids_put_the_last_axis_fastest():
    assert SQUARE.grid(2, 3).flatten(0, 1).tolist() == [[a, b] for a in (0, 1) for b in (-1, 0, 1)]
    assert Box(0, 2).grid(4, centres=True)[:, 0].tolist() == [0.25, 0.75, 1.25, 1.75]


def test_sines_have_distinct_frequencies_and_uniform_amplitudes():
    values = Sines(period=2).draw(rng(), 3000)(Box(0, 2).grid(32, centres=True))
    amplitude = torch.fft.rfft(values).abs() / 16
    present = amplitude > 1e-9
    assert (present.sum(1) == 2).all()
    assert present.double().mean(0).tolist() == pytest.approx([0] + [0.5] * 4 + [0] * 12, abs=0.03)
    quartiles = np.quantile(amplitude[present], [0.25, 0.5, 0.75, 1])
    assert quartiles == pytest.approx([0.25, 0.5, 0.75, 1], abs=0.02)


def test_sines_in_two_dimensions_use_each_direction_once():
    square = Box([0, 0], [1, 1]).grid(8, 8, centres=True).flatten(0, 1)
    values = Sines(dim=2, terms=4, max_frequency=1).draw(rng(), 5)(square)
    assert ((torch.fft.fft2(values.view(5, 8, 8)).abs() > 1e-9).sum((1, 2)) == 8).all()


@pytest.mark.parametrize(
    ("domain", "scale"),
    [(Box(0, 2), 1.0), (Box(5, 6), 0.02), (SQUARE, [0.3, 0.8]), (Box([0] * 3, [1] * 3), 1.0)],
)
def test_gaussian_field_has_the_stated_covariance(domain, scale):
    field = GaussianField(domain, length_scale=scale, std=3)
    points = torch.cat([domain.draw(rng(), 30), domain.low[None], domain.high[None]])
    # The field is linear in unit normal parameters, so the identity gives its exact covariance.
    modes = field.parameters(rng(), 1).shape[1]
    basis = field.evaluate(torch.eye(modes).double(), points)
    scaled = points / torch.tensor(scale, dtype=torch.float64)
    kernel = 9 * torch.exp(-(torch.cdist(scaled, scaled) ** 2) / 2)
    assert_close(basis.T @ basis, kernel, atol=1e-6, rtol=0)


def test_gaussian_field_draws_are_normal_and_can_be_periodic():
    field = GaussianField(Box(1, 4), length_scale=0.5, mean=2, std=3, periodic=True)
    left, right = field.draw(rng(), 20000)([[1.0], [4.0]]).T
    assert_close(left, right)
    assert [left.mean(), left.std()] == pytest.approx([2, 3], abs=0.06)
    assert (((left - 2) / 3) ** 4).mean() == pytest.approx(3, abs=0.2)


def test_rescaled_spans_its_range():
    on = SQUARE.grid(7, 5)
    field = Rescaled(GaussianField(SQUARE, length_scale=0.5), on=on, low=-2, high=3)
    values = field.draw(rng(), 6)(on.flatten(0, 1))
    assert values.amin(1).tolist() == pytest.approx([-2] * 6)
    assert values.amax(1).tolist() == pytest.approx([3] * 6)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_points_per_function_agree_with_a_loop(distribution):
    functions = distribution.draw(rng(), 5)
    points = SQUARE.draw(rng(1), 5 * 2001).view(5, 2001, 2)
    assert_close(functions(points), torch.cat([functions[i](points[i]) for i in range(5)]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(1, 0), "low <= high"),
        (lambda: Box(0, math.inf), "finite"),
        (lambda: Box([0, 0], [1]), "one number per axis"),
        (lambda: SQUARE.grid(4), "each of 2 axes"),
        (lambda: SQUARE.grid(10**6, 10**6), "limit"),
        (lambda: Sines(terms=5), "only 4 modes"),
        (lambda: Sines(dim=10**9), "limit"),
        (lambda: Sines(period=0), "period"),
        (lambda: GaussianField(SQUARE, length_scale=1e-320), "limit"),
        (lambda: GaussianField(SQUARE, length_scale=[1, 2, 3]), "1 or 2"),
        (lambda: GaussianField(SQUARE, length_scale=math.nan), "length_scale"),
        (lambda: Rescaled(Sines(), on=torch.zeros(3, 1)).draw(rng(), 1), "constant"),
        (lambda: Sines().draw(rng(), 3)(torch.zeros(3)), r"\(n, 1\)"),
        (lambda: Sines().draw(rng(), 3)(torch.zeros(2, 4, 1)), r"\(3, n, 1\)"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build()
