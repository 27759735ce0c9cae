"""The emulation's tensor-core instructions against CuTe's headers, from NVIDIA's own package."""

import importlib.metadata
import re
import shutil
import subprocess

import pytest

from emulation.harness import ROOT


@pytest.fixture
def headers():
    package = importlib.metadata.distribution("nvidia-cutlass")
    return package.locate_file("cutlass_library/source/include")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="CuTe includes the CUDA toolkit's headers")
def test_the_lanes_hold_what_cute_says(headers, tmp_path):
    sources = [ROOT / "tests" / "emulation" / name for name in ("lane_layouts.cpp", "machine.cpp")]
    program = tmp_path / "lane_layouts"
    # nvcc hands .cpp files to the host's compiler.
    options = ["-std=c++17", "--cudart=none", "-U_FORTIFY_SOURCE", f"-I{headers}"]
    subprocess.run(["nvcc", *options, *sources, "-o", program], check=True)
    assert subprocess.check_output(program, text=True).splitlines() == [
        "mma, tf32: 128 right, 0 wrong",
        "mma, bf16: 128 right, 0 wrong",
        "ldmatrix: 256 right, 0 wrong",
        "ldmatrix, transposed: 256 right, 0 wrong",
    ]


def test_the_kernels_issue_the_instructions_that_were_compared(headers):
    def instructions(text):  # the order of an ldmatrix's qualifiers is free
        found = re.findall(r'"((?:mma|ldmatrix)\.sync\S+) ', text)
        return {".".join(sorted(i.split("."))) if i.startswith("ld") else i for i in found}

    theirs = "".join(
        (headers / "cute" / "arch" / name).read_text() for name in ("mma_sm80.hpp", "copy_sm75.hpp")
    )
    compared = "SM80_16x8x8_F32TF32TF32F32_TN", "SM80_16x8x16_F32BF16BF16F32_TN"
    compared += "SM75_U32x4_LDSM_N", "SM75_U16x8_LDSM_T"
    bodies = [re.search(rf"^struct {name}\n.*?^}};", theirs, re.M | re.S)[0] for name in compared]
    ours = instructions((ROOT / "csrc" / "cuda" / "platform" / "platform.cuh").read_text())
    assert len(ours) == 4 and ours == instructions("".join(bodies))
