"""The step that a run resumes from, after roll-backs, damage, races and failed saves."""

import logging
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.checkpoint import pending_saves
from anyshard.formats import manifest
from anyshard.formats.run_folder import RunFolder
from anyshard.formats.storage.disk import Disk
from anyshard.formats.transactions.folder import FolderTransaction
from tests.support.damaged_checkpoints import flip, flip_data
from tests.support.jobs import DIED, Job, on_ranks
from tests.support.tensors import sliced, world_mesh

AUTO = ("auto",)


def state(value, mesh=None):
    full = torch.full((4, 3), float(value))
    return {"x": sliced(full, mesh, ash.Shard(0)) if mesh else full, "value": value}


def manager(path, *steps, mesh=None, **options):
    run = ash.CheckpointManager(path, signals=(), **options)
    for step in steps:
        run.save(step, state(step, mesh))
    return run


def resumed(path, mesh=None):
    """The step that a restarted job gets."""
    loaded = manager(path).load(into=(into := state(-1, mesh)))
    assert (into["x"].full_tensor() if mesh else into["x"]).eq(loaded["value"]).all()
    return loaded["value"]


def last_file(folder):
    return max(folder.glob("*.safetensors"))


DAMAGE = {
    "data": lambda folder: flip_data(last_file(folder)),
    "header": lambda folder: flip(last_file(folder), 20),
    "index": lambda folder: flip(last_file(folder), -1),
    "cut": lambda folder: os.truncate(last_file(folder), 9),
    "gone": lambda folder: last_file(folder).unlink(),
    "manifest": lambda folder: flip(folder / manifest.NAME, 90),
    "version": lambda folder: (file := folder / manifest.NAME).write_text(
        file.read_text().replace('"version":2', '"version":0')
    ),
    "no manifest": lambda folder: (folder / manifest.NAME).unlink(),
}


def test_a_roll_back_is_followed_and_its_old_steps_go_in_their_turn(tmp_path):
    run = manager(tmp_path, 10, 20, 30)
    run.load(into=state(0), step=10)
    assert resumed(tmp_path) == 30  # until the run has saved again
    run.save(15, state(15))
    assert (resumed(tmp_path), run.latest(), run.steps()) == (15, 15, [10, 15, 20, 30])
    assert run.load(step=30)["value"] == 30
    for step, steps in [(25, [10, 15, 20, 25, 30]), (35, [15, 20, 25, 30, 35])]:
        manager(tmp_path, step)
        assert (resumed(tmp_path), run.steps()) == (step, steps)
    assert manager(tmp_path, 45, 55).steps() == [35, 45, 55] and len(os.listdir(tmp_path)) == 3


def test_an_abandoned_step_counts_again_once_it_is_saved_again(tmp_path):
    run = manager(tmp_path, 10, 20, 30, 15)
    run.async_save(20, state(21)).result()
    assert resumed(tmp_path) == 21
    run.delete(20)
    assert resumed(tmp_path) == 15


def test_an_abandoned_step_counts_again_once_the_run_goes_on_from_it(tmp_path):
    run = manager(tmp_path, 10, 20, 30, 15, keep=None)
    run.load(step=30)
    run.save(35, state(35))
    flip_data(last_file(tmp_path / "step-00000035"))
    assert resumed(tmp_path) == 30


def test_a_run_does_not_start_afresh_beside_checkpoints_that_it_cannot_number(tmp_path):
    ash.save(state(1), tmp_path / "a")
    ash.save(state(1), tmp_path / "b/step-1")
    (tmp_path / "c/step-1").mkdir(parents=True)
    (tmp_path / "c/step-1/.metadata").touch()
    for name in "abc":
        with pytest.raises(ash.CheckpointError, match="it has other checkpoints"):
            manager(tmp_path / name).load(into=state(0))
    assert manager(tmp_path).load(into=state(0)) is None


