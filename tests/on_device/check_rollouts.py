"""Models that are trained with `--time`."""

import json

import numpy as np
import pytest

import mno_ext as mno
from rollout_cases import drifting, forced

QUICK = "--steps 4 --quiet --no-report"
CASES = {
    "state": (lambda **given: forced(12, **{"seconds": 1.5} | given), ""),
    "history": (
        lambda **given: forced(24, channels=1, **{"seconds": 1.5} | given),
        "--coverage 0.5",
    ),
    "kernel": (lambda **given: forced(6, **{"seconds": 1.5} | given), "--model kernel"),
    "field": (lambda **given: drifting(12, modes=6, nodes=16, **given), "--model spectral"),
    "modes": (lambda **given: drifting(12, modes=2, nodes=16, **given), "--model separable"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rollout_is_trained_and_run_for_longer(case, on_gpu, mno_shell):
    make, options = CASES[case]
    mno.save_data(make(), "data.npz")
    on_gpu(f"train data.npz --out run --time t {options} {QUICK}")
    longer = {"frames": 7} if case in ("field", "modes") else {"seconds": 2.0}
    mno.save_data(make(seed=1, **longer), "longer.npz")
    on_gpu("predict run longer.npz --out there.npz")
    mno_shell("predict run longer.npz --out here.npz")
    np.testing.assert_allclose(np.load("there.npz")["y"], np.load("here.npz")["y"], atol=1e-3)
    if case == "state":
        assert json.loads(on_gpu("evaluate run longer.npz --json"))["relative_l2"]["mean"] > 0
        mno.save_data(forced(1, 1.0), "readings.npz")
        on_gpu("invert run readings.npz --noise 0.1 --starts 1")
        on_gpu(f"train longer.npz --start run --out adapted {QUICK}")
