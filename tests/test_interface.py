"""The manual's names, signatures and command lines are those of the package."""

import ast
import functools
import graphlib
import importlib
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mno_ext as mno
from mno_ext.cli import main
from mno_ext.cli.parser import build_parser

ROOT = Path(__file__).parents[1]
SOURCE = Path(mno.__file__).parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = {
    "ops": 0,
    "data": 0,
    "models": 1,
    "problems": 1,
    "training": 2,
    "theory": 2,
    "analysis": 3,
    "cli": 4,
}


def reference():
    """Each row of the API reference: its object, its name and its listed signature."""
    for section in (ROOT / "docs/api.md").read_text("utf-8").split("\n## `")[1:]:
        module = importlib.import_module(section.partition("`")[0])
        for name, signature in re.findall(r"^\| \[`(.+?)`\]\(.*?\)(?:`(.+?)`)? \|", section, re.M):
            yield functools.reduce(getattr, name.split("."), module), name, signature


def test_every_public_name_is_in_the_reference():
    listed = {(id(value), name) for value, name, _ in reference()}
    for path in SOURCE.rglob("__init__.py"):
        module = importlib.import_module(".".join(path.parent.relative_to(SOURCE.parent).parts))
        if module.__name__ == "mno_ext.problems.families":  # mno_ext.problems exports its names
            continue
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            assert inspect.ismodule(value) or (id(value), name) in listed, (module.__name__, name)


def test_the_reference_has_the_true_signatures():
    for value, name, listed in reference():
        if listed:
            parameters = inspect.signature(value).parameters.values()
            plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
            assert str(inspect.Signature(plain)).startswith(listed.removesuffix("...)")), name


def command_lines(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            if command := re.search(r"(?:^mno|-m mno_ext) (.*)", line):
                yield shlex.split(re.sub(r" \[--.*", "", command[1]), comments=True)


def test_every_command_line_of_the_manual_parses(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    lines = [words for page in PAGES for words in command_lines(page)]
    assert len(lines) > 30
    for words in lines:
        build_parser().parse_args(words)


def test_every_option_is_in_the_manual(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--help"])
        return capsys.readouterr().out

    option = re.compile(r"--[a-z][a-z-]*")
    known = set(option.findall("".join(page.read_text("utf-8") for page in PAGES)))
    commands = re.findall(r"^ {4}([a-z]+)\b", help_of(), re.MULTILINE)
    assert "train" in commands
    assert not {name for command in commands for name in option.findall(help_of(command))} - known


def test_the_readmes_commands_run_on_a_matlab_file(
    tmp_path, monkeypatch, capsys, any_model_will_do
):
    from scipy.io import savemat

    monkeypatch.chdir(tmp_path)
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 16)
    nu, u0 = rng.uniform(1, 2, 40), np.sin(np.pi * x)[:, None] * rng.uniform(1, 2, 40)
    savemat("runs.mat", {"nu": nu, "x": x, "u0": u0, "usol": u0 * np.exp(-nu)})
    lines = list(command_lines(PAGES[0]))  # the demo and the meshes have their own tests
    inspecting, training, evaluating = lines[-3:]
    assert main(inspecting) == 0
    proposed = re.search(r"mno (convert .*)", capsys.readouterr().out)[1]
    for changes in ([], ["--out", "test.npz"]):
        assert main(shlex.split(proposed) + changes) == 0
    assert main([*training, "--seconds", "0.1", "--no-report"]) == 0
    assert main(evaluating) == 0
    assert "40 samples" in capsys.readouterr().out


def imported_names(path):
    """Wherever the import stands, so also in a function or under TYPE_CHECKING."""
    package = ("mno_ext", *path.parent.relative_to(SOURCE).parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level = getattr(node, "level", 0)
            start = package[: len(package) - level + 1] if level else ()
            for alias in node.names:
                yield ".".join(filter(None, (*start, getattr(node, "module", ""), alias.name)))


def imported_packages(path):
    for name in imported_names(path):
        yield from re.findall(r"^mno_ext\.(\w+)", name)


def test_imports_have_no_cycle():
    modules = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in SOURCE.rglob("*.py")
    }
    graph = {
        module: {n if n in modules else n.rpartition(".")[0] for n in imported_names(path)}
        & modules.keys()
        for module, path in modules.items()
    }
    assert "mno_ext.data" in graph["mno_ext.models.datasets"]  # only under TYPE_CHECKING
    # Dynamo runs an import that it meets, which is how the stages register themselves with it.
    graph["mno_ext.ops.stages"].discard("mno_ext.ops.dynamo")
    graphlib.TopologicalSorter(graph).prepare()  # its error names the cycle


def test_imports_run_downward():
    for package, layer in LAYERS.items():
        for path in (SOURCE / package).rglob("*.py"):
            for other in set(imported_packages(path)) & LAYERS.keys() - {package}:
                assert LAYERS[other] <= layer, f"{path} imports {other}"


def test_a_program_that_wants_only_a_model_imports_nothing_above_it():
    program = """if True:
        import sys, torch, mno_ext as mno
        mno.SeparableMNO(1, 1, 1, (2, 2, 2), 4)(*torch.ones(3, 1, 1))
        print(*sys.modules)"""
    modules = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert set(re.findall(r"mno_ext\.(\w+)", modules)) & LAYERS.keys() == {"ops", "models"}
    assert set(mno.__all__) <= set(dir(mno)) and not hasattr(mno, "fits")
