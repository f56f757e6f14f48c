"""Ranks that don't share a file system. Each rank's working directory stands in for its host's."""

import json
import os
import shutil
from contextlib import chdir
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import anyshard as ash
from anyshard.rules import Fuse, Transpose
from tests.support.checkpointed_training import Net, everything, shard, train
from tests.support.hub_models import assert_same_model, on_first, tiny
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.load_hooks import join, old_file, with_hook
from tests.support.stateful import Holder
from tests.support.tensors import ramp, sliced, world_mesh

AUTO = ("auto",)
HERE = "/proc/self/cwd/c"  # one path, and on each host another folder


def host(tmp_path, number):
    (folder := tmp_path / f"host{number}").mkdir(exist_ok=True)
    return chdir(folder)


@pytest.mark.parametrize("reader", [0, 2])
@on_devices(3)
def test_ranks_that_can_read_serve_those_that_cannot(rank, reader, tmp_path):
    mesh, full = ash.init_device_mesh(DEVICE, (3,)), ramp(301, 500)
    own = ash.PerRank(Holder(at=rank, order=ramp(2 + rank)))
    state = {"w": sliced(full.to(DEVICE), mesh, ash.Shard(0)), "one": ramp(), "own": own}
    ash.save({**state, "step": (1, 2), "none": ramp(0)}, tmp_path / "host1/c")
    placements = [ash.Shard(0), ash.Shard(1), ash.Flat(), ash.Replicate(), ash.Partial()]
    with host(tmp_path, int(rank == reader)):
        for placement, cap in zip(placements, (1 << 16, 1 << 28) * 3, strict=False):
            target = ash.distribute_tensor(torch.ones(301, 500).double(), mesh, [placement])
            into = {"w": target, "own": ash.PerRank(fresh := Holder())}
            assert ash.load(HERE, into=into, max_buffer_bytes=cap)["step"] == (1, 2)
            assert target.full_tensor().cpu().equal(full.double())
            assert repr(fresh.state) == repr(own.value.state)
        loaded = ash.load(HERE)
        assert loaded["w"].equal(full) and loaded["one"].equal(ramp())
        rules = [Transpose("w"), Fuse(["w", "w"], "twice")]
        assert ash.load(HERE, rules=rules)["twice"].equal(torch.cat([full.T, full.T]))
        with pytest.raises(FileNotFoundError, match="there is no checkpoint at"):
            ash.load(f"{HERE}/other")


@on_ranks(2, transports=AUTO)
def test_runs_models_and_hooks_are_served_too(rank, tmp_path):
    train(model := shard(Net(), "ours"), optimizer := torch.optim.AdamW(model.parameters()))
    ash.CheckpointManager(tmp_path / "host1/c", signals=()).save(5, [model, optimizer])
    ash.save(old_file(join), tmp_path / "host1/c/old")
    on_first(rank, tiny("MixtralForCausalLM").save_pretrained, tmp_path / "host1/c/hub")
    with host(tmp_path, rank):
        other = shard(Net(seed=1), "ours")
        into = [other, torch.optim.AdamW(other.parameters())]
        ash.CheckpointManager(HERE, signals=()).load(into)
        assert everything(*into) == everything(model, optimizer)
        assert_same_model(ash.from_pretrained(f"{HERE}/hub"), tiny("MixtralForCausalLM"))
        ash.load(f"{HERE}/old", into=(hooked := ash.fully_shard(with_hook(0, join))))
        assert hooked[1].weight.full_tensor().equal(50 + ramp(3).expand(3, 3))


@on_ranks(2, transports=AUTO)
def test_a_run_resumes_from_the_latest_step_that_any_host_has(rank, tmp_path):
    with host(tmp_path, rank):
        ash.CheckpointManager("c", group=ash.LOCAL, signals=()).save(rank, {"step": rank})
        assert ash.CheckpointManager(HERE, signals=()).load()["step"] == 1


def save_indexed(state, folder):
    save_file(state, f"{folder}/a.safetensors")
    with open(f"{folder}/model.safetensors.index.json", "w") as file:
        json.dump({"weight_map": dict.fromkeys(state, "a.safetensors")}, file)


WRITERS = {
    "safetensors": lambda state, folder: save_file(state, f"{folder}/model.safetensors"),
    "index": save_indexed,
    "torch": lambda state, folder: torch.save(state, f"{folder}/pytorch_model.bin"),
    "ours": lambda state, folder: ash.save(state, folder, group=ash.LOCAL),
}


@pytest.mark.parametrize("writer", WRITERS)
@on_ranks(3, transports=AUTO)
def test_copies_must_be_equal_to_the_last_element(rank, writer, tmp_path):
    full, mesh = torch.ones(8, 1000), world_mesh()
    with host(tmp_path, rank // 2), mock.patch("anyshard.checkpoint.source._CHUNK_BYTES", 500):
        if rank == 0:
            os.mkdir("c")
            WRITERS[writer]({"w": full}, "c")
            shutil.copytree("c", tmp_path / "host1/c")
        dist.barrier()
        ash.load(HERE, into={"w": (target := sliced(torch.zeros(8, 1000), mesh, ash.Shard(1)))})
        assert target.full_tensor().equal(full)
        if rank == 2:
            full[5, 777] = 2
            WRITERS[writer]({"w": full}, "c")
        target.to_local().zero_()
        with pytest.raises(ash.MismatchError, match=r"(?s)not the same.*ranks 0, 1.*rank 2"):
            ash.load(HERE, into={"w": target})
        assert not target.to_local().any()


@on_ranks(2, transports=AUTO)
def test_a_save_that_cannot_work_says_why_before_it_writes(rank, tmp_path):
    state = {"w": sliced(ramp(4), world_mesh(), ash.Shard(0))}
    with (
        host(tmp_path, rank),
        mock.patch("os.path.realpath", str),
        mock.patch("anyshard.checkpoint.shared_transaction._PATIENCE", 0.1),
        mock.patch.object(os, "write", side_effect=AssertionError),
    ):
        for save in (ash.save, ash.export, lambda *args: ash.async_save(*args).result()):
            with pytest.raises(ash.CheckpointError, match=r"rank 1 cannot see.*share.*s3://"):
                save(state, HERE)
        assert not os.listdir()
