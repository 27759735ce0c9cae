"""The logic of bench/gpu.sh, with shell scripts in place of the programs that need a GPU."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

# It notes its call, and fails or hangs if the call holds the words in $FAILS or $HANGS.
PROGRAM = """#!/bin/bash
call="${0##*/} $*"
echo "$call" | tee -a calls.txt
[[ $call == *"${FAILS:-never}"* ]] && exit 1
[[ $call == *"${HANGS:-never}"* ]] && { echo $$ >hanging; exec sleep 30; }
[[ $call == *"pip install"* ]] && mkdir -p build/gpu/site/mno_ext && : >build/gpu/site/mno_ext/a.so
exit 0
"""


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("bench", "bin", "csrc", "python/mno_ext"):
        Path(folder).mkdir(parents=True)
    for name in ("csrc/a.cu", "CMakeLists.txt", "pyproject.toml", "python/mno_ext/a.py"):
        Path(name).touch()
    for name in ("python3", "compute-sanitizer", "nvidia-smi"):
        Path("bin", name).write_text(PROGRAM)
        Path("bin", name).chmod(0o755)
    shutil.copy(Path(__file__).parents[1] / "bench/gpu.sh", "bench")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("OUT", "out")


def run(*stages, **variables):
    return subprocess.run(["bench/gpu.sh", *stages], env=os.environ | variables).returncode


def verdicts():
    lines = Path("out/summary.txt").read_text().splitlines()
    return [line.partition(" after")[0] for line in lines if "started" not in line]


def builds():
    return Path("calls.txt").read_text().count("pip install")


def test_the_stages_run_in_order_past_one_that_fails():
    assert run(FAILS="info --check") == 1
    passed = [f"{name}: passed" for name in ("fit", "speed", "commands", "sanitizers")]
    assert verdicts() == ["build: passed", "agreement: failed", *passed]
    assert "tests/kernels" in Path("out/agreement.log").read_text()


def test_one_sanitizer_that_fails_fails_its_stage():
    assert run("sanitizers", FAILS="racecheck") == 1
    assert verdicts()[-1] == "sanitizers: failed"


def test_a_stage_that_is_cut_off_leaves_its_log():
    assert run("fit", "speed", HANGS="fit_steps", LIMIT="2") == 1
    assert verdicts() == ["build: passed", "fit: cut off", "speed: passed"]
    assert "fit_steps.py" in Path("out/fit.log").read_text()


def test_a_script_that_is_stopped_leaves_results_and_no_process():
    def wait_until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    with subprocess.Popen(["bench/gpu.sh"], env=os.environ | {"HANGS": "fit_steps"}) as script:
        wait_until(lambda: Path("hanging").exists() and Path("hanging").read_text())
        script.terminate()
    assert script.returncode and verdicts() == ["build: passed", "agreement: passed"]
    wait_until(lambda: not Path("/proc", Path("hanging").read_text().strip(), "cwd").exists())


def test_the_build_is_kept_until_a_native_source_changes():
    assert run("build") == 0
    Path("python/mno_ext/a.py").rename("python/mno_ext/b.py")
    assert run("fit") == 0 and builds() == 1
    assert sorted(os.listdir("build/gpu/site/mno_ext")) == ["a.so", "b.py"]
    Path("csrc/a.cu").write_text("changed")
    assert run("fit") == 0 and builds() == 2


@pytest.mark.parametrize("failing", ["pip install", "import torch"])
def test_nothing_runs_without_a_build_that_works(failing):
    assert run(FAILS=failing) == 1 and verdicts() == ["build: failed"]


def test_an_unknown_stage_is_refused_at_once():
    assert run("fit", "sped") == 2 and not Path("calls.txt").exists()
