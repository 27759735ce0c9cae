"""The tutorial's commands run as the page prints them, and do what it says of them."""

import contextlib
import glob
import io
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import meshio
import numpy as np
import pytest

from mno_ext.cli import main

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
NUMBER = re.compile(r"-?\d[\d.]*(e-?\d+)?")


def run(program, *words):
    """In this process, since a new one would spend its time importing torch."""
    words = [
        each for word in words for each in (sorted(glob.glob(word)) if "*" in word else [word])
    ]
    if program == "mno":
        assert main(words) == 0
        return
    assert program == "python"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", words)
        runpy.run_path(words[0], run_name="__main__")


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Its folder, and for each block of commands what that printed and what the page shows."""
    folder, steps = tmp_path_factory.mktemp("river"), []
    shutil.copy(ROOT / "examples/river/simulate.py", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
            if kind == "text":
                steps[-1]["shown"] = block
            if kind == "sh":
                printed = io.StringIO()
                with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                    for line in block.replace("\\\n", " ").splitlines():
                        run(*shlex.split(line))
                steps.append({"commands": block, "printed": printed.getvalue(), "shown": ""})
    return folder, steps


def printed_by(command, steps):
    return next(step["printed"] for step in steps if command in step["commands"])


def test_the_commands_print_what_the_page_shows(tutorial):
    folder, (first, *steps) = tutorial
    assert (folder / "runs/cases.csv").read_text().startswith(first["shown"].partition("\n")[0])
    for step in steps:
        printed, shown = (NUMBER.sub("0", step[key]) for key in ("printed", "shown"))
        for line in shown.splitlines():
            # On a busy machine the network's trial is shorter, and the choice is worded otherwise.
            if line.strip() != "..." and not line.startswith("Chose"):
                assert " ".join(line.split()) in " ".join(printed.split())


def test_training_foretells_the_error_on_new_runs(tutorial):
    trained, tested = (
        printed_by(command, tutorial[1]) for command in ("mno train", "mno evaluate")
    )
    reported, found = (
        float(re.search(r"samples of concentration +([\d.]+)%", text)[1])
        for text in (trained, tested)
    )
    assert found < 3 and 0.5 < reported / found < 2
    assert 85 <= float(re.search(r"bands cover ([\d.]+)%", tested)[1]) <= 97


def test_the_meshes_have_the_fields_that_the_page_lists(tutorial):
    checked, predicted, flood, solved = (
        meshio.read(tutorial[0] / f"{name}.vtu").point_data
        for name in ("checked_run_000", "predicted", "flood", "new/run_000")
    )
    listed = set(
        re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`\w.*?) \|", PAGE, re.MULTILINE)))
    )
    assert checked.keys() == listed | {"uptake"}
    assert checked.keys() - predicted.keys() == {"concentration_true", "concentration_error"}
    error = checked["concentration"] - solved["concentration"]
    np.testing.assert_allclose(checked["concentration_error"], error, atol=1e-4)
    assert np.linalg.norm(error) < 0.06 * np.linalg.norm(solved["concentration"])
    assert not predicted["unsupported"].any() and flood["unsupported"].all()


def test_the_pictures_can_be_drawn_again(tutorial, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    run("python", str(ROOT / "docs/pictures/draw.py"), str(tutorial[0]), "--out", str(tmp_path))
    drawn = {path.name for path in tmp_path.iterdir()}
    assert drawn | {"paraview.jpg"} == set(re.findall(r"\(pictures/(.*?)\)", PAGE))
