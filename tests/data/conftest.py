import os
from pathlib import Path

import pytest


@pytest.fixture
def public_data():
    if not os.environ.get("MNO_EXT_TEST_DATA"):
        pytest.skip("MNO_EXT_TEST_DATA is not set")
    return Path(os.environ["MNO_EXT_TEST_DATA"])
