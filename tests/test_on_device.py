"""Runs the files of tests/on_device, in a process of their own, as the stand-in GPU requires."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the emulation needs Linux and GCC")
def test_on_a_gpu_or_its_stand_in():
    files = sorted(Path(__file__).with_name("on_device").glob("check_*.py"))
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *files]
    assert files and subprocess.run(command, check=False).returncode == 0
