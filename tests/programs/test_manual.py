"""Runs the Python examples of the README and the manual.

The examples of a page run in order, as one script, on 4 ranks, in an empty folder. A page that
wants another size says `<!-- ranks: 2 -->`. A block that needs more, such as a second job, is a
listing from `examples/`, follows `<!-- from: examples/name.py -->`, and must be found there. A
page that says `<!-- needs: frameworks -->` is run by `tests/frameworks/test_manual.py` instead.
"""

import ast
import os
import re
import textwrap

import pytest

import anyshard
from tests.support import generated_docs
from tests.support.jobs import Job
from tests.support.manual import BLOCK, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def lines(code):
    return [line.strip() for line in code.splitlines() if line.strip()]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", generated_docs.SECTIONS)
def test_generated_parts_are_up_to_date(page):
    is_current = (ROOT / page).read_text() == generated_docs.regenerated(page)
    assert is_current, "run: python -m tests.support.generated_docs"


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    texts = "\n".join(str(node.value) for node in nodes)
    page = (ROOT / "docs/troubleshooting.md").read_text()
    quotes = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    assert quotes and not [quote for quote in quotes if quote not in texts]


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
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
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
