"""`anyshard snapshots` lists a host's snapshots, and clears only those of runs that have ended."""

import json

import torch
from typer.testing import CliRunner

import anyshard as ash
from anyshard.cli import make_app
from tests.support.snapshots import abandon


def test_it_lists_and_clears(tmp_path):
    def command(*arguments):
        return CliRunner().invoke(make_app(), ["snapshots", str(tmp_path / "local"), *arguments])

    def states(*arguments):
        runs = json.loads(command("--json", *arguments).stdout)["runs"]
        return {row["run"].rpartition("/")[2]: (row["state"], row["steps"]) for row in runs}

    assert command().exit_code == 2
    runs = [
        ash.CheckpointManager(tmp_path / n, local=tmp_path / "local", signals=()) for n in "abc"
    ]
    for step, run in enumerate(runs):
        run.snapshot(step, torch.ones(1024))
        run.snapshots()
    abandon(runs[0])
    abandon(runs[1])
    (tmp_path / "local/other").mkdir()
    assert states() == {"a": ("ended", [0]), "b": ("ended", [1]), "c": ("running", [2])}
    assert f"{tmp_path}/c  running  [2]" in command().stdout
    assert states("--clear", "--run", str(tmp_path / "a")) == {"a": ("removed", [0])}
    assert command("--clear").exit_code == 1 and states() == {"c": ("running", [2])}
    runs[2].close()
    assert [each.name for each in (tmp_path / "local").iterdir()] == ["other"]
