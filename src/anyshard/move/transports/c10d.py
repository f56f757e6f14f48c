"""The c10d transport: Gloo between hosts, and NCCL or XCCL (`accelerator.py`) between devices.

Its groups are ours alone, because a timeout breaks a group for good. Everything is sent as
contiguous bytes, since Gloo refuses some dtypes and corrupts strided views.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyshard.comm.call import Call
from anyshard.comm.call_channel import CallChannel, Stall
from anyshard.comm.votes import Ranks
from anyshard.move.packing import Packer
from anyshard.move.transports.base import Buffers, Receives, Staging, Transport
from anyshard.planner.schedule import Message, lay_out
from anyshard.runtime import (
    c10d_private,
    devices,
)

_MEET_TAG, _ABORT_TAG = 2, 3  # rounds take turns at 0 and 1


class Operation(NamedTuple):
    """One send or receive of a batch."""

    is_send: bool
    peer: int
    data: torch.Tensor


class C10dGroups(ABC):
    """The c10d groups of some ranks, which last from move to move."""

    _connects_lazily = True  # two ranks connect when they first talk, not every pair at once

    def __init__(self, call: Call, name: str, device: torch.device) -> None:
        """Collective."""
        self.name, self.device, self._token = name, device, call.new_token()
        self._store, self._ranks, self._rank = call.new_store(self._token), call.ranks, call.rank
        self._index = {rank: index for index, rank in enumerate(call.ranks)}
        self._groups: dict[Ranks, Any] = {}

    def connect(self, channel: CallChannel, ranks: Ranks | None = None) -> Any:
        """The group of `ranks`, or of all. They must all ask for it, the first time."""
        ranks = ranks or self._ranks
        if (group := self._groups.get(ranks)) is None:
            group = channel.watch(ranks, partial(self._open, channel, ranks))
        return group

    def _open(self, channel: CallChannel, ranks: Ranks) -> Any:
        name = f"{ranks[0]}-{hash(ranks) % 2**64:x}"
        group = self._groups[ranks] = c10d_private.standalone_group(
            self.name,
            self.device,
            dist.PrefixStore(name, self._store),
            ranks.index(self._rank),
            len(ranks),
            timedelta(seconds=2 * channel.timeout + 60),  # it only backs up our own deadline
            channel.connections.host,
            is_lazy=self._connects_lazily,
            name=f"anyshard-{self._token}-{name}",
            members=ranks,
        )
        return group

    def _post(self, operation: Operation, tag: int = 0) -> Any:
        everyone = self._groups[self._ranks]
        post = everyone.send if operation.is_send else everyone.recv
        return post([operation.data], self._index[operation.peer], tag)

    def connect_to(self, channel: CallChannel, peers: Collection[int]) -> None:  # noqa: B027
        """Opens connections to `peers`, who must call this too."""

    def wake(self) -> None:  # noqa: B027
        """Makes a wait in `finish` raise, unless that watches the control connections anyway."""

    @abstractmethod
    def launch(self, channel: CallChannel, operations: list[Operation]) -> list[Any]: ...

    @abstractmethod
    def finish(self, channel: CallChannel, works: list[Any], peers: list[int]) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Ends whatever is in flight, here and for the peers. The backend is of no use after."""


class Gloo(C10dGroups):
    """Point-to-point Gloo groups. It connects only the pairs that exchange something."""

    def __init__(self, call: Call) -> None:
        self._posted: Counter[tuple[bool, int]] = Counter()
        self._connected: list[int] = []
        super().__init__(call, "gloo", devices.CPU)
        self.connect(call.channel)

    def connect_to(self, channel: CallChannel, peers: Collection[int]) -> None:
        def connect() -> None:
            # A first contact blocks. Ascending on every rank is one order of all the pairs.
            for peer in sorted(peers):
                bytes_ = torch.zeros(2, 1, dtype=torch.uint8, device=self.device)
                works = [self._post(Operation(bool(i), peer, bytes_[i]), _MEET_TAG) for i in (0, 1)]
                self._connected.append(peer)
                for work in works:
                    work.wait()

        channel.watch(peers, connect)

    def launch(self, channel: CallChannel, operations: list[Operation]) -> list[Any]:
        works = []
        for operation in operations:
            self._posted[operation[:2]] += 1
            try:
                works.append(self._post(operation, tag=self._posted[operation[:2]] % 2))
            except RuntimeError as error:
                channel.give_up([operation.peer], error)
        return works

    def finish(self, channel: CallChannel, works: list[Any], peers: list[int]) -> None:
        for work, peer in zip(works, peers, strict=False):
            channel.stall = Stall([peer], time.monotonic())
            try:
                work.wait(timedelta(seconds=channel.timeout))
            except RuntimeError as error:
                self.abort()
                channel.give_up([peer], error)
        channel.stall = None

    def abort(self) -> None:
        # Gloo's own abort does nothing, but a receive that times out closes every connection.
        never = torch.empty(1, device=self.device)
        for peer in list(self._connected):
            with suppress(RuntimeError):
                self._post(Operation(False, peer, never), _ABORT_TAG).wait(
                    timedelta(milliseconds=1)
                )

    wake = abort


