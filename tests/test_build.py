"""What an install builds, on machines whose GPUs a stand-in for nvidia-smi lists."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NO_DRIVER = "echo NVIDIA-SMI has failed because it could not reach the driver; exit 9"


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def run(folder, *command):
    path = os.pathsep.join(map(str, [folder, Path(sys.executable).parent, os.environ["PATH"]]))
    return subprocess.check_output(command, cwd=folder, env={"PATH": path}, text=True)


@pytest.mark.parametrize(
    ("listing", "targets"),
    [
        (NO_DRIVER, "sm_80"),
        ("echo 8.6; echo 8.6", "sm_86"),
        ("echo 9.0; echo 7.5; echo 12.0", "sm_90;sm_120"),
        ("echo 7.5", "sm_80"),
        ("echo 10.0", "sm_80"),
    ],
    ids=["no GPU", "twins", "mixed", "too old for the kernels", "unknown to nvcc"],
)
def test_machine_code_is_for_the_gpus_that_are_present(tmp_path, listing, targets):
    program(tmp_path / "nvidia-smi", listing)
    program(tmp_path / "nvcc", "printf 'sm_%s\\n' 75 80 86 90 120")
    (tmp_path / "ask.cmake").write_text(
        "cmake_minimum_required(VERSION 3.24)\n"
        f'include("{ROOT}/csrc/cuda_targets.cmake")\n'
        "mno_cuda_targets(targets nvcc)\n"
        'message(STATUS "${targets}")\n'
    )
    assert run(tmp_path, "cmake", "-P", "ask.cmake") == f"-- {targets}\n"


def test_the_demo_builds_cuda_once_it_meets_a_gpu(tmp_path):
    for name in ("Makefile", "CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("csrc", "python", ".venv/bin"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("pip", "python", "mno"):
        program(tmp_path / ".venv/bin" / name, "echo $CMAKE_ARGS")

    def builds(listing, target):
        program(tmp_path / "nvidia-smi", listing)
        return run(tmp_path, "make", "--silent", target).split()

    assert builds(NO_DRIVER, "demo") == ["-DMNO_EXT_CUDA=OFF"]
    assert builds("echo GPU 0: NVIDIA A100", "demo") == ["-DMNO_EXT_CUDA=AUTO"]
    assert builds(NO_DRIVER, "demo") == []
    assert builds(NO_DRIVER, "develop") == ["-DMNO_EXT_CUDA=AUTO"]
