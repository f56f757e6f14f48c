"""Runs a phase by sending only the elements that its receivers lack.

For each message, the receiver says what it has there now, by a digest of the bytes. If the sender
has kept a message with that digest, it sends a patch from that one; otherwise it sends all. So the
result never rests on a belief about the receiver's past.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter, deque
from collections.abc import Mapping

import numpy as np
import torch
import xxhash

from anyshard.comm.connections import Kind
from anyshard.move import delta_codec
from anyshard.move.delta_codec import Bytes
from anyshard.move.executors.base import Run
from anyshard.move.packing import Packer
from anyshard.move.shards import Shards
from anyshard.planner.schedule import Message, SchedulePhase
from anyshard.runtime import devices, memory

NAME = "deltas"

Known = weakref.WeakValueDictionary[bytes, Bytes]


class Deltas:
    """What one rank remembers for the moves to one set of receivers.

    Args:
        known: the messages that anyone keeps, by digest. Receivers with equal needs share them.
    """

    def __init__(self, known: Known) -> None:
        self.known = known
        self._kept: dict[tuple[int, int], Bytes] = {}  # by peer, and by its place in the order
        self._counts: Counter[int] = Counter()
        self.earlier: Mapping[int, Shards] | None = None

    def start(self, earlier: Mapping[int, Shards] | None = None) -> None:
        """Begins the next series of moves.

        Args:
            earlier: by the `id` of each source, what it held before, if that is known. Unless this
                is None, no message is kept.
        """
        self._kept = {at: data for at, data in self._kept.items() if at[1] < self._counts[at[0]]}
        self._counts, self.earlier = Counter(), earlier

    def keep(self, peer: int, data: Bytes) -> None:
        if self.earlier is None:
            self._kept[peer, self._counts[peer]] = data
            self._counts[peer] += 1

    def forget(self) -> None:
        self._kept = {}


def accepts(phase: SchedulePhase) -> bool:
    """Whether deltas apply to a phase.

    They don't to a reduction, whose terms the receiver lacks.
    """
    return phase.kind not in ("reduce", "reduce_scatter") and not phase.second_leg


def run(phase: SchedulePhase, run: Run, packer: Packer, deltas: Deltas) -> None:
    """Keeps two rounds in flight, so that neither end waits for the other's packing."""
    earlier = packer.reading(deltas.earlier) if deltas.earlier else None
    awaited: deque[list[tuple[Message, torch.Tensor, bool]]] = deque()
    packer.copy(phase.copies)
    for step in phase.rounds:
        awaited.append([_announce(run, packer, message) for message in step.receives])
        for message in step.sends:
            _send(run, message, packer, earlier, deltas)
        packer.copy(step.copies)
        if len(awaited) > 1:
            _land(run, packer, awaited.popleft())
    while awaited:
        _land(run, packer, awaited.popleft())
    packer.mark_written()


def _buffer(message: Message, packer: Packer) -> torch.Tensor:
    """New bytes for a message, with zeros between its boxes."""
    buffer = torch.empty(message.nbytes, dtype=torch.uint8, device=devices.CPU)
    used = sum(math.prod(c.sizes) * packer.moves[c.move].itemsize for c in message.chunks)
    return buffer if used == message.nbytes else buffer.zero_()


def _bytes(tensor: torch.Tensor) -> Bytes:
    return np.frombuffer(memory.bytes_of(tensor), np.uint8)


def _packed(message: Message, packer: Packer) -> tuple[bytes, Bytes]:
    packer.pack(message, buffer := _buffer(message, packer))
    return xxhash.xxh3_128_digest(memory.bytes_of(buffer)), _bytes(buffer)


def _announce(run: Run, packer: Packer, message: Message) -> tuple[Message, torch.Tensor, bool]:
    """Tells the sender what this rank holds.

    Returns those bytes, and whether they are in the target.
    """
    own = packer.in_place(message, sending=False)
    if not (is_in_place := own is not None and own.is_cpu):
        packer.pack_targets(message, own := _buffer(message, packer))
    assert own is not None
    run.call.channel.send(message.peers[0], Kind.BASE, xxhash.xxh3_128_digest(memory.bytes_of(own)))
    return message, own, is_in_place


def _send(
    run: Run, message: Message, packer: Packer, earlier: Packer | None, deltas: Deltas
) -> None:
    channel, known = run.call.channel, deltas.known
    digest, new = _packed(message, packer)
    new = known.setdefault(digest, new)
    itemsize = math.gcd(8, *(packer.moves[chunk.move].itemsize for chunk in message.chunks))
    made: dict[bytes, bytes] = {}
    for peer, theirs in channel.receive(message.peers, Kind.BASE).items():
        if (base := bytes(theirs)) not in made:
            if (old := known.get(base)) is None and earlier is not None:
                old = dict([_packed(message, earlier)]).get(base)
            fits = old is not None and len(old) == len(new)
            made[base] = delta_codec.encode(new, old if fits else None, itemsize)
        channel.send(peer, Kind.PATCH, made[base])
        deltas.keep(peer, new)
        run.spared["sent"] += message.nbytes - len(made[base])


def _land(run: Run, packer: Packer, awaited: list[tuple[Message, torch.Tensor, bool]]) -> None:
    for message, own, is_in_place in awaited:
        (patch,) = run.call.channel.receive(message.peers, Kind.PATCH).values()
        delta_codec.apply(patch, _bytes(own))
        if not is_in_place:  # even if nothing changed: the target may be wider than what travels
            packer.unpack(message, own)
        run.received[NAME] += len(patch)
        run.spared["received"] += message.nbytes - len(patch)
