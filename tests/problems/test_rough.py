"""Rough fields against their covariance, and the three rough families against known solutions."""

import math

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mno_ext.problems import FAMILIES, ROUGH_FAMILIES, Box, Functions, RoughField, generate
from mno_ext.problems.families import darcy, rough_burgers, vorticity
from mno_ext.problems.families._torus import torus_grid

PI = math.pi
LINE, SQUARE = torus_grid(256, 1), torus_grid(48, 2).flatten(0, 1)


def tensor(*rows):
    return torch.tensor(rows, dtype=torch.float64)


def draw(name, count=1):
    return FAMILIES[name].u.draw(np.random.default_rng(0), count)


def error(found, truth):
    return float((found - truth).norm() / truth.norm())


def covariance(field, points):
    """Exact, since a field is linear in its independent normal parameters."""
    modes = field.parameters(np.random.default_rng(0), 1).shape[1]
    values = Functions(field, torch.eye(modes, dtype=torch.float64))(points)
    return values.T @ values


@pytest.mark.parametrize(
    ("name", "size", "tau", "power", "variance"),
    [("rough-burgers", 256, 15, 2, 0.25), ("vorticity", 32, 7, 2.5, 1)],
)
def test_periodic_fields_have_their_spectrum(name, size, tau, power, variance):
    field = FAMILIES[name].u
    found = covariance(field, torus_grid(size, field.dim).flatten(0, -2))
    assert_close(found.diagonal(), torch.full_like(found[0], variance))
    spectrum = np.fft.fftn(found[0].view([size] * field.dim).numpy(), norm="forward")
    k = np.stack(np.meshgrid(*[np.fft.fftfreq(size, 1 / size)] * field.dim))
    expected = (4 * PI**2 * (k**2).sum(0) + tau**2) ** -power * k.any(0) * (k > -size / 2).all(0)
    np.testing.assert_allclose(spectrum, variance * expected / expected.sum(), atol=1e-14)


def test_cosine_fields_have_their_spectrum():
    field = RoughField(dim=2, tau=3, power=2, max_frequency=7, std=2, periodic=False)
    found = covariance(field, Box([0, 0], [1, 1]).grid(8, 8, centres=True).flatten(0, 1))
    modes = scipy.fft.dctn(found.view(8, 8, 8, 8).numpy(), norm="ortho").reshape(64, 64) / 64
    expected = (PI**2 * (np.indices((8, 8)) ** 2).sum(0).ravel() + 9) ** -2
    expected[0] = 0
    np.testing.assert_allclose(modes, np.diag(4 * expected / expected.sum()), atol=1e-13)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 4), st.booleans())
def test_a_field_is_the_same_on_a_grid_as_point_by_point(sizes, top, periodic):
    dim, rng = len(sizes), np.random.default_rng(0)
    fields = RoughField(dim=dim, tau=2, power=2, max_frequency=top, periodic=periodic).draw(rng, 2)
    points = Box([0] * dim, [0.9] * dim).grid(*sizes).flatten(0, -2)
    points = points[rng.permutation(len(points))]
    assert_close(fields(points), fields(points.expand(2, -1, -1)))


def test_logarithmic_axes():
    box = Box([1e-3, -1], [10, 1], log=[True, False])
    assert_close(box.grid(5, 1)[:, 0], tensor([1e-3, 0], [1e-2, 0], [0.1, 0], [1, 0], [10, 0]))
    assert 0.08 < box.draw(np.random.default_rng(0), 4000)[:, 0].median() < 0.125
    with pytest.raises(ValueError, match="above zero"):
        Box(0, 1, log=True)
    with pytest.raises(ValueError, match="per axis"):
        Box([1, 1], [2, 2], log=[0])


def test_burgers_matches_cole_and_hopf():
    nu, c, u = 0.01, 0.3, draw("rough-burgers")
    modes = torch.fft.rfft(u(LINE)[0])
    modes[1:] /= 2j * PI * torch.arange(1, 129, dtype=torch.float64)
    potential = 4 * torch.fft.irfft(modes, 1024).repeat(5)
    source = torch.arange(-2048, 3072, dtype=torch.float64) / 1024
    x = Box(0, 1).draw(np.random.default_rng(1), 50)
    distance, t = x - c * 0.5 - source, 0.5
    weight = torch.softmax(-(potential + distance**2 / (2 * t)) / (2 * nu), 1)
    exact = (weight * distance / t).sum(1)
    assert error(rough_burgers.solve(tensor([nu, c]), u, x)[0], exact) < 1e-6


@pytest.mark.parametrize(
    ("name", "alpha", "points", "steps"),
    [("rough-burgers", [10**-2.3, 0.5], LINE, 100), ("vorticity", [10**-3.3, 0], SQUARE, 50)],
)
def test_steps_converge_at_fourth_order(name, alpha, points, steps):
    coarse, fine, truth = (
        FAMILIES[name].operator(tensor(alpha), draw(name), points, steps=factor * steps)
        for factor in (1, 2, 8)
    )
    assert error(coarse, truth) < 1e-4
    assert 10 < error(coarse, truth) / error(fine, truth) < 24


def test_vorticity_of_one_wavelength_only_decays():
    def waves(at):
        x, y = 2 * PI * at.T
        return (torch.sin(3 * x + 4 * y) + 2 * torch.cos(5 * y + 1))[None]

    x = Box([0, 0], [1, 1]).draw(np.random.default_rng(0), 30)
    decay = math.exp(-4 * (1e-3 * 100 * PI**2 + 0.1))
    assert_close(vorticity.solve(tensor([1e-3, 0.1]), waves, x), decay * waves(x))


