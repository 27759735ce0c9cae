"""Every Python block of the manual and every example runs, and every relative link resolves."""

import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# An example that mentions one of these would leave its mark on this process, or needs its own.
NEEDS_A_PROCESS = re.compile(r"distributed|multiprocessing|os\.environ|deepxde|torch\.set_")


def name(path):
    return str(path.relative_to(ROOT))


def blocks(page):
    """The Python blocks, compiled so that a traceback shows the page's own lines."""
    text = page.read_text("utf-8")
    for match in FENCE.finditer(text):
        if match[2] == "python":
            lines_above = "\n" * text.count("\n", 0, match.start(3))
            yield compile(lines_above + textwrap.dedent(match[3]), str(page), "exec")


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=name
)
def test_page_runs(page, empty_folder):
    found = list(blocks(page))
    assert len(found) == page.read_text("utf-8").count("```python"), "a fence is not closed"
    namespace = {"__name__": "__main__"}
    for block in found:
        exec(block, namespace)


@pytest.mark.parametrize("example", EXAMPLES, ids=name)
def test_example_runs(example, empty_folder, monkeypatch):
    if NEEDS_A_PROCESS.search(example.read_text("utf-8")):
        subprocess.run([sys.executable, example], check=True)
        return
    monkeypatch.setattr(sys, "argv", [str(example)])
    monkeypatch.syspath_prepend(example.parent)
    try:
        runpy.run_path(str(example), run_name="__main__")
    except SystemExit as stop:
        assert not stop.code


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    broken = []
    without_code = re.sub(r"`[^`]*`|\$[^$\n]*\$", "", prose(page))
    for link in re.findall(r"(?<![\w\]])\[[^\]]*\]\(([^)\s]+)[^)]*\)", without_code):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        if not target.exists() or (
            parts.fragment and target.suffix == ".md" and parts.fragment not in anchors(target)
        ):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
