"""Schedules, run by the executors under NCCL's rules and compared with a dense oracle."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

import anyshard as ash
from anyshard.geometry.partition import partition
from anyshard.move import program
from anyshard.move.dtypes import make_move
from anyshard.move.shards import Shards
from anyshard.move.transports.accelerator import Accelerator
from anyshard.planner.costs import bytes_received
from anyshard.planner.schedule import schedule
from tests.support import nccl, oracle


def flat(offsets):
    return ash.Sharding(ash.Mesh.from_shape([len(offsets)]), [ash.Flat(offsets=offsets)])


def on(ranks, *placements):
    return ash.Sharding(ash.Mesh(ranks), placements)


def numbers(text):
    return [int(word) for word in text.split()]


@pytest.mark.parametrize(
    ("src", "dst", "rows"),
    [
        ("0 10 20 30", "0 10 20 30", "10 0 0 0 / 0 10 0 0 / 0 0 10 0 / 0 0 0 10"),
        ("0 3 17 18", "0 10 20 30", "3 0 0 0 / 7 7 0 0 / 0 1 0 0 / 0 2 10 10"),
        ("0 10 20 30", "0 3 17 18", "3 7 0 0 / 0 7 1 2 / 0 0 0 10 / 0 0 0 10"),
        ("0 7 11 25", "0 10 17 18", "7 0 0 0 / 3 1 0 0 / 0 6 1 7 / 0 0 0 15"),
        (
            "0 7 14 21 28 35",
            "0 7 14 21 28 35",
            "7 0 0 0 0 0 / 0 7 0 0 0 0 / 0 0 7 0 0 0 / 0 0 0 7 0 0 / 0 0 0 0 7 0 / 0 0 0 0 0 5",
        ),
        (
            "0 0 10 11 28 40",
            "0 7 14 21 28 35",
            "0 0 0 0 0 0 / 7 3 0 0 0 0 / 0 1 0 0 0 0 / 0 3 7 7 0 0 / 0 0 0 0 7 5 / 0 0 0 0 0 0",
        ),
    ],
)
def test_split_sizes_of_flat_ranges(src, dst, rows):
    matrix = np.array([numbers(row) for row in rows.split("/")])
    plan = ash.plan((40,), flat(numbers(src)), flat(numbers(dst)), itemsize=4)
    for rank in range(len(matrix)):
        assert plan.split_sizes(rank) == (matrix[rank].tolist(), matrix[:, rank].tolist())
    assert plan.bytes_moved == 4 * (40 - matrix.trace())


def shards_of(arrays, sharding, shape, rank, dtype):
    holding = partition(sharding, shape).holding(rank)
    parts = [torch.tensor(array, dtype=dtype) for array in arrays] or [torch.empty(0, dtype=dtype)]
    return Shards(parts, holding)


def run_under_nccls_rules(moves, sources, targets, cap):
    def body(call):
        call.gather(None)
        own = sources[call.rank], targets[call.rank]
        return program.Program(moves).run(call, *own, cap, nccl.DEVICE)

    with nccl.ranks_on_nccl(len(sources)) as (fabric, run):
        for traffic in run(body):
            assert traffic.received_by.keys() <= {"nccl"}
            assert sum(traffic.received_by.values()) == traffic.bytes_received
    return fabric


def test_nccls_rules_catch_a_rank_that_sends_before_it_receives(monkeypatch):
    def one_by_one(self, mail, operations):
        ordered = sorted(operations, key=lambda operation: not operation.is_send)
        monkeypatch.setattr(mail, "timeout", 0.2)
        return [work for operation in ordered for work in launch(self, mail, [operation])]

    launch, (src, dst) = Accelerator.launch, (on([0, 1], ash.Shard(dim)) for dim in (0, 1))
    moves = [make_move((2, 2), src, dst, torch.float32, torch.float32)]
    sources, targets = (
        {
            r: [Shards.empty(partition(end, (2, 2)).holding(r), torch.float32, nccl.DEVICE)]
            for r in (0, 1)
        }
        for end in (src, dst)
    )
    run_under_nccls_rules(moves, sources, targets, 1 << 20)
    monkeypatch.setattr(Accelerator, "launch", one_by_one)
    with pytest.raises(ash.PeerTimeoutError):
        run_under_nccls_rules(moves, sources, targets, 1 << 20)


@pytest.mark.parametrize("seed", range(40))
def test_state_dicts_arrive_without_deadlock_under_the_cap(seed, monkeypatch):
    monkeypatch.setattr(Accelerator, "runs_collectives", seed % 2 == 0)
    rng = random.Random(seed)
    for _ in range(6):
        world = rng.choice([2, 3, 4, 6, 8])
        cases = [oracle.random_move(rng, world) for _ in range(rng.randint(1, 6))]
        kinds = [torch.float32, torch.float32, torch.float64, torch.float16]
        dtypes = [(rng.choice(kinds), rng.choice(kinds)) for _ in cases]
        moves = [make_move(*case, *pair) for case, pair in zip(cases, dtypes, strict=True)]
        fulls = [(np.arange(math.prod(m.shape)) % 199.0 + 1).reshape(m.shape) for m in moves]
        reduces = any(move.src.is_partial for move in moves)
        cap = rng.choice([128 * world if reduces else 64, 2000, 1 << 20])
        message_bytes = rng.choice([64, 1 << 20])
        plans = {rank: schedule(moves, rank, cap, message_bytes) for rank in range(world)}
        if not any(move.reduced_as for move in moves) and len({m.itemsize for m in moves}) == 1:
            totals = {rank: sum(plan.traffic()[1].values()) for rank, plan in plans.items()}
            assert bytes_received(moves) == Counter(totals)
        sources, targets = {}, {}
        for rank, plan in plans.items():
            assert plan.staging_bytes <= cap
            sources[rank], targets[rank] = [], []
            for (shape, src, dst), full, (old, new) in zip(cases, fulls, dtypes, strict=True):
                sources[rank].append(
                    shards_of(oracle.dense_terms(full, src, rank), src, shape, rank, old)
                )
                junk = oracle.dense_parts(np.full(shape, np.nan), dst, rank)
                targets[rank].append(shards_of(junk, dst, shape, rank, new))
        monkeypatch.setattr(program, "DEVICE_MESSAGE_BYTES", message_bytes)
        run_under_nccls_rules(moves, sources, targets, cap)
        for i, (move, full) in enumerate(zip(moves, fulls, strict=True)):
            parts = {r: [p.double().numpy() for p in targets[r][i].parts] for r in range(world)}
            for rank in move.dst.mesh.ranks:
                got = oracle.reduce_terms(parts, move.dst, rank)
                for a, b in zip(got, oracle.dense_parts(full, move.dst, rank), strict=False):
                    np.testing.assert_array_equal(a, b, err_msg=str(move))


@pytest.mark.parametrize("seed", range(10))
def test_a_rank_receives_only_what_it_lacks(seed):
    rng = random.Random(seed)
    for _ in range(30):
        shape, src, dst = oracle.random_move(rng, world=6, partial=False)
        plan, full = (
            ash.plan(shape, src, dst, itemsize=1),
            np.arange(math.prod(shape)).reshape(shape),
        )
        total = 0
        for rank in range(6):
            has, wants = (
                {i for part in oracle.dense_parts(full, end, rank) for i in np.ravel(part)}
                for end in (src, dst)
            )
            received = plan.split_sizes(rank)[1]
            assert (received[rank], sum(received)) == (len(wants & has), len(wants))
            total += len(wants - has)
        assert plan.bytes_moved == total


R, S0, S1 = ash.Replicate(), ash.Shard(0), ash.Shard(1)
SQUARE = np.arange(16).reshape(4, 4)


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (on([0, 1], R), on([2, 3], S0)),
        (on([0, 1], R), on([2, 3], R)),
        (on([0, 1, 2, 3], R), on([4], R)),
        (on([0, 1, 2, 3], R), on([[4, 5], [6, 7]], S0, S1)),
        (on(SQUARE, R, S1), on(SQUARE + 16, S0, S1)),
        (on(SQUARE, R, S0), on(SQUARE + 16, S0, R)),
        (on(SQUARE, R, S0), on(SQUARE, R, S1)),
        (ash.Sharding.from_boxes((r, (0, 0), (64, 64)) for r in (0, 1)), on([2, 3], S1)),
    ],
)
def test_replicas_share_the_sending(src, dst):
    plan = ash.plan((64, 64), src, dst)
    assert len({sum(plan.schedule(rank).traffic()[0].values()) for rank in src.mesh.ranks}) == 1


def test_an_all_reduce_moves_what_a_ring_would():
    plan = ash.plan((64,), on(range(8), ash.Partial()), on(range(8), R), itemsize=1)
    assert plan.bytes_moved == 2 * 7 * 64
    assert [phase.kind for phase in plan.schedule(3).phases] == ["reduce_scatter", "all_gather"]


def test_collectives_stay_within_their_axis():
    (phase,) = ash.plan((9, 9), on(SQUARE, S1, S0), on(SQUARE, S1, R)).schedule(6).phases
    assert (phase.kind, phase.ranks) == ("all_gather", (4, 5, 6, 7))


def test_a_shard_becomes_a_term_of_a_sum_where_it_is():
    assert ash.plan((8,), on([0, 1], S0), on([0, 1], ash.Partial())).bytes_moved == 0


def test_small_tensors_share_one_message():
    move = make_move((4, 4), on([0, 1], S0), on([0, 1], S1), torch.float32, torch.float32)
    ((step,),) = [phase.rounds for phase in schedule([move] * 2000, 0).phases]
    assert [message.nbytes for message in (*step.sends, *step.receives)] == [32000, 32000]


def test_one_rank_plans_without_visiting_the_others(monkeypatch):
    mesh = ash.Mesh.from_shape((128, 128))
    visits, coordinate = [], ash.Mesh.coordinate
    monkeypatch.setattr(ash.Mesh, "coordinate", lambda *a: visits.append(a) or coordinate(*a))
    plan = ash.plan((4096, 4096), ash.Sharding(mesh, [S0, S1]), ash.Sharding(mesh, [S1, S0]))
    assert plan.schedule(130).traffic() == ({257: 4096}, {257: 4096})
    assert len(visits) < 20


def test_a_cap_that_cannot_work_says_what_would():
    plan = ash.plan((8,), on(range(4), ash.Partial()), on(range(4), S0), max_buffer_bytes=64)
    with pytest.raises(ValueError, match=r"max_buffer_bytes=64 .* needs 192"):
        plan.schedule(0)
