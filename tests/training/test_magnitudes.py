"""Inputs and coordinates that are joined from parts, span decades, or sit on an offset."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.training import fit_with_history
from mno_ext.training.scaling import fit_scaling
from run_cases import TINY, decay, error

CKDMIP = "ckdmip/ckdmip_evaluation1_sw_fluxes_present_reduced.nc"
SENSORS = np.linspace(0, 1, 20)


def test_each_part_is_scaled_alone_and_only_true_decades_are_warped():
    rng = np.random.default_rng(0)
    level, centre = 10 ** rng.uniform(-6, 0, (300, 1)), rng.random((300, 1))
    parts = [
        300 + rng.normal(size=(300, 1)) * SENSORS,
        np.exp(-200 * (SENSORS - centre) ** 2),  # a bump, whose tails span 80 decades
        level * (1 + SENSORS),
        np.hstack([level, centre]),
    ]
    data = mno.Dataset(u=np.hstack(parts), u_parts=(20, 20, 20, 2), x=[0.0], y=centre)
    affine = fit_scaling(data, torch.arange(300)).u
    assert (affine.knee > 0).tolist() == [False] * 40 + [True] * 21 + [False]
    assert len(affine.scale.unique_consecutive()) == 5
    for part in affine.standardize(data.u).split([20, 20, 20, 1, 1], 1):
        assert float(part.square().mean()) == pytest.approx(1)
    assert affine.low.equal(data.u.amin(0)) and affine.high.equal(data.u.amax(0))


def test_a_task_and_a_coordinate_that_span_decades():
    def draw(seed, points):
        rng = np.random.default_rng(seed)
        alpha, u = 10 ** rng.uniform(-8, -2, (60, 1)), rng.uniform(1, 2, (60, 2, 1))
        x = np.geomspace(1e-9, 1, points)[:, None]
        return {"alpha": alpha, "u": u, "x": x, "y": u * np.tanh(np.log(x.T / alpha) / 5)[:, None]}

    data = mno.Dataset(**draw(0, 32))
    # Seeds give 0.03 to 0.04, and 0.3 without the warp.
    assert error(mno.fit(data, steps=200, **TINY), draw(1, 75)) < 0.08
    assert mno.fit(data, steps=1, periodic={0: 2.0}, **TINY).scaling.x.knee is None


def test_an_affine_branch_reads_u_unwarped():
    arrays = decay()
    arrays["u"] = 10 ** (6 * arrays["u"])
    scalings = [
        mno.fit(mno.Dataset(**arrays), steps=1, **TINY | {"depth": depth}).scaling
        for depth in (2, (2, 0, 2))
    ]
    assert scalings[0].u.knee is not None and scalings[1].u.knee is None


def test_a_coordinate_on_a_huge_offset():
    train, test = decay(), decay(points=50, seed=1)
    for arrays in (train, test):
        arrays["x"] = 1.7e9 + 1e-2 * arrays["x"]  # 10 ms of Unix time
    assert error(mno.fit(mno.Dataset(**train), steps=300, **TINY), test) < 0.01


def test_ckdmip(tmp_path):
    source = Path(os.environ.get("MNO_EXT_TEST_DATA", "missing"), CKDMIP)
    if not source.exists():
        pytest.skip("needs MNO_EXT_TEST_DATA")
    roles = (
        "--alpha mu0[task] --u temperature_hl[input,level] mole_fraction_fl[input,channel=:9,layer]"
        " --x pressure_hl[input,level]"
        " --y flux_up_sw[input,task,level] flux_dn_sw[input,task,level]"
    )
    assert main(["convert", str(source), *roles.split(), "--out", str(tmp_path / "d.npz")]) == 0
    data = mno.load_data(tmp_path / "d.npz")
    model, history = fit_with_history(data, steps=200, progress=False)
    assert model.scaling.x.knee > 0
    assert mno.evaluate(model, data, history.split.validation).relative_l2["mean"] < 0.03
