"""How `make test` shares the tests among processes."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# Their budget is wall-clock time.
SERIAL = {TESTS / "cli" / "test_burgers.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path in SERIAL:
            item.add_marker(pytest.mark.serial)
        if config.pluginmanager.hasplugin("xdist"):
            # A file stays in one process, so that its fixtures are made once. So does all that
            # runs on the emulated GPU, because two builds of it would share one folder.
            group = "emulated" if "emulated" in item.name else str(item.path.relative_to(TESTS))
            item.add_marker(pytest.mark.xdist_group(group))
