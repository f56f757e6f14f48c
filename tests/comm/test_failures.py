"""Ranks that die, stop or never call."""

import atexit
import os
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import settings
from anyshard.comm import votes
from anyshard.comm.job import Job as Ranks
from anyshard.comm.world import current_job
from anyshard.geometry.partition import partition
from anyshard.move.packing import Packer
from anyshard.move.shards import Shards
from anyshard.tensor.reshard import single_move
from tests.support.jobs import DIED, TRANSPORTS, Job
from tests.support.tensors import ramp, sliced, world_mesh

pytestmark = pytest.mark.parametrize("transport", TRANSPORTS)


def move(rank, victim=None, fault=None, timeout=60):
    """A move of many rounds, in which `victim` meets `fault`. Returns how it ended."""
    mesh = world_mesh()
    os.environ["ANYSHARD_TIMEOUT"] = str(timeout)
    source, target = (
        sliced(ramp(64, 64), mesh, ash.Shard(0)),
        sliced(torch.zeros(64, 64), mesh, ash.Shard(1)),
    )
    packs, pack = [], Packer.pack

    def faulty(*args):
        packs.append(None)
        if rank == victim and len(packs) == 5:
            if fault is MemoryError:
                raise MemoryError("no room")
            os.kill(os.getpid(), fault)
        pack(*args)

    try:
        with mock.patch.object(Packer, "pack", faulty):
            ash.transfer(source, into=target, max_buffer_bytes=2048)
    except (ash.PeerError, MemoryError) as error:
        return type(error).__name__, getattr(error, "ranks", None), str(error)
    assert torch.equal(target.to_local(), ramp(64, 64).chunk(mesh.size(), 1)[rank])
    return "done"


def make_mesh(rank, radix=votes.RADIX):
    votes.RADIX = radix
    world_mesh()


def barrier(rank):
    dist.barrier()


def survivors_move(rank):
    mesh = ash.DeviceMesh("cpu", [0, 1])
    return sliced(ramp(3), mesh, ash.Shard(0)).full_tensor().tolist()


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_dead_rank_is_named_long_before_the_deadline(transport, has_moved):
    with Job(3, transport) as job:
        job.run(move if has_moved else make_mesh)
        job.processes[2].kill()
        job.start(move, ranks=[0, 1], timeout=600)
        for kind, ranks, text in job.finish(timeout=30):
            assert (kind, ranks) == ("PeerError", (2,)) and "rank 2 died" in text
        assert job.run(survivors_move, ranks=[0, 1]) == [[1, 2, 3]] * 2


def test_a_rank_killed_in_mid_move_is_named_and_leaves_nothing(transport):
    before = set(os.listdir("/dev/shm"))
    with Job(4, transport) as job:
        job.start(move, victim=2, fault=signal.SIGKILL, timeout=600)
        outcomes = job.finish(timeout=30, may_die=True)
        assert outcomes.pop(2) == DIED
        for _, ranks, text in outcomes:
            assert ranks == (2,) and "rank 2 died" in text and "partly written" in text
        mapped = Path(f"/proc/{job.processes[0].pid}/maps").read_text()
        assert ("memfd:anyshard" in mapped) == (transport == "auto")
    assert set(os.listdir("/dev/shm")) <= before


def test_a_rank_that_stops_in_mid_move_is_named_at_the_deadline(transport):
    with Job(3, transport) as job:
        job.run(move)
        job.start(move, victim=1, fault=signal.SIGSTOP, timeout=2)
        for kind, ranks, text in job.finish(ranks=[0, 2], timeout=30):
            assert (kind, ranks) == ("PeerTimeoutError", (1,)) and "within 2 s" in text


@pytest.mark.parametrize("radix", [2, votes.RADIX])
def test_a_rank_that_never_calls_is_named_and_nothing_breaks(transport, radix):
    with Job(4, transport) as job:
        job.run(make_mesh, radix)
        for kind, ranks, text in job.run(move, ranks=[0, 1, 3], timeout=1.5):
            assert (kind, ranks) == ("PeerTimeoutError", (2,)) and "ANYSHARD_TIMEOUT" in text
        ((kind, _, text),) = job.run(move, ranks=[2], timeout=5)  # too late
        assert kind == "PeerTimeoutError" and "stopped waiting for rank 2" in text
        job.run(barrier)
        assert job.run(move) == ["done"] * 4


def test_a_rank_that_raises_in_mid_move_is_named_and_the_next_move_works(transport):
    with Job(3, transport) as job:
        job.start(move, victim=1, fault=MemoryError, timeout=600)
        outcomes = job.finish(timeout=30)
        assert outcomes.pop(1)[0] == "MemoryError"
        for _, ranks, text in outcomes:
            assert ranks == (1,) and "MemoryError: no room" in text
        assert job.run(move) == ["done"] * 3


def exit_with_a_call_pending(rank):
    x = sliced(ramp(4), world_mesh(), ash.Shard(0))
    if rank == 0:
        os.environ["ANYSHARD_TIMEOUT"] = "600"
        mock.patch("anyshard.comm.background._GRACE_AT_EXIT", 0.1).start()
        work = x.redistribute(async_op=True)
        atexit._run_exitfuncs()
        with pytest.raises(ash.PeerError, match="leaving the job"):
            work.wait(0)


def test_a_pending_call_does_not_keep_a_process_from_exiting(transport):
    with Job(2, transport) as job:
        job.start(exit_with_a_call_pending)
        job.finish(timeout=30)


def fork_a_loader(rank):
    move(rank)
    if rank == 1 and (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    return child if rank == 1 else None


def test_a_forked_child_does_not_hide_a_death(transport):
    with Job(2, transport) as job:
        child = job.run(fork_a_loader)[1]
        try:
            job.processes[1].kill()
            job.start(move, ranks=[0], timeout=600)
            assert job.finish(timeout=30)[0][:2] == ("PeerError", (1,))
        finally:
            os.kill(child, signal.SIGKILL)


def send_junk(rank):
    world_mesh()
    address = current_job().shared.connections._directory.own
    for junk in (b"\xff" * 100, bytes(10) + (20).to_bytes(4, "little") + bytes(20)):
        with socket.create_connection((address.host, address.port)) as stranger:
            stranger.sendall(junk)
    return move(rank)


def test_connections_without_the_token_are_dropped(transport):
    with Job(2, transport) as job:
        assert job.run(send_junk) == ["done"] * 2


def without_a_group(rank, path):
    peers = Ranks(dist.FileStore(path, -1), rank, 2)
    src, dst = (ash.Sharding.replicated([r]) for r in (0, 1))
    program = single_move((3,), src, dst, torch.float32, torch.float32)
    shards = Shards([ramp(3) * (1 - rank)], partition(dst if rank else src, (3,)).holding(rank))

    def body(call):
        call.agree({})
        program.run(call, [shards], [shards])

    peers.group((0, 1)).run("a move", body)
    return shards.parts[0].tolist(), dist.is_initialized()


def test_the_transports_need_no_default_group(transport, tmp_path):
    with Job(2, transport, backend=None) as job:
        assert job.run(without_a_group, str(tmp_path / "store")) == [([1, 2, 3], False)] * 2


def test_bad_settings_are_refused(transport, monkeypatch):
    monkeypatch.setenv("ANYSHARD_TRANSPORT", f"{transport}x")
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="auto or c10d"):
        settings.shared_memory_allowed()
    with pytest.raises(ValueError, match="'soon'"):
        settings.timeout()