@pytest.mark.parametrize("damage", ["data", "manifest", "no manifest"])
@pytest.mark.parametrize("step", [15, 40])
def test_damage_never_leads_back_to_an_abandoned_step(damage, step, tmp_path):
    run = manager(tmp_path, 10, 20, 30)
    run.load(into=state(0), step=10)
    run.save(step, state(step))
    DAMAGE[damage](tmp_path / f"step-{step:08d}")
    assert resumed(tmp_path) == 10


def test_a_save_that_fails_abandons_nothing_and_nor_does_another_runs(tmp_path):
    run = manager(tmp_path / "a", 10, 20)
    with (
        mock.patch.object(FolderTransaction, "commit", side_effect=OSError),
        pytest.raises(OSError),
    ):
        run.save(15, state(15))
    (tmp_path / "b").mkdir()
    (tmp_path / "b/step-00000020").symlink_to(run.path_of(20))
    fork = manager(tmp_path / "b", 15)
    assert (resumed(tmp_path / "a"), resumed(tmp_path / "b")) == (20, 15)
    fork.delete(20)
    assert os.listdir(fork.path) == ["step-00000015"] and run.steps() == [10, 20]


@on_ranks(2, transports=AUTO)
def test_every_rank_falls_back_past_a_damaged_step(rank, tmp_path):
    mesh = world_mesh()
    for name, damage in DAMAGE.items():
        run = manager(tmp_path / name, 1, 2, mesh=mesh, keep=2)
        if rank == 0:
            damage(tmp_path / name / "step-00000002")
        dist.barrier()
        with mock.patch.object(logging.getLogger("anyshard"), "handle") as handle:
            assert run.load(into=(into := state(0, mesh)))["value"] == 1
        assert into["x"].full_tensor().eq(1).all()
        ((record,),) = [call.args for call in handle.call_args_list]
        assert "step 2 is passed over" in record.getMessage()
        assert record.levelname == ("WARNING" if name == "no manifest" else "ERROR")
        with pytest.raises(ash.CheckpointError, match="step-00000002"):
            run.load(into=state(0, mesh), step=2)
        run.save(3, state(3, mesh))  # the damaged step must not push out the sound one
        assert 1 in run.steps()


@on_ranks(2, transports=AUTO)
def test_a_run_falls_back_from_damage_that_shows_while_ranks_exchange_boxes(rank, tmp_path):
    run, mesh = manager(tmp_path), world_mesh()
    for step in (1, 2):
        run.save(step, {"x": sliced(torch.full((600, 1000), float(step)), mesh, ash.Shard(0))})
    if rank == 0:
        flip_data(last_file(tmp_path / "step-00000002"))
    dist.barrier()
    for may_map in (True, False):
        columns = sliced(torch.zeros(600, 1000), mesh, ash.Shard(1))
        with mock.patch("anyshard.checkpoint.mapped.is_possible", return_value=may_map):
            run.load(into={"x": columns})
        assert columns.full_tensor().eq(1).all()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_run_whose_steps_are_all_damaged_does_not_start_afresh(damage, tmp_path):
    run = manager(tmp_path, 1)
    DAMAGE[damage](tmp_path / "step-00000001")
    with pytest.raises(ash.CheckpointError, match=r"(?s)no step of .* step 1: "):
        run.load(into=state(0))
    run.delete(1)
    assert run.load() is None and not os.listdir(tmp_path)


def test_only_damage_is_fallen_back_from(tmp_path):
    run = manager(tmp_path, 1)
    run.save(2, {"x": torch.ones(1), "y": torch.ones(2)})
    with pytest.raises(ash.MismatchError, match="'x' has shape"):
        run.load(into=state(0))
    flip_data(last_file(tmp_path / "step-00000002"))
    with pytest.raises(ash.CheckpointError, match="may have filled 'y'"):
        run.load(into={"y": torch.zeros(2)}, strict=False)


def test_a_step_that_has_lost_its_manifest_is_never_deleted(tmp_path):
    manager(tmp_path, 1, 2)
    os.rename(tmp_path / "step-00000002" / manifest.NAME, tmp_path / "moved")
    run = manager(tmp_path, 3, 4, keep=1)
    os.rename(tmp_path / "moved", tmp_path / "step-00000002" / manifest.NAME)
    assert run.steps() == [2, 4] and run.load(step=2)["value"] == 2


