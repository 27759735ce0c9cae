"""Which inputs are found on the output's grid, and which axes are found periodic."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mno_ext as mno
from field_cases import heat, points, rough
from mno_ext.training.grids import find_grid


def layout(**arrays):
    data = mno.Dataset(**arrays)
    return find_grid(data, torch.arange(len(data)))


def on_nodes(found, rows):
    values = torch.as_tensor(rows)[:, found["columns"]]
    return (values if found["weights"] is None else values * found["weights"]).sum(-1).numpy()


@pytest.mark.parametrize("decay", [0.7, 2.0, 5.0])
def test_periodic_and_bounded_axes_are_told_apart(decay):
    u = rough(64, (16, 40), decay=decay)[:, :, :20].reshape(64, -1)
    found = layout(u=u, y=u**3, x=points(np.arange(16) / 8, np.arange(20.0)), u_shape=(16, 20))
    assert found["axes"] == (0, 1) and found["periodic"] == {0: pytest.approx(2.0)}


def test_a_repeated_end_point_is_one_node():
    u = rough(64, (32,))[:, [*range(32), 0]]
    found = layout(u=u, y=u, x=points(np.linspace(0, 3, 33)))
    assert found["periodic"] == {0: pytest.approx(3.0)} and len(found["nodes"][0]) == 32


@pytest.mark.parametrize("kind", ["walls", "mirrors", "pulses"])
def test_equal_or_quiet_ends_are_not_a_period(kind):
    x, k = np.linspace(0, 1, 64), np.arange(1, 7)[:, None]
    shapes = {
        "walls": np.sin(np.pi * k * x),
        "mirrors": np.cos(np.pi * k * x),
        "pulses": np.exp(-400 * (x - 0.3 - k / 20) ** 2),
    }
    u = np.random.default_rng(0).normal(size=(64, 6)) @ shapes[kind]
    assert layout(u=u, y=u, x=points(x))["periodic"] is None


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.permutations([0, 1, 2]), st.lists(st.booleans(), min_size=2, max_size=2), st.randoms())
def test_any_order_of_axes_sensors_and_points_gives_the_same_fields(order, flips, random):
    a, b = np.arange(8.0), np.arange(9.0) ** 2
    u = np.random.default_rng(0).normal(size=(4, 2, 8, 9))
    stored, sensors = u, {"a": a[None, :, None], "b": b[None, None]}
    for axis, name in ((1, "a"), (2, "b")):
        if flips[axis - 1]:
            stored, sensors[name] = np.flip(stored, axis + 1), np.flip(sensors[name], axis)
    stored = stored.transpose(0, *(1 + np.array(order)))
    sensors = {name: at.transpose(order) for name, at in sensors.items()}
    schema = mno.Schema(u=mno.Quantity("f", shape=stored.shape[1:], sensors=sensors), x=["a", "b"])
    x, rows = points(a, b)[random.sample(range(72), 72)], stored.reshape(4, -1)
    found = layout(u=rows, x=x, y=np.ones((4, 72)), schema=schema)
    np.testing.assert_array_equal(on_nodes(found, rows), u.reshape(4, 2, 72))


def test_fields_on_other_sensors_and_fewer_axes_reach_the_nodes():
    a, b, edges = np.arange(8) + 0.5, np.arange(10.0), np.arange(9.0)
    u, alpha = rough(4, (8, 10)).reshape(4, -1), np.arange(1.0, 5)[:, None] * edges
    schema = mno.Schema(
        alpha=mno.Quantity("k", sensors={"a": edges}),
        u=mno.Quantity("f", sensors={"a": a, "b": b}),
        x=["a", "b"],
    )
    found = layout(alpha=alpha, u=u, y=u, x=points(a, b), schema=schema)
    fields = on_nodes(found, np.hstack([alpha, u]))
    np.testing.assert_allclose(fields[:, 0], np.arange(1.0, 5)[:, None] * a.repeat(10))
    np.testing.assert_allclose(fields[:, 1], u)


def test_time_numbers_the_frames():
    data = heat(16, times=np.linspace(0, 1, 9))
    assert find_grid(data, torch.arange(16))["axes"] == (1,)


@pytest.mark.parametrize("frames", [8, 32])
@pytest.mark.parametrize("is_time_first", [True, False])
def test_an_input_is_not_laid_along_time(frames, is_time_first):
    u, a, t = rough(64, (32,)), np.arange(32.0), np.linspace(1, 2, frames)
    y = u[:, None] * t[:, None]
    x, y = (points(t, a), y) if is_time_first else (points(a, t), y.swapaxes(1, 2))
    assert layout(u=u, x=x, y=y.reshape(64, -1))["axes"] == (int(is_time_first),)


@pytest.mark.parametrize("kind", ["shuffled", "only x shuffled", "falling", "corner", "noise"])
def test_an_input_without_sensors_reaches_its_nodes(kind):
    rng, u = np.random.default_rng(0), rough(64, (8, 12)).reshape(64, -1)
    x = points(np.arange(8.0), np.arange(12.0))
    kept = {"falling": np.arange(96)[::-1], "corner": np.flatnonzero((x > 3).any(1))}
    kept = np.arange(96) if kind == "noise" else kept.get(kind, rng.permutation(96))
    given = u[:, kept] if kind in ("shuffled", "falling") else u
    found = layout(u=given, y=u[:, kept], x=(x + 1e-9 * rng.random(x.shape))[kept])
    np.testing.assert_array_equal(on_nodes(found, given)[:, 0], u)


@pytest.mark.parametrize("axis", [1, 2])
def test_flattened_channels_may_come_first_or_last(axis):
    fields = rough(128, (32,)).reshape(64, 2, 32)
    u = np.moveaxis(fields, 1, axis).reshape(64, -1)
    found = layout(u=u, y=fields.prod(1), x=np.arange(32.0))
    np.testing.assert_array_equal(on_nodes(found, u), fields)


@pytest.mark.parametrize(("stretch", "is_periodic"), [(0.0005, True), (0.002, False)])
def test_a_stretched_axis_gets_only_a_period_that_the_model_takes(stretch, is_periodic):
    u, x = rough(64, (32,)), np.arange(32) / 32
    found = layout(u=u, y=u, x=x + stretch * x**2)
    assert bool(mno.SpectralMNO(None, 32, 1, **found).periodic) == is_periodic


def test_scattered_points_have_no_grid():
    data = mno.Dataset(u=rough(8, (64,)), y=rough(8, (64,)), x=np.random.rand(64, 2))
    assert find_grid(data, torch.arange(8)) is None
    with pytest.raises(ValueError, match="needs an input on the grid of the output"):
        mno.fit(data, "spectral", steps=1)