class Collectives(C10dGroups):
    """A backend whose collectives beat sends and receives of the same bytes, as NCCL's do.

    Launch only within `launching` or `in_background`. Each set of ranks has one communicator, since
    those take memory, and NCCL promises little about two that run side by side.
    """

    runs_collectives = True

    @abstractmethod
    def launching(
        self, channel: CallChannel, is_awaited: bool = False
    ) -> AbstractContextManager[Any]:
        """For a block whose collectives are ordered with the current stream."""

    @abstractmethod
    def in_background(
        self, channel: CallChannel, purpose: str, held: Sequence[torch.Tensor], after: str = ""
    ) -> AbstractContextManager[Callable[[], None]]:
        """For a block whose collectives overlap with the compute, and use the `held` tensors.

        Each `purpose` has a stream. They also follow those of the purpose `after`.
        It yields the function that makes the current stream wait for them.
        """

    @abstractmethod
    def _collective(self, channel: CallChannel, ranks: Ranks, launch: Callable[[Any], Any]) -> None:
        """Calls `launch` with the process group of `ranks`."""

    def all_gather(
        self, channel: CallChannel, ranks: Ranks, whole: torch.Tensor, own: torch.Tensor
    ) -> None:
        launch = partial(c10d_private.all_gather_single, whole=whole, own=own)
        self._collective(channel, ranks, launch)

    def reduce_scatter(
        self, channel: CallChannel, ranks: Ranks, own: torch.Tensor, whole: torch.Tensor, op: Any
    ) -> None:
        launch = partial(c10d_private.reduce_scatter_single, own=own, whole=whole, op=op)
        self._collective(channel, ranks, launch)

    def all_reduce(self, channel: CallChannel, ranks: Ranks, tensor: torch.Tensor, op: Any) -> None:
        launch = partial(c10d_private.all_reduce_single, tensor=tensor, op=op)
        self._collective(channel, ranks, launch)


class GlooCollectives(Gloo, Collectives):
    """NCCL's path on CPUs, so that tests can run it on real ranks.

    The host waits for each launch.
    """

    _connects_lazily = False

    def launching(
        self, channel: CallChannel, is_awaited: bool = False
    ) -> AbstractContextManager[Any]:
        return nullcontext()

    def in_background(
        self, channel: CallChannel, purpose: str, held: Sequence[torch.Tensor], after: str = ""
    ) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)

    def _collective(self, channel: CallChannel, ranks: Ranks, launch: Callable[[Any], Any]) -> None:
        group = self.connect(channel, ranks)
        # A move's buffers are inference tensors, and this runs on another thread.
        channel.watch(ranks, torch.inference_mode()(lambda: launch(group).wait()))


class _OperationBatch(NamedTuple):
    operations: list[Operation]  # they keep the buffers alive
    works: list[Any]
    staged: dict[int, torch.Tensor]


class C10d(Transport):
    """The transport over a c10d backend. Each round is one batch of sends and receives."""

    def __init__(
        self, channel: CallChannel, packer: Packer, staging: Staging, backend: C10dGroups
    ) -> None:
        super().__init__(channel, packer, staging)
        self.name, self._backend = backend.name, backend
        self._batches: dict[int, _OperationBatch] = {}

    def start(self, slot: int, sends: Sequence[Message], receives: Receives) -> None:
        messages = [*(message for _, message in receives), *sends]
        places = [self._in_place(m, sending=i >= len(receives)) for i, m in enumerate(messages)]
        starts, size = lay_out(
            m.nbytes if p is None else 0 for m, p in zip(messages, places, strict=True)
        )
        if devices.is_accelerator(device := self._backend.device):
            buffer = torch.empty(size, dtype=torch.uint8, device=device)
        else:
            buffer = self._staging.buffer("c10d", slot, size)
        operations, staged = [], {}
        for index, (message, place, start) in enumerate(zip(messages, places, starts, strict=True)):
            data = buffer[start : start + message.nbytes] if place is None else place
            if index < len(receives):
                operations.append(Operation(False, receives[index][0], data))
                if place is None:
                    staged[receives[index][0]] = data
            else:
                if place is None:
                    self._packer.pack(message, data)
                operations.extend(Operation(True, peer, data) for peer in message.peers)
        works = self._backend.launch(self._channel, operations) if operations else []
        self._batches[slot] = _OperationBatch(operations, works, staged)

    def _in_place(self, message: Message, sending: bool) -> torch.Tensor | None:
        if not sending and len(message.peers) > 1:  # it is to be reduced
            return None
        view = self._packer.in_place(message, sending)
        if view is None or view.device != self._backend.device:
            return None
        return view.as_strided((view.numel(),), (1,)).view(torch.uint8)

    def receive(self, slot: int) -> Buffers:
        """Waits for a round's receives and for its sends, so `drain` has nothing to do."""
        operations, works, staged = self._batches[slot]
        self._backend.finish(self._channel, works, [operation.peer for operation in operations])
        return staged

    def release(self, slot: int) -> None:
        del self._batches[slot]
