"""The shared-memory transport, between ranks of one host.

A sender packs into a segment of its own and says FILLED; the receiver unpacks from there and says
EMPTIED. The signals go through a Unix socket, which also orders the memory accesses.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from anyshard.comm.connections import Connections, Kind
from anyshard.comm.transport import Incoming, Outgoing, Transport, lay_out
from anyshard.runtime.memory import Segment

_FILLED = struct.Struct("<BQ")  # the sender's slot, the message's offset


@dataclass
class _Slot:
    segment: Segment | None = None
    shared_with: set[int] = field(default_factory=set)
    readers: list[int] = field(default_factory=list)  # who may still be reading the segment
    receives: Sequence[Incoming] = ()


class SharedMemory(Transport):
    name = "shared memory"

    def __init__(self, links: Connections) -> None:
        self._links = links
        self._slots = (_Slot(), _Slot())
        self._newest = 0
        self._mapped: dict[tuple[int, int], torch.Tensor] = {}  # by peer and its slot

    def start(self, slot: int, sends: Sequence[Outgoing], receives: Sequence[Incoming]) -> None:
        state, self._newest = self._slots[slot], slot
        self._await_readers(state)
        state.receives = receives
        if not sends:
            return
        starts, size = lay_out([send.nbytes for send in sends])
        if state.segment is None or len(state.segment.bytes) < size:
            state.segment = None  # frees it first
            state.segment, state.shared_with = Segment.create(size), set()
        for send, start in zip(sends, starts, strict=True):
            send.pack(state.segment.bytes[start : start + send.nbytes])
            for peer in send.peers:
                fd = None if peer in state.shared_with else state.segment.fd
                self._links.send(peer, Kind.FILLED, _FILLED.pack(slot, start), fd)
            state.shared_with.update(send.peers)
            state.readers.extend(send.peers)

    def receive(self, slot: int) -> dict[int, torch.Tensor]:
        receives = self._slots[slot].receives
        frames = self._links.receive([receive.peer for receive in receives], Kind.FILLED)
        buffers = {}
        for peer, nbytes, _ in receives:
            their_slot, start = _FILLED.unpack(frames[peer].payload)
            if (fd := frames[peer].fd) is not None:
                self._mapped[peer, their_slot] = Segment(fd).bytes
            buffers[peer] = self._mapped[peer, their_slot].narrow(0, start, nbytes)
        return buffers

    def release(self, slot: int) -> None:
        for receive in self._slots[slot].receives:
            self._links.send(receive.peer, Kind.EMPTIED)
        self._slots[slot].receives = ()

    def drain(self) -> None:
        for slot in (1 - self._newest, self._newest):
            self._await_readers(self._slots[slot])

    def forget(self) -> None:
        """After a failure a peer may still be reading, so the next move takes new segments."""
        self._slots = (_Slot(), _Slot())

    def _await_readers(self, state: _Slot) -> None:
        if state.readers:
            self._links.receive(state.readers, Kind.EMPTIED)
            state.readers = []
