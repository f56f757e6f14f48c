"""The interface through which packed messages travel, a round at a time.

A transport has two slots, and a round occupies one from `start` to `release`:

    start(0)  start(1)  receive(0) release(0)  start(0)  receive(1) release(1)  ...  drain()
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from anyshard.comm.call_channel import CallChannel
from anyshard.move.packing import Packer
from anyshard.planner.schedule import Message
from anyshard.runtime import devices, memory, segments

Receives = Sequence[tuple[int, Message]]  # each with its sender
Buffers = Mapping[int, torch.Tensor | bytearray]  # by sender


class Staging:
    """Host buffers that are kept from move to move. One move uses them at a time."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}

    def buffer(self, purpose: str, slot: int, nbytes: int, is_shared: bool = False) -> torch.Tensor:
        """A buffer of at least `nbytes`. It is the same memory as last time, if that was enough."""
        if (key := (purpose, slot)) not in self._buffers or len(self._buffers[key]) < nbytes:
            self._buffers.pop(key, None)  # frees it first
            if is_shared:
                self._buffers[key] = segments.Segment.create(nbytes).bytes
            else:
                self._buffers[key] = memory.empty((nbytes,), torch.uint8, devices.CPU)
        return self._buffers[key]


class Transport(ABC):
    """Carries the packed messages of one phase of one move."""

    name: str

    def __init__(self, channel: CallChannel, packer: Packer, staging: Staging) -> None:
        self._channel, self._packer, self._staging = channel, packer, staging

    @abstractmethod
    def start(self, slot: int, sends: Sequence[Message], receives: Receives) -> None:
        """Packs and posts a round."""

    @abstractmethod
    def receive(self, slot: int) -> Buffers:
        """Waits for a round. The bytes from each peer, unless they went straight to their place."""

    def release(self, slot: int) -> None:  # noqa: B027
        """Lets the transport reuse the memory that `receive` returned."""

    def drain(self) -> None:  # noqa: B027
        """Waits until the peers need nothing more from this rank."""