def test_a_deletion_that_was_cut_short_is_finished(tmp_path):
    run, remove = manager(tmp_path, 1), Disk.remove

    def die_after_the_manifest(disk, paths):
        remove(disk, paths)
        raise KeyboardInterrupt

    with (
        mock.patch.object(Disk, "remove", die_after_the_manifest),
        pytest.raises(KeyboardInterrupt),
    ):
        RunFolder(run.path).delete(1)
    assert run.load() is None
    assert manager(tmp_path, 2).steps() == [2] and len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("method", ["names", "sizes", "open", "kind"])
def test_a_load_gets_a_checkpoint_whenever_another_process_replaces_it(method, tmp_path):
    real = getattr(Disk, method)
    for moment in range(1, 8):
        writer, calls = manager(path := tmp_path / str(moment), 1, keep=1), []

        def overtaken(*args, calls=calls, moment=moment, writer=writer):
            result = real(*args)
            calls.append(args)
            if len(calls) == moment:
                writer.save(2, state(2))
            return result

        with mock.patch.object(Disk, method, overtaken):
            assert resumed(path) in (1, 2)


@on_ranks(2, transports=AUTO)
def test_milestones_are_kept_and_any_step_can_be_deleted(rank, tmp_path):
    run = manager(tmp_path, *range(1, 9), mesh=world_mesh(), keep=2, keep_every=3)
    assert run.steps() == [3, 6, 7, 8]
    run.delete(3), run.delete(8)
    assert run.steps() == [6, 7] and len(os.listdir(tmp_path)) == 2
    with pytest.raises(FileNotFoundError, match="step-00000003"):
        run.delete(3)
    with pytest.raises(ash.MismatchError, match="path"):
        run.delete(6 + rank)
    with pytest.raises(ValueError, match="keep_every"):
        manager(tmp_path, keep_every=0)


@on_ranks(2, transports=AUTO)
def test_a_failed_async_save_is_raised_once(rank, tmp_path):
    (tmp_path / "step-00000001").touch()
    words = r"(?s)earlier async_save has failed.*step-00000001.* is a file"
    with pytest.raises(ash.CheckpointError, match=words), manager(tmp_path) as run:
        run.async_save(1, state(1))
    with manager(tmp_path) as run:
        for save in (run.save, run.async_save):
            future = run.async_save(1, state(1))
            pending_saves.wait_for_saves()
            assert rank or future.exception()  # one rank alone has looked
            with pytest.raises(ash.CheckpointError, match=words):
                save(2, state(2))
        assert run.async_save(1, state(1)).exception()
        run.save(3, state(3))
    assert run.steps() == [3]
    ash.async_save(state(1), run.path_of(1))
    with pytest.raises(ash.CheckpointError, match=words):
        ash.save(state(1), tmp_path / "other")
    ash.save(state(1), tmp_path / "other")
    with pytest.raises(ZeroDivisionError) as caught, manager(tmp_path) as run:
        run.async_save(1, state(1))
        raise ZeroDivisionError
    assert "is a file" in caught.value.__notes__[0]


def signal_after_the_last_question(rank, path, number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with ash.CheckpointManager(path, signals=[number]) as run:
        assert not run.should_stop()
        os.kill(os.getpid(), number)
        run.async_save(1, state(1))


def test_a_signal_that_was_never_reported_takes_effect_at_close(tmp_path):
    with Job(1) as job:
        results = job.run(signal_after_the_last_question, tmp_path, signal.SIGTERM, may_die=True)
        job.processes[0].join(10)
        assert (results, job.processes[0].exitcode) == ([DIED], -signal.SIGTERM)
    assert resumed(tmp_path) == 1
    with Job(1) as job, pytest.raises(Exception, match="KeyboardInterrupt"):
        job.run(signal_after_the_last_question, tmp_path, signal.SIGINT)
