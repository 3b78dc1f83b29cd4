"""The manual's code runs, its links lead somewhere, and its reference is up to date."""

import re
import runpy
from pathlib import Path

import pytest

import seqweave as sw
from commands import TORCHRUN, python

ROOT = Path(sw.__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize(("page", "count"), [("README.md", 2), ("docs/own-models.md", 4)])
def test_a_pages_python_runs_as_one_program(tmp_path, page, count):
    pytest.importorskip("transformers")
    (program := tmp_path / "program.py").write_text("\n".join(blocks(page, "python")))
    done = python(*TORCHRUN, f"--nproc-per-node={count}", program)
    assert done.returncode == 0, done.stderr


def test_the_readmes_commands_are_those_that_other_tests_run():
    commands = [line.split("#")[0].strip() for line in blocks("README.md", "sh")[0].splitlines()]
    assert commands == [
        'pip install ".[transformers]"',
        "seqweave check",
        "python examples/smollm2.py",
    ]


def test_the_reference_is_what_the_docstrings_give():
    pytest.importorskip("transformers")
    script = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run python docs/reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in anchors, (name, anchor)
