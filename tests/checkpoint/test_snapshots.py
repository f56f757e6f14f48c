"""Snapshots give back what a checkpoint would, after a lost host and at any number of ranks."""

import logging
import os
import shutil
import stat
import subprocess
import sys
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard as ash
from anyshard.checkpoint.snapshots import plan, slots
from anyshard.formats.snapshots.local_folder import LocalFolder
from tests.support import checkpointed_training as training
from tests.support import simgpu
from tests.support.jobs import DEVICE, on_devices, on_ranks, select_device
from tests.support.snapshots import (
    abandon,
    assert_loads,
    data_bytes,
    data_files,
    lose_host,
    manager,
    on_first_rank,
    state_at,
)
from tests.support.tensors import ramp, sliced, world_mesh

AUTO = ["auto"]


def take(run, steps, ranks, **options):
    for step in steps:
        run.snapshot(step, state_at(step, ranks, **options))


def logged(level=logging.WARNING):
    """A context manager whose mock has the messages."""
    name = "warning" if level == logging.WARNING else "error"
    return mock.patch.object(logging.getLogger("anyshard"), name)


def texts(log):
    return " ".join(call.args[0] % call.args[1:] for call in log.call_args_list)


@pytest.mark.parametrize("kind", ["ours", "fsdp2"])
@on_devices(3, transports=AUTO)
def test_training_goes_on_from_a_snapshot_as_if_unbroken(rank, tmp_path, kind):
    select_device(rank)

    def make(seed):
        model = training.shard(training.Net(seed).to(DEVICE), kind, DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return {"model": model, "optim": optimizer, "schedule": schedule}

    def train(state):
        # FSDP2 frees its gradients on streams of its own, which the simulator takes for a fault.
        is_excused = kind == "fsdp2" and simgpu.is_active()
        with simgpu.taking_reports("^freed") if is_excused else nullcontext():
            training.train(state["model"], state["optim"], 1, state["schedule"])

    first, run = make(0), manager(tmp_path, rank)
    for step in range(4):  # the optimizer has no state at first
        run.snapshot(step, first)
        train(first)
    assert run.snapshots() == [2, 3]
    abandon(run)
    lose_host(tmp_path, 0)
    second = make(1)
    with manager(tmp_path, rank) as run:
        assert run.load(into=second).step == 3
        train(second)
    states = [training.everything(each["model"], each["optim"]) for each in (first, second)]
    assert states[0] == states[1]


@pytest.mark.parametrize("lost", [0, 3])
@on_ranks(4)
def test_ranks_may_be_fewer_and_then_more_in_other_layouts(rank, tmp_path, lost):
    run = manager(tmp_path, rank)
    take(run, [1, 2], range(4), rows=4096)
    abandon(run)
    lose_host(tmp_path, lost)
    hosts = [host for host in (3, 1, 2, 0) if host != lost]
    if rank < 3:
        run = manager(tmp_path, hosts[rank], group=ash.Mesh([0, 1, 2]))
        assert_loads(run, 2, range(3), dim=1, rows=4096)
        abandon(run)  # by which time the lost copies have been replaced
    lose_host(tmp_path, hosts[0])
    run = manager(tmp_path, [*hosts[1:], "new", "new"][rank])
    assert_loads(run, 2, range(4), rows=4096)
    abandon(run)


@on_ranks(4, transports=AUTO)
def test_three_copies_survive_two_hosts(rank, tmp_path):
    run = manager(tmp_path, rank, copies=3)
    take(run, [1], range(4))
    abandon(run)
    for host in (1, 2):
        lose_host(tmp_path, host)
    with manager(tmp_path, rank, copies=3) as run:
        assert_loads(run, 1, range(4))


@on_ranks(4, transports=AUTO)
def test_replicas_count_as_copies_and_a_host_keeps_each_once(rank, tmp_path):
    full, mesh = ramp(256, 64), world_mesh((2, 2))
    state = {"hybrid": sliced(full, mesh, ash.Replicate(), ash.Shard(0)), "plain": full.clone()}
    run = manager(tmp_path, rank // 2)
    run.snapshot(1, state)
    abandon(run)
    assert [data_bytes(tmp_path, host) for host in (0, 1)] == [2 * full.nbytes] * 2
    lose_host(tmp_path, 0)
    loaded = manager(tmp_path, rank // 2).load()
    assert torch.equal(loaded["hybrid"], full) and torch.equal(loaded["plain"], full)


@on_ranks(3, transports=AUTO)
def test_it_takes_all_that_a_save_takes(rank, tmp_path):
    mesh, full = world_mesh(), ramp(12, 6)
    boxes = ash.Sharding.from_data([[0, 1, 2], None, [(r, (0, 0), (12, 6)) for r in range(3)]])

    def make(shift):
        norm = nn.BatchNorm1d(2)
        norm.running_mean += rank + shift
        tied = full + shift
        return {
            "norm": norm,
            "partial": ash.ShardedTensor.from_local(full + shift, mesh, [ash.Partial()]),
            "flat": ash.distribute_tensor(full + shift, mesh, [ash.Flat()]),
            "listed": ash.distribute_tensor(full + shift, boxes),
            "odd": [(full + shift).t(), torch.empty(0, 3), torch.tensor(shift).bfloat16()],
            "tied": (tied, tied),
            f"stage{rank}": {"weight": full[rank] + shift, "name": f"{rank} {shift}"},
            "own": ash.PerRank({"rng": torch.full((rank + 1,), rank + shift), "at": rank + shift}),
        }

    run = manager(tmp_path, rank)
    for shift in (1, 2, 3):
        run.snapshot(shift, make(shift))
    ash.save(make(3), tmp_path / "saved")
    abandon(run)
    lose_host(tmp_path, 1)
    ours, theirs = run.load(), ash.load(tmp_path / "saved")
    assert repr(sorted(ours.items())) == repr(sorted(theirs.items()))
    run.load(into=(into := make(0)))
    assert into["norm"].running_mean.tolist() == [rank + 3] * 2
    assert into["own"].value["at"] == rank + 3 and into["own"].value["rng"].tolist()[-1] == rank + 3
    assert torch.equal(into["flat"].full_tensor(), full + 3)
    everyone = run.load(into={"own": ash.PerRank(every=True)})["own"]
    assert [each["at"] for each in everyone] == [3, 4, 5]


@on_ranks(2, transports=AUTO)
def test_a_warm_snapshot_plans_and_allocates_nothing(rank, tmp_path):
    with manager(tmp_path, rank) as run:
        take(run, [1, 2], range(2))
        run.snapshots()
        before = {file: file.stat().st_ino for file in data_files(tmp_path, rank)}
        with (
            mock.patch.object(plan.SnapshotPlan, "__init__", side_effect=AssertionError),
            mock.patch.object(slots.Slot, "__init__", side_effect=AssertionError),
        ):
            take(run, range(3, 8), range(2))
        assert run.snapshots() == [6, 7]
        assert {file: file.stat().st_ino for file in data_files(tmp_path, rank)} == before
        for rows in (128, 32, 64):  # each needs a new plan, whose files take the place of the old
            take(run, [8], range(2), rows=rows)
        run.snapshots()
        assert data_bytes(tmp_path, rank) == (32 + 64) * 48 * 4 + 2 * 64


@on_ranks(2, transports=AUTO)
def test_the_state_may_change_at_once(rank, tmp_path):
    with manager(tmp_path, rank) as run:
        run.snapshot(1, state := state_at(1, range(2), rows=4096))
        state["weight"].zero_()
        assert_loads(run, 1, range(2), rows=4096)


@on_ranks(2, transports=AUTO)
def test_the_later_of_a_snapshot_and_a_checkpoint_is_loaded(rank, tmp_path):
    with manager(tmp_path, rank) as run:
        assert run.load() is None and run.snapshots() == []
        assert not (tmp_path / f"host{rank}").exists()
        take(run, [1], range(2))
        run.save(2, state_at(2, range(2)))
        assert_loads(run, 2, range(2), "checkpoint")
        take(run, [3], range(2))
        assert_loads(run, 3, range(2))
        run.delete(3)
        assert_loads(run, 2, range(2), "checkpoint")
        assert (run.steps(), run.snapshots()) == ([2], [1])


@pytest.mark.parametrize("change", [None, "tensor", "value"])
@pytest.mark.parametrize("method", ["save", "async_save"])
@on_ranks(2, transports=AUTO)
def test_a_save_replaces_its_steps_snapshot_only_if_it_differs(rank, tmp_path, method, change):
    run, state = manager(tmp_path, rank), state_at(1, range(2))
    run.snapshot(1, state)
    if change == "value":
        state["step"] = 2
    if change == "tensor" and rank == 1:
        state["weight"].to_local().data[-1, -1] = 0
    getattr(run, method)(1, state)
    abandon(run)
    loaded = manager(tmp_path, rank).load()
    assert loaded.source == ("checkpoint" if change else "snapshot")
    assert loaded["step"] == state["step"]
    assert torch.equal(loaded["weight"], state["weight"].full_tensor())


@pytest.mark.parametrize("then", ["snapshot", "save"])
@on_ranks(2, transports=AUTO)
def test_a_rollback_leaves_later_snapshots_and_checkpoints_behind(rank, tmp_path, then):
    run, both = manager(tmp_path, rank, keep_snapshots=4), range(2)
    take(run, range(1, 7), both)
    run.save(6, state_at(6, both))
    assert run.snapshots() == [3, 4, 5, 6]
    on_first_rank(lambda: shutil.copytree(tmp_path / "host0", tmp_path / "hostaway"))
    with pytest.raises(ash.CheckpointError, match=r"snapshots of \[3, 4, 5, 6\]"):
        run.load(into=state_at(0, both), step=2)
    assert_loads(run, 3, both, ask=3)
    getattr(run, then)(4, state_at(4, both))
    abandon(run)
    source = "snapshot" if then == "snapshot" else "checkpoint"
    assert_loads(manager(tmp_path, rank), 4, both, source)
    # A host that was away still has the abandoned steps.
    assert manager(tmp_path, "away").snapshots() == [3]


@on_ranks(2, transports=AUTO)
def test_another_runs_snapshot_is_never_taken(rank, tmp_path):
    run = manager(tmp_path, rank)
    take(run, [5], range(2))
    abandon(run)
    on_first_rank(lambda: shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    assert ash.CheckpointManager(tmp_path / "copy", local=tmp_path / f"host{rank}").load() is None
    manager(tmp_path, rank).save(1, state_at(1, range(2)))  # a fresh start in the same folder
    assert_loads(manager(tmp_path, rank), 1, range(2), "checkpoint")
    on_first_rank(lambda: shutil.rmtree(tmp_path / "run"))
    assert manager(tmp_path, rank).load() is None


def flip_a_bit(files):
    for file in files:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)


def cut(files):
    for file in files:
        os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("pattern", ["*.data", "*.seal", "manifest"])
@pytest.mark.parametrize("damage", [flip_a_bit, cut])
@on_ranks(2, transports=AUTO)
def test_a_damaged_copy_gives_way_and_then_the_whole_step(rank, tmp_path, damage, pattern):
    run, both = manager(tmp_path, rank), range(2)
    run.save(1, state_at(1, both))
    take(run, [2, 3], both)
    abandon(run)
    on_first_rank(lambda: damage(tmp_path.glob(f"host0/*/*-1/{pattern}")))
    with mock.patch("anyshard.checkpoint.snapshots.session.Session.restore_copies"):
        assert_loads(run, 3, both)
    on_first_rank(lambda: damage(tmp_path.glob(f"host1/*/*-1/{pattern}")))
    with logged(logging.ERROR) as log:
        assert_loads(run, 2, both)
    assert "passed over" in texts(log) and ("checksum" in texts(log) or "cut" in texts(log))
    on_first_rank(lambda: damage(tmp_path.glob(f"host*/*/*-0/{pattern}")))
    assert_loads(run, 1, both, "checkpoint")
    run.delete(1)
    with pytest.raises(ash.CheckpointError, match="none of its snapshots"):
        run.load()


@on_ranks(2, transports=AUTO)
def test_replicas_that_drift_apart_are_an_error_that_loses_nothing(rank, tmp_path):
    with manager(tmp_path, rank) as run:
        take(run, [1, 2], range(2))
        (state := state_at(3, range(2)))["plain"] += rank
        run.snapshot(3, state)
        with pytest.raises(ash.MismatchError, match=r"(?s)step 3 .*'plain'.*PerRank"):
            take(run, [4], range(2))
        with pytest.raises(ash.MismatchError, match="'step' differs"):
            run.snapshot(4, {**state_at(4, range(2)), "step": rank})
        with pytest.raises(ash.MismatchError, match="step"):
            run.snapshot(4 + rank, state_at(4, range(2)))
        with pytest.raises(TypeError, match="'bad'"):
            run.snapshot(4, {"bad": object() if rank else 1})
        assert_loads(run, 2, range(2))
        take(run, [3], range(2))
        assert run.snapshots() == [2, 3]


@on_ranks(2, transports=AUTO)
def test_too_little_room_is_an_error_on_every_rank_before_anything_is_lost(rank, tmp_path):
    with manager(tmp_path, rank) as run:
        take(run, [1, 2], range(2))
        with (
            mock.patch.object(LocalFolder, "free_bytes", return_value=10**9 if rank else 1000),
            pytest.raises(ash.CheckpointError, match=r"host0 has room for \d+ bytes.*--shm-size"),
        ):
            take(run, [3], range(2), rows=4096)
        assert run.snapshots() == [1, 2]


@on_ranks(2, transports=AUTO)
def test_the_files_are_private_and_go_at_a_normal_end(rank, tmp_path):
    with logged() as log, manager(tmp_path, "one") as run:
        take(run, [1, 2, 3], range(2))
        run.snapshots()
        modes = {stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "hostone").rglob("*")}
        assert modes == {0o700, 0o600}
        assert [each.name[:13] for each in (tmp_path / "run").iterdir()] == ["anyshard-run-"]
    assert texts(log).count("only their processes") == (rank == 0)
    dist.barrier()
    assert not list((tmp_path / "hostone").iterdir())


@pytest.mark.parametrize("ending", ["exception", "exit code", "signal"])
@on_ranks(2, transports=AUTO)
def test_they_stay_if_any_rank_does_not_end_normally(rank, tmp_path, ending):
    with pytest.raises((RuntimeError, SystemExit)), manager(tmp_path, rank) as run:
        take(run, [1], range(2))
        run._stop_signals.has_come = ending == "signal" and rank == 1
        if rank == 1 and ending == "exception":
            raise RuntimeError
        raise SystemExit(rank if ending == "exit code" else 0)
    with manager(tmp_path, rank) as run:  # nor does a job that only reads remove them
        assert_loads(run, 1, range(2))
    assert data_files(tmp_path, rank)


@on_ranks(2, transports=AUTO)
def test_closing_waits_for_nobody_after_one_rank_has_refused_a_snapshot(rank, tmp_path):
    run = manager(tmp_path, rank)
    take(run, [1], range(2))
    with pytest.raises(TypeError, match="'bad'"):
        run.snapshot(2, {"bad": object() if rank else 1})
    start = time.monotonic()
    run.close()
    assert time.monotonic() - start < 30  # half of the timeout
    assert_loads(run, 1, range(2))


@pytest.mark.parametrize("then", ["snapshot", "save"])
@pytest.mark.parametrize("source", ["snapshot", "checkpoint"])
def test_an_abandoned_checkpoint_counts_again_only_if_it_was_loaded(tmp_path, source, then):
    with manager(tmp_path, 0) as run:
        run.save(1, {"loss": "fine"})
        run.save(2, {"loss": "NaN"})
        run.load(step=1)
        run.snapshot(2 if source == "snapshot" else 1, {"loss": "fine"})
        assert run.load(step=2).source == source
        getattr(run, then)(3, {"loss": "fine"})
        run.delete(3)
        assert run.latest() == (1 if source == "snapshot" else 2)


@pytest.mark.parametrize("save", ["save", "async_save"])
def test_a_step_that_is_loaded_changed_and_saved_wins_over_its_snapshot(tmp_path, save):
    run = manager(tmp_path, 0)
    run.snapshot(5, {"lr": 0.1})
    abandon(run)
    with manager(tmp_path, 0) as run:
        assert run.load()["lr"] == 0.1
        getattr(run, save)(5, {"lr": 0.01})
        assert run.load()["lr"] == manager(tmp_path, 0).load()["lr"] == 0.01


def test_no_snapshot_is_written_to_files_that_have_gone(tmp_path):
    def take_alone(*steps):
        for step in steps:
            run.snapshot(step, {"weight": ramp(8, 8) + step})

    with manager(tmp_path, 0) as run:
        take_alone(1, 2)
        run.snapshots()
        flip_a_bit(tmp_path.glob("host0/*/*-1/*.data"))
        assert run.load().step == 1
        run.delete(2)
        take_alone(2, 3)
        assert run.snapshots() == [2, 3]
        for file in data_files(tmp_path, 0):  # as a cleaner of old files would
            file.unlink()
        with pytest.raises(ash.CheckpointError, match=r"step 4 has failed.*\.data"):
            take_alone(4, 5)
        take_alone(5)
        assert run.snapshots() == [5]


CLOSED_AT_EXIT = """
import atexit, sys
import anyshard as ash
run = ash.CheckpointManager(sys.argv[1] + "/run", local=sys.argv[1] + "/host0")
atexit.register(run.close)
run.snapshot(1, {"step": 1})
raise RuntimeError("the run has crashed")
"""


@pytest.mark.integration
def test_they_stay_after_a_crash_if_atexit_closes_the_manager(tmp_path):
    command = [sys.executable, "-c", CLOSED_AT_EXIT, tmp_path]
    assert b"has crashed" in subprocess.run(command, capture_output=True, check=False).stderr
    assert manager(tmp_path, 0).snapshots() == [1]


def test_one_process_and_bad_arguments(tmp_path):
    with manager(tmp_path, 0) as run:
        run.snapshot(1, model := nn.Linear(2, 2))
        assert run.load(into=(other := nn.Linear(2, 2))).step == 1
        assert torch.equal(other.weight, model.weight)
        with pytest.raises(ValueError, match="negative"):
            run.snapshot(-1, model)
    for name, value in (("copies", 0), ("keep_snapshots", 1), ("local", "s3://bucket/folder")):
        with pytest.raises(ValueError, match=name):
            ash.CheckpointManager(tmp_path, **{name: value})
