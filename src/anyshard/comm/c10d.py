"""The c10d transports: Gloo between hosts, and NCCL or XCCL between accelerators.

Their groups are ours alone, because a timeout breaks a group for good. Everything is sent as
contiguous bytes, since Gloo refuses some dtypes and corrupts strided views.
"""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from anyshard.comm.connections import Connections
from anyshard.comm.transport import Incoming, Outgoing, Transport, lay_out
from anyshard.runtime import memory, torch_private

T = TypeVar("T")
Ranks = tuple[int, ...]


def watched(links: Connections, ranks: Collection[int], blocking: Callable[[], T]) -> T:
    """Runs a call that blocks inside c10d until `ranks` join, and raises if one dies instead."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(blocking())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="anyshard-connect", daemon=True).start()
    others = [rank for rank in ranks if rank != links.rank]
    links.wait_until(outcome.done, others)
    try:
        return outcome.result()
    except RuntimeError as error:
        links.give_up(others, error)


class _Operation(NamedTuple):
    is_send: bool
    peer: int
    data: torch.Tensor


class C10d(Transport):
    """What the backends share: groups, staging buffers and the two collectives."""

    runs_collectives = False  # whether those beat sends and receives of the same bytes

    def __init__(
        self,
        links: Connections,
        store: dist.Store,
        ranks: Ranks,
        backend: str,
        device: torch.device,
    ) -> None:
        self.name, self.device = backend, device
        self._links, self._store, self._ranks = links, store, ranks
        self._index = {rank: index for index, rank in enumerate(ranks)}
        self._groups: dict[Ranks, Any] = {}
        self._flights: dict[int, tuple[list[_Operation], list[Any], dict[int, torch.Tensor]]] = {}
        self._group(ranks)

    def _group(self, ranks: Ranks) -> Any:
        if ranks not in self._groups:
            store = dist.PrefixStore(f"{ranks[0]}-{hash(ranks)}", self._store)
            self._groups[ranks] = watched(self._links, ranks, lambda: self._connect(store, ranks))
        return self._groups[ranks]

    def _connect(self, store: dist.Store, ranks: Ranks) -> Any:
        # Our own deadline comes first. The backend's only backs it up.
        timeout = timedelta(seconds=2 * self._links.timeout + 60)
        own = ranks.index(self._links.rank)
        return torch_private.standalone_group(
            self.name, self.device, store, own, len(ranks), timeout, self._links.host
        )

    def start(self, slot: int, sends: Sequence[Outgoing], receives: Sequence[Incoming]) -> None:
        messages: list[Outgoing | Incoming] = [*receives, *sends]
        direct = [m.direct is not None and m.direct.device == self.device for m in messages]
        starts, size = lay_out(
            [0 if d else m.nbytes for m, d in zip(messages, direct, strict=True)]
        )
        staging = self._staging(slot, size)
        operations, staged = [], {}
        for message, is_direct, start in zip(messages, direct, starts, strict=True):
            data = message.direct if is_direct else staging[start : start + message.nbytes]
            assert data is not None
            if isinstance(message, Incoming):
                operations.append(_Operation(False, message.peer, data))
                if not is_direct:
                    staged[message.peer] = data
            else:
                if not is_direct:
                    message.pack(data)
                operations.extend(_Operation(True, peer, data) for peer in message.peers)
        self._flights[slot] = operations, self._launch(operations) if operations else [], staged

    def receive(self, slot: int) -> dict[int, torch.Tensor]:
        operations, works, staged = self._flights[slot]
        self._finish(works, [operation.peer for operation in operations])
        return staged

    def release(self, slot: int) -> None:
        del self._flights[slot]

    def drain(self) -> None:
        """`receive` has already waited for the round's sends."""

    def all_gather(self, ranks: Ranks, whole: torch.Tensor, own: torch.Tensor) -> None:
        work = torch_private.all_gather_single(self._group(ranks), whole, own)
        self._finish([work], [rank for rank in ranks if rank != self._links.rank])

    def reduce_scatter(self, ranks: Ranks, own: torch.Tensor, whole: torch.Tensor) -> None:
        work = torch_private.reduce_scatter_single(self._group(ranks), own, whole)
        self._finish([work], [rank for rank in ranks if rank != self._links.rank])

    def _post(self, operation: _Operation, tag: int = 0) -> Any:
        group = self._groups[self._ranks]
        post = group.send if operation.is_send else group.recv
        return post([operation.data], self._index[operation.peer], tag)

    @abstractmethod
    def _staging(self, slot: int, nbytes: int) -> torch.Tensor: ...

    @abstractmethod
    def _launch(self, operations: list[_Operation]) -> list[Any]: ...

    @abstractmethod
    def _finish(self, works: list[Any], peers: list[int]) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Ends whatever is in flight, here and for the peers. The transport is of no use after."""


class Gloo(C10d):
    def __init__(
        self, links: Connections, store: dist.Store, ranks: Ranks, buffers: dict[int, torch.Tensor]
    ) -> None:
        """`buffers` are kept from move to move, and shared with this rank's other Gloo groups."""
        super().__init__(links, store, ranks, "gloo", torch.device("cpu"))
        self._buffers = buffers
        self._posted: dict[tuple[bool, int], int] = defaultdict(int)

    def _staging(self, slot: int, nbytes: int) -> torch.Tensor:
        if slot not in self._buffers or len(self._buffers[slot]) < nbytes:
            self._buffers.pop(slot, None)
            self._buffers[slot] = memory.empty((nbytes,), torch.uint8, self.device)
        return self._buffers[slot]

    def _launch(self, operations: list[_Operation]) -> list[Any]:
        works = []
        for operation in operations:
            self._posted[operation[:2]] += 1
            try:
                works.append(self._post(operation, tag=self._posted[operation[:2]] % 2))
            except RuntimeError as error:
                self._links.give_up([operation.peer], error)
        return works

    def _finish(self, works: list[Any], peers: list[int]) -> None:
        for work, peer in zip(works, peers, strict=False):
            try:
                work.wait(timedelta(seconds=self._links.timeout))
            except RuntimeError as error:
                self.abort()
                self._links.give_up([peer], error)

    def abort(self) -> None:
        # Gloo's own abort does nothing, but a receive that times out closes every connection.
        never = torch.empty(1, device=self.device)
        for peer in self._ranks:
            if peer != self._links.rank:
                with suppress(RuntimeError):
                    self._post(_Operation(False, peer, never), 2).wait(timedelta(milliseconds=1))


class Accelerator(C10d):
    """NCCL or XCCL. Work is ordered with the current stream, and polled to keep the deadline."""

    runs_collectives = True

    def _connect(self, store: dist.Store, ranks: Ranks) -> Any:
        torch.accelerator.set_device_index(self.device.index)
        group = super()._connect(store, ranks)
        # A first batch of sends would need every member. After a collective, any pair may talk.
        group.allreduce([torch.zeros(1, device=self.device)]).wait()
        torch.accelerator.current_stream().synchronize()
        return group

    def _staging(self, slot: int, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def _launch(self, operations: list[_Operation]) -> list[Any]:
        group = self._groups[self._ranks]
        try:
            return [
                torch_private.batched(group, self.device, lambda: [*map(self._post, operations)])
            ]
        except RuntimeError as error:
            self._links.give_up({operation.peer for operation in operations}, error)

    def _finish(self, works: list[Any], peers: list[int]) -> None:
        for work in works:
            try:
                self._links.wait_until(work.is_completed, peers)
                work.wait()
            except dist.DistError as error:
                self._links.give_up(peers, error)

    def abort(self) -> None:
        for group in self._groups.values():
            group.abort()
