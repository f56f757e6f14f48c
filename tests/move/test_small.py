"""Small moves among a few ranks of one host: one exchange on the board, or none but the vote."""

import random
import time
from collections import Counter
from unittest import mock

import torch

import anyshard as ash
from anyshard.comm.connections import Kind
from anyshard.comm.world import current_job
from anyshard.move.executors.small import SmallExchange
from anyshard.move.packing import Packer
from tests.support.jobs import Job, on_ranks
from tests.support.tensors import ramp, sliced, world_mesh

S0, S1, R, P = ash.Shard(0), ash.Shard(1), ash.Replicate(), ash.Partial()
AUTO = ["auto"]


def frames_of(work):
    connections = current_job().shared.connections
    with mock.patch.object(connections, "send", wraps=connections.send) as send:
        work()
    kinds = Counter(Kind(call.args[1]).name for call in send.call_args_list)
    return {name: count for name, count in kinds.items() if name not in ("WAITING", "UNMAP")}


@on_ranks(3, transports=AUTO)
def test_a_warm_move_needs_only_its_vote_and_a_transfer_one_signal_more(rank):
    mesh, full = world_mesh(), ramp(96, 100)
    for old, new in ((S0, S1), (S0, R), (P, S0)):
        x, y = sliced(full, mesh, old), sliced(torch.zeros_like(full), mesh, new)
        for _ in range(3):
            x.redistribute(mesh, [new])
            ash.transfer(x, into=y)
        assert frames_of(lambda x=x, new=new: x.redistribute(mesh, [new])) == {"VOTE": 2}
        assert frames_of(lambda x=x, y=y: ash.transfer(x, into=y)) == {"VOTE": 2, "FILLED": 2}


@on_ranks(3, transports=AUTO)
def test_no_page_is_written_while_a_slow_rank_reads_it(rank):
    mesh, shared, own = world_mesh(), random.Random(0), random.Random(rank)
    source = ash.Sharding(ash.Mesh([0]), [R])
    unpack = Packer.unpack

    def slowly(*args):
        time.sleep(0.003 * (own.random() < 0.2))
        unpack(*args)

    with mock.patch.object(Packer, "unpack", slowly):
        for step in range(120):
            full = ramp(shared.choice([60, 300, 1500]), 100) + step
            if shared.random() < 0.5:  # where the sender receives nothing
                x = ash.distribute_tensor(full, source, src_data_rank=None)
            else:
                x = sliced(full, mesh, shared.choice([S0, P]))
            assert torch.equal(x.redistribute(mesh, [S1]).to_local(), full.chunk(3, 1)[rank])


def leave_at_once(rank, is_warm):
    x = sliced(full := ramp(96, 100), world_mesh(), S0)
    for _ in range(3 * is_warm):
        x.full_tensor()
    finish = SmallExchange.finish

    def late(*args):
        time.sleep(0.3 * rank)
        current_job().shared.connections.pump(0, current_job().shared.connections.news)
        finish(*args)

    with mock.patch.object(SmallExchange, "finish", late):
        assert torch.equal(x.full_tensor(), full)
    current_job().close()


def test_a_rank_may_leave_while_another_reads_its_page():
    for is_warm in (False, True):
        with Job(2) as job:
            job.run(leave_at_once, is_warm)
