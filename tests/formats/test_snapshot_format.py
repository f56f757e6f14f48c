"""A snapshot that an earlier release has left in a host's folder still opens."""

import shutil
from pathlib import Path

import torch

import anyshard as ash
from anyshard.formats.snapshots import identity
from anyshard.formats.snapshots.local_folder import LocalFolder
from tests.support.tensors import ramp

FIXTURE, TOKEN = Path(__file__).parents[1] / "fixtures/snapshot-v1", "0123456789abcdef"


def test_version_1_opens(tmp_path):
    """Two ranks took it, on one host."""
    identity.write_token(path := str(tmp_path / "run"), TOKEN)
    shutil.copytree(FIXTURE, LocalFolder.of_run(str(tmp_path), path, TOKEN).path)
    with ash.CheckpointManager(path, local=tmp_path) as run:
        loaded = run.load()
        own = run.load(into={"own": ash.PerRank(every=True)})["own"]
    assert (loaded.step, loaded["note"]) == (7, "text")
    assert torch.equal(loaded["columns"], ramp(3, 5)) and torch.equal(loaded["plain"], ramp(4))
    assert [each.tolist() for each in own] == [[0], [1]]
