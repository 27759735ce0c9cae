"""Marks the tests that `make test` runs alone, after the others, and finds the public data."""

import os
from pathlib import Path

import pytest

from named_cases import mno_shell  # noqa: F401

# Their budget is wall-clock time.
SERIAL = {Path(__file__).parent / "cli" / "test_burgers.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path in SERIAL:
            item.add_marker(pytest.mark.serial)


@pytest.fixture
def public_data():
    if not os.environ.get("MNO_EXT_TEST_DATA"):
        pytest.skip("MNO_EXT_TEST_DATA is not set")
    return Path(os.environ["MNO_EXT_TEST_DATA"])


@pytest.fixture
def any_model_will_do(monkeypatch):
    """For tests that train a step or two, after which `mno train` would report a failure."""
    monkeypatch.setattr("mno_ext.training.run.check_skill", lambda *_: True)
