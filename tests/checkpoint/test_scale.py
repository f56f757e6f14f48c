"""What a checkpoint of 3,000 tensors costs one of 1,024 ranks.

Each rank that is looked at runs the real calls, in a job whose other ranks say what it says.
"""

import os
from contextlib import contextmanager
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.checkpoint import save
from anyshard.checkpoint.convert import Conversion
from anyshard.checkpoint.snapshots import sealing
from anyshard.checkpoint.snapshots.hosts import HostMap, Hosts
from anyshard.comm import job as jobs
from anyshard.comm import votes, world
from anyshard.comm.call import Call
from anyshard.formats import manifest
from anyshard.formats.data_files import Index
from anyshard.formats.detect import open_checkpoint
from anyshard.formats.transactions.folder import FolderTransaction
from anyshard.geometry.partition import partition
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from tests.support.mirrors import Mirror
from tests.support.reads import bytes_read
from tests.support.snapshots import manager

RANKS, TENSORS, WATCHED = 1024, 3000, 700
MB = 1_000_000


def state_of(rank, size, fill=True):
    """Two in three tensors are sharded, and the rest are replicated. Each row holds its number."""
    mesh, state = ash.Mesh(list(range(size))), {}
    shardings = [ash.Sharding(mesh, [each]) for each in (ash.Replicate(), ash.Shard(0))]
    for number in range(TENSORS):
        sharding, shape = (shardings[1], (2 * RANKS, 3)) if number % 3 else (shardings[0], (4, 3))
        holding = partition(sharding, shape).holding(rank)
        rows = holding.pieces[0].box.slices[0]
        local = torch.arange(rows.start, rows.stop)[:, None].expand(-1, 3) + float(number)
        tensor = ash.ShardedTensor(shape, sharding, Shards([local * fill], holding))
        state[f"model.layers.{number // 9}.self_attn.projection_{number % 9}.weight"] = tensor
    return {"state": state, "rng": ash.PerRank(torch.full((5056,), rank % 256, dtype=torch.uint8))}


REAL_VOTE = Call._vote  # so that a rank which runs within another's call counts only for itself


@contextmanager
def as_rank(rank, size):
    """Yields the ballots that the rank casts."""
    ballots = []

    def vote(call, tally):
        ballots.append(tally.message())
        return REAL_VOTE(call, tally)

    with mock.patch.object(jobs, "Connections", type("Mirror", (Mirror,), {"size": size})):
        job = jobs.Job(dist.HashStore(), rank, size, host="127.0.0.1")
    with (
        mock.patch.object(world, "current_job", lambda: job),
        mock.patch.object(Call, "_vote", vote),
    ):
        yield ballots
    job.close()


