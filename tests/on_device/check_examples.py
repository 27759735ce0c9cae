"""Every example takes `--device cuda`. These runs are cut short, and so their own checks of the
error are left out; tests/test_docs.py runs them in full."""

import sys
from pathlib import Path

import pytest

from mno_ext.training.budget import Budget

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))
STEPS = 3


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example(example, gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "argv", [str(example), "--device", "cuda"])
    monkeypatch.setattr("mno_ext.training.fitting.Budget", lambda *_: Budget(None, STEPS))
    monkeypatch.setitem(sys.modules, "onnxscript", None)  # a .pt2 file takes a third of the time
    names = {"__name__": example.stem, "__file__": str(example)}
    with gpu():
        exec(compile(example.read_text("utf-8"), example, "exec", optimize=1), names)
        names["STEPS"] = STEPS
        names["main"]()
