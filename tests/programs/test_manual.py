"""Runs the Python examples of the README and the manual.

The examples of a page run in order, as one script, on 4 ranks, in an empty folder. A page that
wants another size says `<!-- ranks: 2 -->`. A block that needs more, such as a second job, is a
listing from `examples/`, follows `<!-- from: examples/name.py -->`, and must be found there. A
page that says `<!-- needs: frameworks -->` is run by `tests/frameworks/test_manual.py` instead.
"""

import os
import re
import textwrap

import pytest

import anyshard
from tests.support.jobs import Job
from tests.support.manual import BLOCK, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def lines(code):
    return [line.strip() for line in code.splitlines() if line.strip()]


def test_the_api_page_lists_every_export():
    rows = re.findall(r"^\| (`\w+`[^|]*)\|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(rows))) == anyshard.__all__
    assert all(getattr(anyshard, name) is not None for name in anyshard.__all__)


def run_script(rank, script, folder, wanted=()):
    os.chdir(folder)
    exec(compile(script, "<docs>", "exec"), names := {"__name__": "__main__"})
    return {name: list(map(float, names[name])) for name in wanted if name in names}


def test_the_tutorial_resumes_on_fewer_ranks_with_the_same_losses(tmp_path):
    script = "".join(code for _, code in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()))
    with Job(4) as job:
        ranks = job.run(run_script, script, str(tmp_path), ("resumed", "uninterrupted"))
    assert ["resumed" in losses for losses in ranks] == [True, True, False, False]
    for losses in ranks[:2]:
        assert len(losses["resumed"]) == 5
        assert losses["resumed"] == pytest.approx(losses["uninterrupted"], rel=1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path):
    text, script = page.read_text(), ""
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for source, code in BLOCK.findall(text):
        if source:
            assert "\n".join(lines(code)) in "\n".join(lines((ROOT / source).read_text())), source
        else:
            script += textwrap.dedent(code)
    if script and "<!-- needs: frameworks -->" not in text:
        size = re.search(r"<!-- ranks: (\d+) -->", text)
        with Job(int(size[1]) if size else 4) as job:
            job.run(run_script, script, str(tmp_path))


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    files = [str(path) for folder in ("src", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert names and not [n for n in names if not any(file.endswith(f"/{n}") for file in files)]
