"""Evaluation's memory must not grow with the data."""

import subprocess
import sys

import pytest

EVALUATE = """
import resource, torch, mno_ext as mno

def peak_after(count):
    data = mno.Dataset(u=u[:count], x=x, y=y[:count])
    mno.evaluate(model, data)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3

model = mno.SeparableMNO(None, 3, 1, (1, 4, 4), 8, 1)
u, x, y = torch.rand(12_000, 3), torch.rand(8192, 1), torch.rand(12_000, 8192)
print(-peak_after(1000) + peak_after(12_000))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss differs")
def test_twelve_times_the_samples_add_little_memory():
    """The outputs alone would take 360 MB more."""
    added = subprocess.run([sys.executable, "-c", EVALUATE], capture_output=True, check=True).stdout
    assert float(added) < 150
