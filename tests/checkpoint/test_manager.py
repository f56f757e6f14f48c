"""`CheckpointManager`, all ranks' own states, and progress."""

import multiprocessing
import os
import signal
import subprocess
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import anyshard as ash
from anyshard.formats import manifest
from anyshard.formats.transactions.folder import FolderTransaction
from anyshard.rules import Rename
from tests.support.damaged_checkpoints import save_and_die, uniform
from tests.support.jobs import DIED, Job, on_ranks, run_on_shared_job
from tests.support.managed_runs import keep_the_last
from tests.support.stateful import Holder
from tests.support.tensors import ramp, sliced, world_mesh

AUTO = ("auto",)


def test_it_keeps_the_last_and_loads_the_latest(tmp_path):
    run_on_shared_job(2, "auto", keep_the_last, tmp_path / "run")
    assert len(os.listdir(tmp_path / "run")) == 3


def test_nothing_goes_before_its_successor_is_safe(tmp_path, caplog):
    run = ash.CheckpointManager(tmp_path, keep=1, signals=())
    run.save(1, uniform(1))
    (notes := tmp_path / "step-00000001/notes.txt").touch()
    with (
        mock.patch.object(FolderTransaction, "commit", side_effect=OSError),
        pytest.raises(OSError),
    ):
        run.save(2, uniform(2))
    with Job(2) as job:
        assert job.run(save_and_die, run.path_of(3), 0, "write", 2, True, may_die=True)[0] == DIED
    assert run.steps() == [1] and len(os.listdir(tmp_path)) == 2
    run.keep = 2
    for step in (4, 5):
        run.save(step, uniform(step))
    assert sorted(os.listdir(tmp_path)) == [f"step-0000000{step}" for step in (1, 4, 5)]
    assert os.listdir(notes.parent) == [notes.name]
    os.truncate(next((tmp_path / "step-00000005").glob("*.safetensors")), 100)
    assert run.load()["value"] == 4 and "step 5 is passed over" in caplog.text
    run.save(6, uniform(6))
    assert run.steps() == [4, 6]
    (tmp_path / "step-00000006" / manifest.NAME).write_text("{")
    assert run.load()["value"] == 4


def train_until_told(rank, path):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(1)) if rank else None
    with ash.CheckpointManager(path) as run:
        for step in range(100):
            if (step, rank) in ((4, 0), (6, 1)) and (rank == 0) == (not run.steps()):
                os.kill(os.getpid(), signal.SIGTERM)
            if run.should_stop():
                run.save(step, {"step": step})
                break
    assert callable(signal.getsignal(signal.SIGTERM)) == bool(rank)
    signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
    return step, len(heard)


def test_sigterm_on_any_rank_stops_all_at_one_step(tmp_path):
    with Job(2) as job:
        assert job.run(train_until_told, tmp_path) == [(4, 0), (4, 0)]
        assert job.run(train_until_told, tmp_path) == [(6, 0), (6, 1)]
    assert ash.CheckpointManager(tmp_path, signals=()).steps() == [4, 6]


def terminate_a_child(rank, path):
    with ash.CheckpointManager(path) as run:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join(10)
        return child.exitcode, run.should_stop()


def test_a_forked_child_still_ends_on_sigterm(tmp_path):
    with Job(1) as job:
        assert job.run(terminate_a_child, tmp_path) == [(-signal.SIGTERM, False)]


def train_with_workers(rank, path):
    os.setpgid(0, 0)
    with ash.CheckpointManager(path) as run:
        old = signal.signal(signal.SIGTERM, lambda *args: old(*args))
        ash.CheckpointManager(path).close()
        with ash.CheckpointManager(path):
            batches = DataLoader(range(100), num_workers=1, multiprocessing_context="fork")
            for step, _ in enumerate(batches):
                if step == 3:
                    os.killpg(os.getpid(), signal.SIGTERM)
                    time.sleep(0.3)
                if run.should_stop():
                    return step


def test_sigterm_to_the_whole_group_spares_the_loaders_workers(tmp_path):
    with Job(1) as job:
        assert job.run(train_with_workers, tmp_path) == [3]


def hang_on_the_second(batch):
    time.sleep(100 * batch[0])


