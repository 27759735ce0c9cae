"""`fit` computes in the model's own dtype, whatever autocast is set to around it."""

import pytest
import torch

import mno_ext as mno
from field_cases import heat
from mno_ext.training.options import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_fit_under_autocast_gives_the_same_bits(name):
    data = heat(24, 16)
    wanted = mno.fit(data, name, steps=3, progress=False)
    with torch.autocast("cpu", torch.bfloat16):
        found = mno.fit(data, name, steps=3, progress=False)
        assert torch.is_autocast_enabled("cpu")
        assert mno.predict(found, data).isfinite().all()
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
