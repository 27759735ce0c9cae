"""Marks the tests that `make test` runs alone, after the others."""

from pathlib import Path

import pytest

# Their budget is wall-clock time.
SERIAL = {Path(__file__).parent / "cli" / "test_burgers.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path in SERIAL:
            item.add_marker(pytest.mark.serial)
