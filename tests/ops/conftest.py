from unittest import mock

import pytest

from mno_ext.ops import crossover


@pytest.fixture(autouse=True, scope="module")
def few_points_are_fused():
    """The zoo's samples have so few points that "auto" would test plain torch against itself."""
    with mock.patch.object(crossover, "MIN_POINTS", 1):
        yield