def test_vorticity_is_carried_by_its_own_velocity():
    def start(at):  # v = (-sin(4 pi y) / (4 pi), sin(2 pi x) / (2 pi))
        return (torch.cos(2 * PI * at[:, 0]) + torch.cos(4 * PI * at[:, 1]))[None]

    later = vorticity.solve(tensor([0, 0]), start, SQUARE, steps=1, duration=1e-5)
    rate = 1.5 * torch.sin(2 * PI * SQUARE[:, 0]) * torch.sin(4 * PI * SQUARE[:, 1])
    assert error((later - start(SQUARE))[0] / 1e-5, rate) < 1e-4


def test_inviscid_flow_keeps_its_energy_and_enstrophy():
    u = draw("vorticity")
    start, end = u(SQUARE), vorticity.solve(tensor([0, 0]), u, SQUARE, steps=200)
    assert error(end, start) > 0.3
    k = torch.fft.fftfreq(48, 1 / 48)
    before, after = (torch.fft.fft2(w.view(48, 48)).abs() ** 2 for w in (start, end))
    for weight in (1, 1 / (k[:, None] ** 2 + k**2).clamp(min=1)):
        assert error((weight * after).sum(), (weight * before).sum()) < 1e-5


def test_darcy_converges_to_the_series_for_one_material():
    x, n = tensor([0.5, 0.5], [0.25, 0.75], [0, 0.3]), torch.arange(1, 600, 2).double()
    first, second = (torch.sin(PI * n * at[:, None]) / n for at in x.T)
    exact = 16 / PI**4 / 3 * ((first @ (1 / (n[:, None] ** 2 + n**2))) * second).sum(1)
    coarse, fine = (
        error(darcy.solve(None, lambda at: 3 + 0 * at.T[:1], x, nodes=nodes)[0], exact)
        for nodes in (41, 81)
    )
    assert fine < 2e-4 and coarse / fine == pytest.approx(4, rel=0.02)


def test_darcy_solves_the_five_point_equations():
    data = generate("darcy", inputs=2, seed=0, resolution=85)
    assert data.u.unique().tolist() == [3, 12]
    u, nodes = draw("darcy", 2), data.x.double().mul(84).round() / 84
    a, p = u(nodes).view(2, 85, 85), darcy.solve(None, u, nodes).view(2, 85, 85)
    flux_x = (a[:, 1:] + a[:, :-1]) / 2 * p.diff(dim=1)
    flux_y = (a[..., 1:] + a[..., :-1]) / 2 * p.diff(dim=2)
    source = -(84**2) * (flux_x.diff(dim=1)[..., 1:-1] + flux_y.diff(dim=2)[:, 1:-1])
    assert_close(source, torch.ones_like(source))
    assert max(p[:, [0, -1]].abs().max(), p[..., [0, -1]].abs().max()) < 1e-15


@pytest.mark.parametrize(
    ("name", "axis", "dim", "train", "test"),
    [
        ("rough-burgers", np.arange(128) / 128, 1, (100, 20), (20, 10)),
        ("vorticity", np.arange(32) / 32, 2, (100, 20), (20, 10)),
        ("darcy", np.arange(29) / 28, 2, (1, 1000), (1, 200)),
    ],
)
def test_grids_and_counts(name, axis, dim, train, test):
    data, family = generate(name, tasks=1, inputs=2, seed=0), ROUGH_FAMILIES[name]
    assert (family.counts(None, None), family.test) == (train, test)
    assert data.u_shape == (len(axis),) * dim and data.y.shape == (1, 2, len(axis) ** dim)
    points = np.stack(np.meshgrid(*[axis] * dim, indexing="ij"), -1).reshape(-1, dim)
    np.testing.assert_allclose(data.x, points, atol=1e-7)
    (field,) = data.schema.u
    assert list(field.sensors) == data.schema.columns("x")
    np.testing.assert_allclose([at.ravel() for at in field.sensors.values()], [axis] * dim)


def test_a_family_without_alpha_takes_its_count_either_way():
    sets = [generate("darcy", seed=0, **counts) for counts in ({"tasks": 2}, {"inputs": 2})]
    assert sets[0].alpha is None and sets[0].y.shape == (1, 2, 841)
    assert torch.equal(sets[0].y, sets[1].y)
    assert FAMILIES["darcy"].counts(3, 4) == (1, 12)


@pytest.mark.parametrize(
    ("name", "resolution", "kept"),
    [
        ("rough-burgers", 256, slice(0, None, 2)),
        ("vorticity", 96, slice(0, None, 3)),
        ("darcy", 57, slice(0, None, 2)),
        ("variable-wave", 384, slice(1, None, 3)),
    ],
)
def test_another_resolution_gives_the_same_samples(name, resolution, kept):
    usual = generate(name, tasks=2, inputs=2, seed=1)
    fine = generate(name, tasks=2, inputs=2, seed=1, resolution=resolution)
    assert fine.u_shape == (resolution,) * len(usual.u_shape)
    assert_close(fine.alpha, usual.alpha)
    for role in ("u", "y"):
        values = getattr(fine, role).view(-1, *fine.u_shape)[(..., *[kept] * len(fine.u_shape))]
        assert_close(values.flatten(), getattr(usual, role).flatten())


@pytest.mark.parametrize(("resolution", "cause"), [(1, "at least 2"), (10**6, "over the limit")])
def test_bad_resolutions(resolution, cause):
    with pytest.raises(ValueError, match=cause):
        generate("vorticity", seed=0, resolution=resolution)
