"""The transports between ranks of one host.

A sender packs into shared memory of its own and says FILLED; the receiver unpacks from there and
says EMPTIED. The signals go through a Unix socket, which also orders the memory accesses. A tiny
move costs less if its bytes go in place of the first signal.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from anyshard.comm.call_channel import CallChannel
from anyshard.comm.connections import Kind
from anyshard.move.packing import Packer
from anyshard.move.transports.base import Buffers, Receives, Staging, Transport
from anyshard.planner.schedule import Message, lay_out

_FILLED = struct.Struct(
    "<QQ"
)  # the number under which the memory is exported, the message's offset


class SharedMemory(Transport):
    """Packs each message into a shared buffer, which the receiver maps and reads."""

    name = "shared memory"

    def __init__(self, channel: CallChannel, packer: Packer, staging: Staging) -> None:
        super().__init__(channel, packer, staging)
        self._readers: list[list[int]] = [[], []]  # who may still be reading each slot
        self._receives: list[Receives] = [(), ()]
        self._newest = 0

    def start(self, slot: int, sends: Sequence[Message], receives: Receives) -> None:
        self._await_readers(slot)
        self._receives[slot], self._newest = receives, slot
        if not sends:
            return
        starts, size = lay_out(message.nbytes for message in sends)
        buffer = self._staging.buffer(self.name, slot, size, is_shared=True)
        for message, start in zip(sends, starts, strict=True):
            self._packer.pack(message, buffer[start : start + message.nbytes])
            for peer in message.peers:
                exported = self._channel.connections.export(peer, buffer.untyped_storage())
                assert exported is not None
                self._channel.send(peer, Kind.FILLED, _FILLED.pack(exported.number, start))
            self._readers[slot].extend(message.peers)

    def receive(self, slot: int) -> Buffers:
        if not (receives := self._receives[slot]):
            return {}
        signals, buffers = self._channel.receive([peer for peer, _ in receives], Kind.FILLED), {}
        for peer, message in receives:
            number, start = _FILLED.unpack(signals[peer])
            buffers[peer] = self._channel.attached(peer, number).narrow(0, start, message.nbytes)
        return buffers

    def release(self, slot: int) -> None:
        for peer, _ in self._receives[slot]:
            self._channel.send(peer, Kind.EMPTIED)

    def drain(self) -> None:
        self._await_readers(1 - self._newest)
        self._await_readers(self._newest)

    def _await_readers(self, slot: int) -> None:
        if self._readers[slot]:
            self._channel.receive(self._readers[slot], Kind.EMPTIED)
            self._readers[slot] = []


class Inline(Transport):
    """Sends a small message on the control socket.

    With no flow control, a pair may send only one.
    """

    name = "Unix socket"
    LARGEST_MESSAGE = 16 << 10

    def __init__(self, channel: CallChannel, packer: Packer, staging: Staging) -> None:
        super().__init__(channel, packer, staging)
        self._senders: list[list[int]] = [[], []]

    def start(self, slot: int, sends: Sequence[Message], receives: Receives) -> None:
        self._senders[slot] = [peer for peer, _ in receives]
        for message in sends:
            self._packer.pack(message, data := bytearray(message.nbytes))
            for peer in message.peers:
                self._channel.send(peer, Kind.DATA, data)

    def receive(self, slot: int) -> Buffers:
        return self._channel.receive(self._senders[slot], Kind.DATA)