def received(ballots, others):
    """At most. A ballot that two ranks differ in is taken to differ on all, and come twice."""
    neighbours = sum(map(len, votes.steps(RANKS)))
    pairs = zip(ballots, others, strict=False)
    costs = [len(a) * (neighbours if a == b else 2 * RANKS) for a, b in pairs]
    return sum(costs) + 2 * RANKS * sum(map(len, ballots[len(others) :]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The files that no watched rank needs are holes of the right size."""
    folder, commit, heard = tmp_path_factory.mktemp("scale") / "c", FolderTransaction.commit, {}

    def add_the_others(transaction, content):
        for rank in range(1, RANKS):
            file = transaction.site.data_file(rank)
            if rank < 8 or rank in (WATCHED, WATCHED + 1):
                with as_rank(rank, RANKS) as heard[rank]:
                    request = save.SaveRequest(folder, world.as_group(None))
                    plan = save._plan(state_of(rank, RANKS), request, "save")
                data = save._bytes_of(plan.views, 1 << 20, int)
                content.files[rank] = plan.file.write(file, data, 1 << 20)
            else:
                entry = msgspec.structs.replace(content.files[0], name=os.path.basename(file))
                with open(file, "wb") as hole:
                    hole.truncate(entry.size)
                content.files[rank] = entry
        commit(transaction, content)

    with (
        as_rank(0, RANKS) as ballots,
        mock.patch.object(FolderTransaction, "commit", add_the_others),
    ):
        ash.save(state_of(0, RANKS), folder)
    return folder, received(ballots, heard[WATCHED])


def test_a_save_has_a_small_manifest_and_small_votes(saved):
    folder, nbytes = saved
    assert len(os.listdir(folder)) == RANKS + 1
    assert (folder / manifest.NAME).stat().st_size < 1 * MB and nbytes < 2 * MB


def test_columns_are_found_to_be_interleaved_without_every_files_index(tmp_path):
    files, (rows, columns) = 64, (64 * 8, 64 * 64)
    ash.save({"w": torch.zeros(rows, columns)}, tmp_path / "whole")
    Conversion(open_checkpoint(tmp_path / "whole"), (), None).to_ours(
        str(tmp_path / "c"), 4 * rows * columns // files, int
    )
    sharding = ash.Sharding(ash.Mesh(list(range(files))), [ash.Shard(1)])
    holding = partition(sharding, (rows, columns)).holding(5)
    target = ash.ShardedTensor((rows, columns), sharding, Shards([torch.ones(rows, 64)], holding))
    with (
        as_rank(5, files),
        mock.patch.object(Call, "is_one_host", return_value=False),
        mock.patch.object(Program, "run") as exchange,
        mock.patch.object(
            Index, "_take_table", autospec=True, side_effect=Index._take_table
        ) as read,
    ):
        ash.load(tmp_path / "c", into={"w": target})
    assert exchange.call_count == 1 and read.call_count == 3


@pytest.mark.parametrize("size", [RANKS, RANKS // 2])
def test_a_rank_reads_and_receives_metadata_for_what_it_holds(saved, size):
    costs = {}
    for rank in (1, WATCHED * size // RANKS):
        into, expected = state_of(rank, size, fill=False), state_of(rank, size)
        into["rng"] = ash.PerRank(torch.zeros(5056, dtype=torch.uint8)) if size == RANKS else None
        # The holes have no headers, and a rank of a smaller job would look at some.
        with (
            as_rank(rank, size) as ballots,
            mock.patch("anyshard.checkpoint.source._HEADER_BYTES", (size == RANKS) << 20),
        ):
            before = bytes_read()
            ash.load(saved[0], into=into)
            costs[rank] = bytes_read() - before, ballots
        for ours, theirs in zip(into["state"].values(), expected["state"].values(), strict=True):
            assert torch.equal(ours.to_local(), theirs.to_local())
        assert size < RANKS or into["rng"].value.equal(expected["rng"].value)
    (_, others), (read, ballots) = costs.values()
    assert read + received(ballots, others) < 5 * MB


def warm_snapshot_costs(size, folder):
    """The frames and bytes that the first rank sends, and the files that it fetches and writes."""
    mesh, state = ash.Mesh(np.arange(size).reshape(-1, 8)), {"rng": ash.PerRank(torch.ones(9))}
    for name, placements in {
        "sharded": [ash.Shard(0), ash.Shard(0)],
        "hybrid": [ash.Replicate(), ash.Shard(0)],
        "replicated": [ash.Replicate(), ash.Replicate()],
    }.items():
        holding = partition(sharding := ash.Sharding(mesh, placements), (RANKS, 2)).holding(0)
        parts = [torch.ones(holding.shapes[0])]
        state[name] = ash.ShardedTensor((RANKS, 2), sharding, Shards(parts, holding))

    def meet(hosts, call, local_folder, run_path):
        local_folder.enter(run_path)
        HostMap.__init__(hosts, mesh.tolist())
        vars(hosts).update(folder=local_folder, rank=0, own=0, is_leader=True, close=int)

    with (
        as_rank(0, size),
        mock.patch.object(Hosts, "__init__", meet),
        mock.patch.object(sealing, "fetch_copy") as fetch,
        manager(folder, 0) as run,
    ):
        for step in (1, 2):
            run.snapshot(step, state)
        run._snapshots._wait()
        fetch.reset_mock()
        with mock.patch.object(Mirror, "send", autospec=True, side_effect=Mirror.send) as send:
            run.snapshot(3, state)
            run._snapshots._wait()
        payloads = [len(call.args[-1]) for call in send.call_args_list]
        seals = [seal.stat().st_size for seal in folder.glob("host0/*/*-0/*.seal")]
    # Two frames go to the next replicas, and the rest are votes.
    neighbours = sum(map(len, votes.steps(size)))
    return (len(payloads) - 2) / neighbours, max(payloads), fetch.call_count, sorted(seals)


def test_a_warm_snapshot_costs_a_rank_no_more_in_a_larger_job(tmp_path):
    small, large = (warm_snapshot_costs(size, tmp_path / str(size)) for size in (64, RANKS))
    votes_cast, largest_frame, fetched, seals = large
    assert votes_cast == small[0] and largest_frame < 500
    assert fetched == small[2] == 1 and len(seals) == 3 and max(seals) <= max(small[3]) + 4
