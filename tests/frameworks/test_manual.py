"""The examples and the releases in docs/frameworks.md."""

import os
import re
import shutil
from importlib.metadata import version

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM

from examples.accelerate_on_cpu import allow_fsdp_on_cpu
from tests.frameworks.models import tokens
from tests.frameworks.ranks import RANKS, check_engine, launcher_variables
from tests.support.jobs import Job
from tests.support.manual import BLOCK, ROOT

PAGE = (ROOT / "docs/frameworks.md").read_text()
SECTIONS = {section.partition("\n")[0]: section for section in PAGE.split("\n## ")}
EXAMPLES = {title: code for title, text in SECTIONS.items() for _, code in BLOCK.findall(text)}


def run_example(rank, code, folder):
    os.chdir(folder)
    os.environ |= launcher_variables(rank) | {"ACCELERATE_USE_CPU": "true"}
    os.environ |= {"TORCHELASTIC_RUN_ID": "manual"}  # or Fabric would start ranks of its own
    allow_fsdp_on_cpu()
    rows = tokens(0, 16).tolist()
    names = {
        "dataset": Dataset.from_dict({"input_ids": rows, "labels": rows}),
        "model": AutoModelForCausalLM.from_pretrained("my-model"),
    }
    exec(compile(code, "<docs>", "exec"), names)
    check_engine(names["trainer"].model if "trainer" in names else names["model"])


@pytest.mark.parametrize("title", EXAMPLES)
def test_each_example_runs_on_anyshard(base, tmp_path, title):
    shutil.copytree(base, tmp_path / "my-model")
    with Job(RANKS) as job:
        job.run(run_example, EXAMPLES[title], tmp_path)


def test_the_page_names_the_releases_that_are_tested():
    section = (ROOT / "docs/tested.md").read_text().split("## Frameworks")[1].split("\n## ")[0]
    cells = " , ".join(re.findall(r"^\| ([^|]*\d) \|", section, re.MULTILINE))
    releases = dict(entry.strip().rsplit(" ", 1) for entry in cells.split(","))
    assert releases.pop("PyTorch") and len(releases) == 9
    assert releases == {name: version(name.replace(" ", "-")) for name in releases}
