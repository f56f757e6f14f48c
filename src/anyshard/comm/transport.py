"""The interface through which bytes travel, a round at a time.

A transport has two slots, and a round occupies one from `start` to `release`:

    start(0)  start(1)  receive(0) release(0)  start(0)  receive(1) release(1)  ...  drain()
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from anyshard.planner.schedule import aligned


class Outgoing(NamedTuple):
    """The same bytes for each of `peers`."""

    peers: Sequence[int]
    nbytes: int
    pack: Callable[[torch.Tensor], None]  # writes them into a uint8 buffer
    direct: torch.Tensor | None = None  # the bytes, if they already lie side by side


class Incoming(NamedTuple):
    peer: int
    nbytes: int
    direct: torch.Tensor | None = None  # their final place, if they can land there as they are


class Transport(ABC):
    name: str

    @abstractmethod
    def start(self, slot: int, sends: Sequence[Outgoing], receives: Sequence[Incoming]) -> None:
        """Packs and posts a round."""

    @abstractmethod
    def receive(self, slot: int) -> dict[int, torch.Tensor]:
        """Waits for a round. The bytes from each peer, unless they went to their `direct` place."""

    @abstractmethod
    def release(self, slot: int) -> None:
        """What `receive` returned is no longer needed."""

    @abstractmethod
    def drain(self) -> None:
        """Waits until the peers need nothing more from this rank."""


class Split(Transport):
    """One transport for the peers in `near`, and another for the rest."""

    def __init__(self, near: set[int], first: Transport, second: Transport) -> None:
        self.name = f"{first.name} and {second.name}"
        self._near = near
        self._parts = {False: second, True: first}  # the slower one starts first

    def start(self, slot: int, sends: Sequence[Outgoing], receives: Sequence[Incoming]) -> None:
        for is_near, part in self._parts.items():
            mine = [
                send._replace(peers=[p for p in send.peers if (p in self._near) == is_near])
                for send in sends
            ]
            part.start(
                slot,
                [send for send in mine if send.peers],
                [receive for receive in receives if (receive.peer in self._near) == is_near],
            )

    def receive(self, slot: int) -> dict[int, torch.Tensor]:
        return self._parts[True].receive(slot) | self._parts[False].receive(slot)

    def release(self, slot: int) -> None:
        for part in self._parts.values():
            part.release(slot)

    def drain(self) -> None:
        for part in self._parts.values():
            part.drain()


def lay_out(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Where messages of these sizes start in one buffer, and the buffer's size."""
    starts, end = [], 0
    for size in sizes:
        starts.append(end)
        end += aligned(size)
    return starts, end
