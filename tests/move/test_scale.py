"""What a move costs one rank, counted as the job grows: 1,024 ranks simulated, and 48 for real.

The move passes each rank's shard to the next rank, so a rank has two partners at every size.
"""

import math
import os
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import anyshard as ash
from anyshard.comm import job as jobs
from anyshard.comm import votes
from anyshard.comm.connections import Kind
from anyshard.geometry.partition import partition
from anyshard.move import program
from anyshard.move.dtypes import make_move
from anyshard.move.shards import Shards
from anyshard.runtime import memory, processes
from tests.support.jobs import Job
from tests.support.mirrors import Mirror


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "copy_" in str(func)
        return func(*args, **kwargs or {})


def cost_of_a_shift(job, length, is_shared=False):
    """What arrived, how, and the frames, copies and plans of a run after the first."""
    shape, ranks = (job.size * length,), list(job.everyone)
    ends = [
        ash.Sharding(ash.Mesh(order), [ash.Shard(0)]) for order in (ranks, ranks[1:] + ranks[:1])
    ]
    source, target = (
        Shards([torch.full((length,), value)], partition(end, shape).holding(job.rank))
        for end, value in zip(ends, (float(job.rank), -1.0), strict=True)
    )
    if is_shared:
        source.parts[0].share_memory_()
    shift = program.Program([make_move(shape, *ends, torch.float32, torch.float32)])

    def body(call):
        call.agree({"move": "a shift"})
        return shift.run(call, [source], [target])

    group, connections = job.group(job.everyone), job.shared.connections
    group.run("a move", body)
    with (
        mock.patch.object(connections, "send", wraps=connections.send) as send,
        mock.patch.object(processes, "_vectors", wraps=processes._vectors) as reads,
        mock.patch.object(memory, "move_bytes", wraps=memory.move_bytes) as moves,
        mock.patch.object(program, "schedule", side_effect=AssertionError),
        Copies() as copies,
    ):
        (way,) = group.run("a move", body).received_by
    frames = Counter(Kind(c.args[1]).name for c in send.call_args_list if c.args[1] != Kind.WAITING)
    large_reads = sum(c.args[0].run > 16 for c in reads.call_args_list)
    return (
        target.parts[0].unique().item(),
        way,
        frames,
        copies.count + moves.call_count + large_reads,
    )


DIRECT = {"OFFER": 1, "READ": 1, "UNCHANGED": 1}
WAYS = {  # elements, whether they are in shared memory, frames besides the vote's, and copies
    "Unix socket": (16, False, {"DATA": 1}, 2),
    "shared memory": (5000, False, {"FILLED": 1, "EMPTIED": 1}, 2),
    "process_vm_readv": (50_000, False, DIRECT, 1),
    "mapped memory": (50_000, True, DIRECT, 1),
}


def neighbours(size):
    """How many ranks one sends its vote to."""
    return sum(map(len, votes.steps(size)))


@pytest.mark.parametrize("size", [4, 32, 256, 1024])
@pytest.mark.parametrize("way", WAYS)
def test_a_warm_move_costs_one_vote_and_the_same_at_every_size(size, way, monkeypatch):
    monkeypatch.setattr(jobs, "Connections", type("Mirror", (Mirror,), {"size": size}))
    job, (length, is_shared, frames, copies) = (
        jobs.Job(dist.HashStore(), 2, size, host="127.0.0.1"),
        WAYS[way],
    )
    cost = cost_of_a_shift(job, length, is_shared)
    assert cost == (2, way, {"VOTE": neighbours(size), **frames}, copies)
    assert neighbours(size) <= (votes.RADIX - 1) * math.ceil(math.log(size, votes.RADIX))
    connections = job.shared.connections
    assert len(connections.outlets) + len(connections.inlets) <= 2 * (neighbours(size) + 1)
    job.close()


kept = []


def real_costs(rank, size, path, ways):
    before = len(os.listdir("/proc/self/fd"))
    kept.append(job := jobs.Job(dist.FileStore(path, -1), rank, size, host="127.0.0.1"))
    costs = [cost_of_a_shift(job, *WAYS[way][:2]) for way in ways]
    return costs, len(os.listdir("/proc/self/fd")) - before


@pytest.mark.parametrize("transport", ["auto", "c10d"])
def test_48_real_ranks_connect_only_to_their_partners_and_the_votes_neighbours(transport, tmp_path):
    size, ways = 48, list(WAYS) if transport == "auto" else ["shared memory"]
    with Job(size, transport, backend=None) as job:
        results = job.run(real_costs, size, str(tmp_path / "store"), ways)
    for rank, (costs, descriptors) in enumerate(results):
        for way, cost in zip(ways, costs, strict=True):
            expected = (way, *WAYS[way][2:]) if transport == "auto" else ("gloo", {}, 0)
            frames = {"VOTE": neighbours(size), **expected[1]}
            assert cost == ((rank - 1) % size, expected[0], frames, expected[2])
        # Besides the connections: listeners, pollers, and shared memory or Gloo's pairs.
        assert descriptors <= 2 * (neighbours(size) + 1) + 12 < size
