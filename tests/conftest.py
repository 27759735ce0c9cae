"""Keeps the fits in the tests short, and finds the public data."""

import os
import re
from pathlib import Path

import pytest

from mno_ext.training.options import Options
from named_cases import mno_shell  # noqa: F401

# These test how one network is trained and used, so in them the default model is the separable one.
ON_ONE_NETWORK = re.compile(
    r"training/test_(checkpoints|constraints|defaults|fit|fitted_uses|inputs|magnitudes|on_disk"
    r"|options|output_scales|physics|rehearsal|skill)|models/test_(coordinates|precision)"
    r"|analysis/test_(inversion_support|scaled_uses|studies|support|trained_on)"
    r"|cli/test_(commands|named_columns|safety)|data/test_(screening|streaming)|theory/test_classes"
)

# Further cases of what other tests check, left out to keep CI within 20 minutes on two cores.
SLOW = re.compile(
    r"test_of_many_kinds_of_data\[(12-10|10000-1|100-3)\]"
    r"|test_frames_on_a_bounded_grid_are_saved_and_exported\[.onnx\]"
    r"|test_it_is_exported\[(blend of new-|mean of fitted-.onnx)"
    r"|test_every_command_takes_it\[blend|test_inductor|test_onnx_of_a_sparse_model"
    r"|TestAccuracy::test_every_model\[(deeponet|mionet|blend)"
    r"|TestAccuracy::test_(masked_and_own_points\[True|data_on_disk)"
    r"|test_standardized_units_the_target_the_mask_and_the_clip\[None-mean"
    r"|test_ordinary_data_trains_as_on_a_linear_scale\[(vorticity|darcy)"
    r"|test_bad_runs_are_named_and_dropped\[(inf|0)\]|test_scaled_uses.py::test_export\[onnx"
    r"|test_a_program_carries_the_schema_and_can_take_its_names\[False-.onnx"
    r"|test_a_file_sorted_by_task_trains_in_bounded_reads_and_resumes\[False"
    r"|rollout/test_export.py::test_onnx_by_name_from_the_command"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.nodeid) and not os.environ.get("MNO_EXT_SLOW_TESTS"):
            item.add_marker(pytest.mark.skip(reason="MNO_EXT_SLOW_TESTS is not set"))


@pytest.fixture(autouse=True, scope="module")
def _one_network(request):
    with pytest.MonkeyPatch.context() as patch:
        if ON_ONE_NETWORK.fullmatch(f"{request.path.parent.name}/{request.path.stem}"):
            patch.setattr(
                Options, "narrow", lambda _, model: "separable" if model == "auto" else model
            )
        yield


@pytest.fixture
def public_data():
    if not os.environ.get("MNO_EXT_TEST_DATA"):
        pytest.skip("MNO_EXT_TEST_DATA is not set")
    return Path(os.environ["MNO_EXT_TEST_DATA"])


@pytest.fixture
def any_model_will_do(monkeypatch):
    """For tests that train a step or two, after which `mno train` would report a failure."""
    monkeypatch.setattr("mno_ext.training.run.check_skill", lambda *_: True)


@pytest.fixture(autouse=True)
def quick_kernel_baseline(monkeypatch):
    monkeypatch.setattr("mno_ext.analysis.report.baselines.KERNEL_SECONDS", 0.5)
