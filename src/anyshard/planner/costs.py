"""What some moves cost over all ranks, beside gathering each tensor and broadcasting it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anyshard.geometry.partition import partition
from anyshard.planner.routes import routers
from anyshard.planner.schedule import Move, schedule

_CHUNKS_TO_LIST = 20_000  # after this many, no further rank's messages are listed


@dataclass(frozen=True)
class Flow:
    """The bytes that one rank sends to another."""

    sender: int
    receiver: int
    bytes: int


@dataclass(frozen=True)
class Baseline:
    """Each tensor is gathered on the source's first rank, and sent whole to each target rank."""

    bytes_moved: int
    most_bytes_received: int
    peak_staging_bytes: int


@dataclass(frozen=True)
class Costs:
    """`bytes_moved` and `bytes_received` are always complete.

    The rest comes from the ranks in `bytes_sent`. Those are all ranks, unless there are so many
    messages that a spread of them stands in: the busiest receiver, the first, the last and so on.
    """

    ranks: int
    tensors: int
    tensor_bytes: int
    bytes_moved: int
    bytes_received: dict[int, int]
    bytes_sent: dict[int, int]
    busiest_link: Flow | None
    rounds: int
    peak_staging_bytes: int
    gather_and_broadcast: Baseline


def bytes_received(moves: Sequence[Move]) -> Counter[int]:
    """What each rank gets from others. It takes no list of pairs."""
    received: Counter[int] = Counter()
    for move, count in Counter(moves).items():
        for router in routers(move.shape, move.src, move.dst, move.cast):
            for rank in move.dst.mesh.ranks:
                received[rank] += router.elements_received(rank) * move.itemsize * count
    return received


def costs(moves: Sequence[Move], max_buffer_bytes: int) -> Costs:
    meshes = {end.mesh for move in moves for end in (move.src, move.dst)}
    ranks = sorted({rank for mesh in meshes for rank in mesh.ranks})
    received = bytes_received(moves)
    sent: dict[int, int] = {}
    links: list[Flow] = []
    rounds = staging = chunks = 0
    for rank in _spread(ranks, max(ranks, key=received.__getitem__)):
        plan = schedule(moves, rank, max_buffer_bytes)
        outgoing, incoming = plan.traffic()
        sent[rank] = sum(outgoing.values())
        links += [Flow(rank, peer, size) for peer, size in outgoing.items()]
        links += [Flow(peer, rank, size) for peer, size in incoming.items()]
        steps = [step for phase in plan.phases for step in phase.rounds]
        rounds, staging = max(rounds, len(steps)), max(staging, plan.staging_bytes)
        messages = (message for step in steps for message in (*step.sends, *step.receives))
        chunks += len(moves) + sum(len(m.chunks) + len(m.peers) for m in messages)
        if chunks > _CHUNKS_TO_LIST and len(sent) >= 2 and len(ranks) > 16:
            break
    return Costs(
        ranks=len(ranks),
        tensors=len(moves),
        tensor_bytes=sum(map(_nbytes, moves)),
        bytes_moved=received.total(),
        bytes_received={rank: received[rank] for rank in ranks},
        bytes_sent=dict(sorted(sent.items())),
        busiest_link=min(links, key=lambda k: (-k.bytes, k.sender, k.receiver), default=None),
        rounds=rounds,
        peak_staging_bytes=staging,
        gather_and_broadcast=_baseline(moves),
    )


def _spread(ranks: list[int], busiest: int) -> Iterator[int]:
    """Every rank once, in an order whose first few are a fair sample."""
    order, step = [busiest, ranks[0], ranks[-1]], len(ranks)
    while step := step // 2:
        order += ranks[::step]
    return iter(dict.fromkeys(order))


def _nbytes(move: Move) -> int:
    return math.prod(move.shape) * move.itemsize


def _baseline(moves: Sequence[Move]) -> Baseline:
    received: Counter[int] = Counter()
    for move, count in Counter(moves).items():
        root, mesh = move.src.mesh.ranks[0], move.src.mesh
        terms = math.prod(
            n for n, p in zip(mesh.shape, move.src.placements, strict=False) if p.is_partial()
        )
        own = sum(piece.box.numel for piece in partition(move.src, move.shape).holding(root).pieces)
        received[root] += (terms * _nbytes(move) - own * move.itemsize) * count
        received.update(
            {rank: _nbytes(move) * count for rank in move.dst.mesh.ranks if rank != root}
        )
    return Baseline(received.total(), max(received.values()), max(map(_nbytes, moves)))
