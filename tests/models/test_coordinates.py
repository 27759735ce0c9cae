"""Periodic axes, warped columns and remembered grids."""

import math
import os
from pathlib import Path

import pytest
import scipy.io
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mno_ext as mno
from mno_ext.models import Affine, Scaling, choose_knees, warp
from oracle import results, sample
from surrogate_cases import NAMES, build


def reloaded(model, folder):
    mno.save(model, folder / "model.safetensors")
    return mno.load(folder / "model.safetensors")


def assert_periodic(model, period):
    alpha, u, x = (t if t is None else t.double() for t in sample(model))
    y = model(alpha, u, x)
    for turns in (1, -3, 10**6):
        moved = model(alpha, u, x + torch.tensor([0, turns * period], dtype=x.dtype))
        torch.testing.assert_close(moved, y, rtol=0, atol=2e-5 * float(y.detach().abs().max()))
    half = model(alpha, u, x + torch.tensor([0, period / 2]))
    assert (half - y).abs().max() > 1e-2 * y.std()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(NAMES),
    period=st.floats(0.05, 50),
    features=st.integers(0, 3),
    scaled=st.booleans(),
    spread=st.sampled_from([None, 0, 2]),
)
def test_periodic_whatever_the_frequencies(name, period, features, scaled, spread):
    model = build(name, scaled, periodic={1: period}, fourier_features=features)
    if features and spread is not None:
        model.frequencies = spread * torch.randn_like(model.frequencies)
    assert_periodic(model, period)


def test_periodic_own_trunk():
    trunk = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 6))
    assert_periodic(build(trunk=trunk, periodic={1: 0.3}), 0.3)


def test_periodic_on_the_kernels_and_in_one_graph():
    model = build(periodic={1: 0.7}, knee=[0.1, 0])
    inputs, target = sample(model), torch.rand(2, 3, 37)
    with mno.backend("reference"):
        expected = results(model, inputs, target, None)
    with mno.backend("native"):
        found = results(model, inputs, target, None)
        loss = torch.compile(model, fullgraph=True, backend="eager")(*inputs, target=target)
    assert all((found[name] - t).norm() <= 1e-4 * t.norm() for name, t in expected.items())
    torch.testing.assert_close(loss.double(), found["loss"])


def test_fit_learns_across_the_seam(tmp_path):
    """The data covers 0.8 of a period of 5, on an offset."""

    def solution(u, x):
        return u * torch.sin(2 * math.pi * x[:, 1] / 5 + x[:, 0])

    torch.manual_seed(0)
    u, x = torch.rand(64, 1) + 1, torch.rand(128, 2) * torch.tensor([1, 4]) + torch.tensor([0, 100])
    small = {"ranks": (1, 4, 8), "width": 24, "depth": 2, "fourier_features": 0}
    data = mno.Dataset(u=u, x=x, y=solution(u, x))
    model = mno.fit(data, steps=200, progress=False, periodic={1: 5.0}, **small)
    model = reloaded(model, tmp_path)
    assert model.periodic == {1: 5.0}
    assert_periodic(model, 5.0)
    far = torch.rand(50, 2) * torch.tensor([1, 20])
    assert (model(None, u, far) - solution(u, far)).norm() < 0.1 * solution(u, far).norm()


@pytest.mark.parametrize("periodic", [{2: 1.0}, {-1: 1}, {0: 0}, {0: math.inf}, {0: "2"}, 2.0])
def test_bad_periods(periodic):
    with pytest.raises(ValueError, match="period"):
        build(periodic=periodic)


def test_what_cannot_be_warped():
    with pytest.raises(ValueError, match="axis 1 of x is periodic"):
        build(periodic={1: 1.0}, knee=[0, 0.1])
    with pytest.raises(ValueError, match="y cannot be warped"):
        Scaling(alpha=None, u=None, x=Affine(0, 1, 0, 1), y=Affine(0, 1, 0, 1, knee=1))


def test_only_columns_over_many_decades_get_a_knee():
    torch.manual_seed(0)
    uniform, decades = torch.rand(500).double(), torch.logspace(-9, -3, 500).double()
    plain = [uniform, torch.randn(500), 1e9 + uniform, 1e-12 * uniform, 0 * uniform, 10**uniform]
    plain += [
        torch.linspace(-1, 1, 500) + 1e-9,
        uniform.round(),
        uniform.where(uniform > 0.1, 1e-9),
    ]
    assert not choose_knees(torch.stack(plain, 1)).any()

    wide = torch.stack([decades, -decades, decades * (uniform - 0.5).sign(), decades - 1e-9], 1)
    knees = choose_knees(wide)
    warped = warp(wide, knees)
    assert (knees > 0).all() and warped.isfinite().all()
    assert (warped[:, 0] - decades.log()).std() < 1e-4
    assert warped.sort(0).values.diff(dim=0).max() < 1


def test_the_pressure_of_real_atmospheres_gets_a_knee_and_their_temperature_none():
    files = sorted(Path(os.environ.get("MNO_EXT_TEST_DATA", "none")).glob("ckdmip/*sw_fluxes*.nc"))
    if not files:
        pytest.skip("MNO_EXT_TEST_DATA holds no ckdmip file")
    arrays = scipy.io.netcdf_file(files[0], mmap=False).variables
    columns = [
        arrays[name].data.astype(float).ravel() for name in ("pressure_hl", "temperature_hl")
    ]
    knees = choose_knees(torch.stack(list(map(torch.from_numpy, columns)), 1))
    assert 0 < knees[0] < 1 and knees[1] == 0


def test_a_warp_is_inverted_and_saved(tmp_path):
    affine = Affine([1.0, 2.0], [3.0, 1e-3], -1, 1, knee=[1e-8, 0])
    values = torch.tensor([[0, 1e3], [-1e-12, 5], [1e30, -2]], dtype=torch.float64)
    torch.testing.assert_close(
        affine.restore(affine.standardize(values)), values, atol=0, rtol=1e-9
    )
    model = build(knee=[1e-3, 0])
    inputs, loaded = sample(model), reloaded(model.float(), tmp_path)
    assert loaded.scaling.x.knee.tolist() == [1e-3, 0] and loaded.scaling.u.knee is None
    assert torch.equal(loaded(*inputs), model(*inputs))


def test_another_grid_with_as_many_values_is_refused(tmp_path):
    model = mno.SeparableMNO(2, 12, 1, width=4)
    alpha, u, y = torch.rand(9, 2), torch.rand(9, 12), torch.rand(9, 4)
    data = mno.Dataset(alpha=alpha, u=u, x=torch.rand(4), y=y, u_shape=(3, 4))
    mno.fit(data, model, steps=1, progress=False)
    for known in (reloaded(model, tmp_path), mno.SeparableMNO(2, 12, 1, width=4, u_shape=(3, 4))):
        for shape in (None, (3, 4)):
            mno.predict(known, mno.Dataset(alpha=alpha, u=u, x=data.x, u_shape=shape))
        with pytest.raises(ValueError, match=r"u has a grid of \(4, 3\).*\(3, 4\)"):
            mno.predict(known, mno.Dataset(alpha=alpha, u=u, x=data.x, u_shape=(4, 3)))