def drop_a_hung_worker(rank, path):
    with (
        ash.CheckpointManager(path),
        mock.patch("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2),
    ):
        options = {"multiprocessing_context": "fork", "collate_fn": hang_on_the_second}
        next(batches := iter(DataLoader(range(2), num_workers=1, **options)))
        (worker,) = batches._workers
        time.sleep(0.3)
        del batches
        worker.join(10)
        return worker.exitcode


def test_a_loader_can_end_its_own_worker(tmp_path):
    with Job(1) as job:
        assert job.run(drop_a_hung_worker, tmp_path) == [0]


def run_a_program_in_a_worker(_):
    with subprocess.Popen(["sleep", "20"]) as child:
        child.terminate()
        return child.wait(10)


def start_programs_from_workers(rank, path):
    with ash.CheckpointManager(path):
        options = {"multiprocessing_context": "fork", "collate_fn": run_a_program_in_a_worker}
        batches = iter(DataLoader(range(1), num_workers=1, persistent_workers=True, **options))
        status, (worker,) = next(batches), batches._workers
    worker.terminate()  # which works again, now that the manager is closed
    worker.join(10)
    return status, worker.exitcode


def test_programs_that_a_loaders_worker_starts_can_be_ended(tmp_path):
    with Job(1) as job:
        assert job.run(start_programs_from_workers, tmp_path) == [(-signal.SIGTERM, 0)]


def test_a_link_to_another_runs_step_is_not_followed_to_delete(tmp_path):
    base, fork = (ash.CheckpointManager(tmp_path / name, 1, signals=()) for name in "ab")
    base.save(1, uniform(1))
    os.mkdir(fork.path), os.symlink(base.path_of(1), fork.path_of(1))
    fork.save(2, uniform(fork.load()["value"]))
    assert (base.steps(), fork.steps()) == ([1], [2])


def save_own_states(rank, path):
    loader = Holder(at=rank, order=ramp(1 + rank))
    ash.save({"loader": ash.PerRank(loader), "n": ash.PerRank(rank), "w": ramp(2)}, path)


def load_all_states(rank, path):
    into = {"loader": ash.PerRank(every=True), "n": ash.PerRank(every=True)}
    loaded = ash.load(path, into=into)
    assert loaded["n"] == into["n"].value == [0, 1, 2]
    ash.load(path, into={"loader": {"rank1": {"order": (order := torch.zeros(2))}}}, strict=False)
    renamed = ash.load(path, rules=[Rename("loader.rank1.order", "x")])
    assert order.tolist() == renamed["x"].tolist() == [1, 2]
    found = [(each["at"], each["order"].tolist()) for each in loaded["loader"]]
    assert found == [(0, [1]), (1, [1, 2]), (2, [1, 2, 3])]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_all_ranks_states_can_be_read_at_any_size(size, tmp_path):
    run_on_shared_job(3, "auto", save_own_states, tmp_path)
    run_on_shared_job(size, "auto", load_all_states, tmp_path)


@on_ranks(2)
def test_progress_rises_to_its_total(rank, tmp_path):
    def rows(dim):
        return {key: sliced(ramp(600, 1000), world_mesh(), ash.Shard(dim)) for key in "ab"}

    for call, total in [
        (lambda p: ash.save(rows(0), tmp_path / "c", progress=p), 2_400_000),
        (lambda p: ash.async_save(rows(0), tmp_path / "c", progress=p).result(), 2_400_000),
        (lambda p: ash.load(tmp_path / "c", rows(0), progress=p), 2_400_000),
        (lambda p: ash.load(tmp_path / "c", rows(1), progress=p), 2_400_000),
        (
            lambda p: ash.export(rows(1), tmp_path / "e", progress=p, max_buffer_bytes=1 << 20),
            4_800_000,
        ),
    ]:
        seen = []
        call(lambda *pair: seen.append(pair))  # noqa: B023
        assert seen == sorted(seen) and len(set(seen)) > 2
        assert (seen[0], seen[-1]) == ((0, total), (total, total))
        with pytest.raises((ZeroDivisionError, ash.PeerError)):
            call(lambda done, total: 1 / (1 - rank * bool(done)))
        ash.barrier()
    dist.barrier()


def test_progress_in_a_log_is_a_few_lines(tmp_path, capsys):
    ash.save({str(n): torch.ones(10) for n in range(100)}, tmp_path, progress=True)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 10 and lines[-1] == f"saving {tmp_path}: 100% of 4,000 bytes"
    with pytest.raises(TypeError, match="progress is"):
        ash.load(tmp_path, progress="yes")
