from unittest import mock

import pytest

from mno_ext.ops import crossover


@pytest.fixture(autouse=True, scope="module")
def small_calls_are_fused():
    """These tests' calls are so small that "auto" would test plain torch against itself."""
    with mock.patch.multiple(crossover, MIN_POINTS=1, MIN_MATMUL=0):
        yield
