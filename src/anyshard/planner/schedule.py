"""Turns the routes of many tensors into one rank's messages and rounds, under a memory cap.

All ranks number rounds alike without talking, and a message is in the same round at both ends.
A pair exchanges at most one message each way in a round. So a rank may post a round as one batch
and wait for it, as NCCL requires: the earliest unfinished round can always finish.

Two rounds are in flight at a time, so that packing overlaps with delivery. Each of them may use a
quarter of the cap for sending and a quarter for receiving.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Box, Shape, as_int
from anyshard.geometry.box_map import BoxMap
from anyshard.geometry.partition import Piece
from anyshard.geometry.sharding import Sharding
from anyshard.planner.routes import Ranks, RoutedBox, Router, Routes, routers

DEFAULT_BUFFER_BYTES = 256 << 20
HOST_MESSAGE_BYTES = 4 << 20  # small enough to be unpacked from the cache that packing filled
DEVICE_MESSAGE_BYTES = 64 << 20
ALIGNMENT = 16  # of a message in a buffer: the widest element

Kind = Literal["exchange", "all_to_all", "all_gather", "reduce", "reduce_scatter"]


class Move(NamedTuple):
    """One tensor to move, with what the planner must know about its elements."""

    shape: Shape
    src: Sharding
    dst: Sharding
    itemsize: int  # as sent
    dtype: Any = None  # as sent; a collective reduces one at a time
    cast: bool = False
    scratch: int = 0  # bytes of working memory per element being reduced
    reduced_as: tuple[int, Any] | None = None  # the itemsize and dtype of the target, if cast
    into: tuple[Shape, BoxMap] | None = None  # the target's shape, if a box goes to another place


def second_leg(move: Move) -> Move:
    """`move` as it goes on after a reduction: from target to target, in their dtype."""
    if move.reduced_as is None:
        return move
    return move._replace(itemsize=move.reduced_as[0], dtype=move.reduced_as[1])


Spot = tuple[int, Shape]  # a local tensor's number, and an index into it


class Chunk(NamedTuple):
    """A box of one tensor within a message, and where this rank keeps it."""

    move: int
    sizes: Shape
    source: Spot | None
    target: Spot | None
    offset: int = 0  # in the message, in bytes


class Message(NamedTuple):
    """Sent to each of `peers`; or received from each, to be reduced if they are several."""

    peers: Ranks
    nbytes: int
    chunks: tuple[Chunk, ...]
    is_last: bool  # of those that these ranks exchange in the phase


class Round(NamedTuple):
    """The messages and local copies that one rank does together."""

    number: tuple[int, int]
    sends: list[Message]
    receives: list[Message]
    copies: list[Chunk]  # within this rank, made while the messages travel


class Uncut(NamedTuple):
    """All the boxes of a phase between two sides, uncut, for an executor that needs no buffer."""

    moves: Sequence[Move] = ()
    cells: Sequence[tuple[int, RoutedBox]] = ()  # each with the index of its move
    nbytes: int = 0

    def chunks(self) -> list[Chunk]:
        return [Chunk(i, *_placed(self.moves[i], cell, cell.box)) for i, cell in self.cells]


@dataclass
class SchedulePhase:
    """Rounds of one kind. A phase ends before the next one starts.

    In an `all_gather` or a `reduce_scatter`, all of `ranks` have the same rounds and know every
    message's size, so a transport may run each round as that collective.
    """

    kind: Kind
    second_leg: bool  # reads the targets, which an earlier phase has partly filled
    reduction: tuple[str, int]
    ranks: Ranks = ()
    moves: list[int] = field(default_factory=list)
    copies: list[Chunk] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    scratch_bytes: int = 0
    message_bytes: int = 0  # the most that one may have
    # The same boxes again, not cut into rounds.
    sent: dict[int, Uncut] = field(default_factory=dict)
    received: dict[Ranks, Uncut] = field(default_factory=dict)
    kept: Uncut = Uncut()  # noqa: RUF009


@dataclass(frozen=True)
class Schedule:
    """One rank's part in some moves, as phases of rounds."""

    rank: int
    zeroed: list[int]  # the moves whose targets start from zeros
    phases: list[SchedulePhase]

    def traffic(self) -> tuple[dict[int, int], dict[int, int]]:
        """The bytes sent to, and received from, each other rank."""
        totals: tuple[dict[int, int], dict[int, int]] = defaultdict(int), defaultdict(int)
        for phase in self.phases:
            for step in phase.rounds:
                for total, messages in zip(totals, (step.sends, step.receives), strict=True):
                    for message in messages:
                        for peer in message.peers:
                            total[peer] += message.nbytes
        totals[1].pop(self.rank, None)
        return dict(totals[0]), dict(totals[1])

    @property
    def staging_bytes(self) -> int:
        """The most memory that buffers take at any time."""
        steps = [step for phase in self.phases for step in phase.rounds]
        sent = [sum(aligned(m.nbytes) for m in step.sends) for step in steps]
        received = [
            sum(aligned(m.nbytes) for m in step.receives for p in m.peers if p != self.rank)
            for step in steps
        ]
        scratch = max((phase.scratch_bytes for phase in self.phases), default=0)
        return 2 * (max(sent, default=0) + max(received, default=0)) + scratch


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def lay_out(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Where things of these sizes start in one buffer, and the buffer's size."""
    starts, end = [], 0
    for size in sizes:
        starts.append(end)
        end += aligned(size)
    return starts, end


def check_cap(max_buffer_bytes: int) -> int:
    if (cap := as_int(max_buffer_bytes, "max_buffer_bytes")) < 4 * ALIGNMENT:
        raise InvalidValueError(f"max_buffer_bytes must be at least {4 * ALIGNMENT}: got {cap}")
    return cap


def schedule(
    moves: Sequence[Move],
    rank: int,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    message_bytes: int = HOST_MESSAGE_BYTES,
    has_collectives: bool = False,
    omitted: Container[int] = (),
) -> Schedule:
    """`rank`'s part in `moves`. Every rank must pass the same arguments, `rank` aside.

    Args:
        has_collectives: whether an all-to-all had best go to all peers at once, in small messages.
        omitted: the moves that are carried out in some other way.
    """
    cap = check_cap(max_buffer_bytes)
    groups: dict[_PhaseKey, list[tuple[int, Router]]] = defaultdict(list)
    known: dict[int, list[tuple[_PhaseKey, Router, bool]]] = {}  # by a move's id: many are one
    zeroed = []
    for index, move in enumerate(moves):
        if index in omitted:
            continue
        if (legs := known.get(id(move))) is None:
            legs = known[id(move)] = _legs(move, rank, has_collectives)
        for key, router, starts_from_zeros in legs:
            groups[key].append((index, router))
            if starts_from_zeros:
                zeroed.append(index)
    # Buffers are kept from phase to phase, so every phase leaves room for a reduction's scratch.
    scratch = max((-(-move.scratch // move.itemsize) for move in moves if move.scratch), default=0)
    limits = _Limits(cap, message_bytes, scratch)
    ordered = sorted(groups.items(), key=lambda group: group[0].second_leg)
    phases = [_phase(key, legs, moves, rank, limits) for key, legs in ordered]
    return Schedule(rank, zeroed, [phase for phase in phases if phase.copies or phase.rounds])


class _Limits(NamedTuple):
    cap: int
    message_bytes: int
    scratch: int  # bytes of working memory per byte being reduced

    def for_phase(self, phase: SchedulePhase) -> tuple[int, int]:
        """The size of a message, and how many peers a rank talks to each way in one round."""
        peers = max(len(phase.ranks) - 1, 1)
        # A reduction has a peer at least, so its scratch is at most this many quarters.
        quarter = self.cap // (4 + self.scratch)
        size = min(quarter // peers, self.message_bytes)
        if phase.kind == "exchange":  # fewer peers at a time, rather than tiny messages
            size = max(size, min(quarter, HOST_MESSAGE_BYTES))
        elif phase.kind in ("all_gather", "all_to_all") and size < ALIGNMENT:
            size = min(quarter, ALIGNMENT)
        size -= size % ALIGNMENT
        if not size:
            raise InvalidValueError(
                f"max_buffer_bytes={self.cap} is too small for a reduction among "
                f"{len(phase.ranks)} ranks; it needs {ALIGNMENT * peers * (4 + self.scratch)}"
            )
        return size, quarter // size


class _PhaseKey(NamedTuple):
    kind: Kind
    second_leg: bool
    mesh: str = ""
    crossed: Shape = ()
    summed: Shape = ()
    reduction: tuple[str, int] = ("sum", 1)
    dtype: Hashable = None


def _legs(move: Move, rank: int, has_collectives: bool) -> list[tuple[_PhaseKey, Router, bool]]:
    """Each leg's phase and router, and whether `rank` must first clear its target."""
    found = routers(move.shape, move.src, move.dst, move.cast, move.into)
    return [
        (
            _phase_key(router, leg == 1, move, has_collectives),
            router,
            leg == 0 and router.starts_from_zeros(rank),
        )
        for leg, router in enumerate(found)
    ]


def _phase_key(router: Router, second_leg: bool, move: Move, has_collectives: bool) -> _PhaseKey:
    """Legs with equal keys share their messages."""
    mesh, crossed = router.src.mesh, tuple(router.crossed or ())
    if router.summed:
        kind: Kind = "reduce_scatter" if router.is_reduce_scatter else "reduce"
        summed, dtype = tuple(router.summed), move.dtype if router.is_reduce_scatter else None
        return _PhaseKey(kind, False, mesh.digest, crossed, summed, router.reduction, dtype)
    if router.is_all_gather:
        return _PhaseKey("all_gather", second_leg, mesh.digest, crossed)
    if has_collectives and router.is_all_to_all:
        return _PhaseKey("all_to_all", second_leg, mesh.digest, crossed)
    return _PhaseKey("exchange", second_leg)


def _phase(
    key: _PhaseKey,
    legs: list[tuple[int, Router]],
    moves: Sequence[Move],
    rank: int,
    limits: _Limits,
) -> SchedulePhase:
    phase = SchedulePhase(
        key.kind, key.second_leg, key.reduction, moves=[index for index, _ in legs]
    )
    if key.second_leg:
        moves = [second_leg(move) for move in moves]
    routes: dict[Router, Routes] = {}
    sends: dict[int, list[tuple[int, RoutedBox]]] = defaultdict(list)
    receives: dict[Ranks, list[tuple[int, RoutedBox]]] = defaultdict(list)
    for index, router in legs:
        if router not in routes:
            routes[router] = router.routes(rank)
        for peer, cells in routes[router].sends.items():
            for cell in cells:
                sends[peer].append((index, cell))
        for senders, cells in routes[router].receives.items():
            for cell in cells:
                receives[senders].append((index, cell))
    own = receives.pop((rank,), [])

    meshes = {end.mesh.digest: end.mesh for r in routes for end in (r.src, r.dst)}.values()
    if key.crossed:
        (mesh,) = meshes
        phase.ranks = mesh.through(rank if rank in mesh else mesh.ranks[0], key.crossed).ranks
    else:
        phase.ranks = tuple(sorted({member for mesh in meshes for member in mesh.ranks}))
    size, width = limits.for_phase(phase)
    phase.message_bytes = size
    if phase.kind == "all_gather" and width < len(phase.ranks) - 1:
        phase.kind = "exchange"
    position = {member: i for i, member in enumerate(phase.ranks)}

    def batch(sender: int, receiver: int) -> int:
        """Which set of `width` peers a pair is in, when a rank can't talk to all at once."""
        return ((position[receiver] - position[sender] - 1) % len(position)) // width

    outgoing: dict[tuple[int, int], dict[tuple[int, tuple[Chunk, ...], bool], list[int]]] = {}
    incoming: dict[tuple[int, int], list[Message]] = defaultdict(list)
    for peer, listed in sends.items():
        messages, phase.sent[peer] = _pack(listed, moves, size)
        for turn, contents in enumerate(messages):
            outgoing.setdefault((turn, batch(rank, peer)), {}).setdefault(contents, []).append(peer)
    for senders, listed in sorted(receives.items()):
        messages, phase.received[senders] = _pack(listed, moves, size)
        for turn, contents in enumerate(messages):
            number = (turn, 0 if key.summed else batch(senders[0], rank))
            incoming[number].append(Message(senders, *contents))
            if key.summed:
                phase.scratch_bytes = max(phase.scratch_bytes, limits.scratch * contents[0])
    for number in sorted(outgoing.keys() | incoming.keys()):
        sent = [Message(tuple(to), *contents) for contents, to in outgoing.get(number, {}).items()]
        phase.rounds.append(Round(number, sent, incoming.get(number, []), []))
    if not key.second_leg:  # there, what a rank has is already in its place
        phase.kept = Uncut(moves, own)
        _place_copies(phase, own, moves, limits.message_bytes)
    return phase


def _place_copies(
    phase: SchedulePhase, own: list[tuple[int, RoutedBox]], moves: Sequence[Move], size: int
) -> None:
    """Spreads large copies over the rounds, whose packing has just read the same rows."""
    large: list[Chunk] = []
    for index, parts in _cut(own, moves, size if phase.rounds else None):
        is_large = bool(phase.rounds) and (len(parts) > 1 or parts[0][0] * 4 >= size)
        for _, placed in parts:
            (large if is_large else phase.copies).append(Chunk(index, *placed))
    for position, chunk in enumerate(large):
        phase.rounds[position * len(phase.rounds) // len(large)].copies.append(chunk)


def _pack(
    cells: Sequence[tuple[int, RoutedBox]], moves: Sequence[Move], size: int
) -> tuple[list[tuple[int, tuple[Chunk, ...], bool]], Uncut]:
    """The cells between two ranks, in order: as the fields of messages, and uncut."""
    messages = []
    chunks: list[Chunk] = []
    used = total = 0
    for index, parts in _cut(cells, moves, size):
        for nbytes, placed in parts:
            offset = used + -used % moves[index].itemsize
            if chunks and offset + nbytes > size:
                messages.append((used, tuple(chunks), False))
                chunks, offset = [], 0
            chunks.append(Chunk(index, *placed, offset))
            used, total = offset + nbytes, total + nbytes
    messages.append((used, tuple(chunks), True))
    return messages, Uncut(moves, cells, total)


_Placed = tuple[Shape, Spot | None, Spot | None]  # a chunk's sizes, source and target


def _cut(
    cells: Iterable[tuple[int, RoutedBox]], moves: Sequence[Move], size: int | None
) -> Iterator[tuple[int, list[tuple[int, _Placed]]]]:
    """For each cell: its move's index, and its parts of at most `size` bytes, with their bytes."""
    known: dict[tuple[int, int], list[tuple[int, _Placed]]] = {}  # tensors of one shape share cells
    for index, cell in cells:
        move = moves[index]
        if (parts := known.get(key := (id(cell), move.itemsize))) is None:
            boxes = [cell.box] if size is None else cell.box.cut(max(size // move.itemsize, 1))
            parts = known[key] = [(b.numel * move.itemsize, _placed(move, cell, b)) for b in boxes]
        yield index, parts


def _placed(move: Move, cell: RoutedBox, box: Box) -> _Placed:
    landing = (move.into and move.into[1].to_target(box)) or box
    return box.sizes, _spot(cell.source, box), _spot(cell.target, landing)


def _spot(piece: Piece | None, box: Box) -> Spot | None:
    return piece and (piece.part, tuple(map(operator.add, box.offsets, piece.shift)))
