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
