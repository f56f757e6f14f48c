"""Runs a tiny all-gather inside the vote that agrees on it.

A vote tells every rank what each of the others said. If that includes their shards, the move needs
no message of its own, and no connection to each of the other ranks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from anyshard.move.bulk import AddressPlan
from anyshard.move.packing import Packer
from anyshard.move.shards import Shards
from anyshard.planner.routes import routers
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, Move, schedule
from anyshard.runtime import torch_private

NAME = "the vote"
LARGEST_TENSOR = 16 << 10


def accepts(move: Move, max_buffer_bytes: int) -> bool:
    """The answer is the same on every rank."""
    if not 0 < math.prod(move.shape) * move.itemsize <= LARGEST_TENSOR:
        return False
    first, *others = routers(move.shape, move.src, move.dst, move.cast, move.into)
    is_gather = first.is_all_gather and not (others or move.src.is_partial or move.dst.is_partial)
    return is_gather and max_buffer_bytes >= 64 * LARGEST_TENSOR


class InVote:
    def __init__(self, move: Move, rank: int) -> None:
        self._moves = [move]
        phases = schedule(self._moves, rank, DEFAULT_BUFFER_BYTES).phases
        rounds = [step for phase in phases for step in phase.rounds]
        self._own = [chunk for phase in phases for chunk in phase.copies]
        self._own += [chunk for step in rounds for chunk in step.copies]
        self._send = next((message for step in rounds for message in step.sends), None)
        self._receives = {m.peers[0]: m for step in rounds for m in step.receives}
        self._plans: dict[Any, AddressPlan] = {}
        self.bytes_sent = sum(m.nbytes * len(m.peers) for step in rounds for m in step.sends)
        self.bytes_received = sum(message.nbytes for message in self._receives.values())

    def start(self, source: Shards, target: Shards) -> tuple[Packer, bytearray]:
        """The bytes for this rank to put in its vote, and what `finish` needs."""
        packer = Packer(self._moves, [source], [target], self._plans)
        data = bytearray(self._send.nbytes if self._send else 0)
        if self._send is not None:
            with torch_private.inference_mode(True):
                packer.pack(self._send, data)
        return packer, data

    def finish(self, packer: Packer, said: Iterable[tuple[bytearray, list[int]]]) -> None:
        """Fills the target from the bytes that the ranks have voted."""
        with torch_private.inference_mode(True):
            packer.copy(self._own)
            for data, ranks in said:
                for rank in ranks:
                    if rank in self._receives:
                        packer.unpack(self._receives[rank], data)
