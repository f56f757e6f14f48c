"""`WorkerTable`: the workers that this one is connected to."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
import torch

from anyshard.errors import InvalidTypeError, InvalidValueError, PeerError, first_few
from anyshard.net.secure_channel import Peer
from anyshard.rpc import wire
from anyshard.rpc.connection import Connection
from anyshard.rpc.worker import WorkerInfo, WorkerSetup
from anyshard.runtime.devices import is_accelerator

_REMEMBERED = 1024  # workers that have left, whose names still give an error that says so


class UnknownWorkerError(InvalidValueError, RuntimeError):
    """No worker has this name or rank. It is a RuntimeError too, as in PyTorch."""


class NotAWorkerError(InvalidTypeError, ValueError):
    """A value cannot name a worker. It is a ValueError too, as in PyTorch."""


class _NoPeer:
    gone = "it left before this worker joined, or long ago"

    def send(self, *_: Any, **__: Any) -> NoReturn:
        raise PeerError(self.gone)


class WorkerTable:
    """The connection to each worker, by key, by peer, and by name or rank."""

    def __init__(
        self, own: WorkerSetup, connect: Callable[[Peer, WorkerSetup], Connection]
    ) -> None:
        self.is_dynamic = own.world_size is None
        self.connections: dict[int, Connection] = {}  # by key. Only a fixed group's dead stay
        self.by_peer: dict[Peer, Connection] = {}
        self.departed: deque[Connection] = deque()
        self.accelerators = [d for d in map(torch.device, own.listed_devices) if is_accelerator(d)]
        self.changed = threading.Condition()
        self._own, self._connect = own, connect
        self._shown: dict[str | int, Connection] = {}  # by name, and by rank

    def add(self, peer: Peer, setup: WorkerSetup) -> Connection:
        """Takes messages from a worker, and about it. Programs see it only after `show`."""
        connection, peer.name = self._connect(peer, setup), setup.name
        landings = {torch.device(d) for some in connection.landings.values() for d in some}
        with self.changed:
            self.accelerators += filter(is_accelerator, landings.difference(self.accelerators))
            self.connections[setup.key] = self.by_peer[peer] = connection
            self.changed.notify_all()
        return connection

    def show(self, connection: Connection) -> None:
        with self.changed:
            self._shown[connection.name] = self._shown[connection.rank] = connection
            self.changed.notify_all()

    def remove(self, gone: Connection) -> None:
        with self.changed:
            self.departed.append(gone)
            if self.is_dynamic:
                del self.connections[gone.key], self.by_peer[gone.peer]
                if len(self.departed) > _REMEMBERED:
                    old = self.departed.popleft()
                    self._shown = {k: each for k, each in self._shown.items() if each is not old}
            self.changed.notify_all()

    def all(self) -> list[Connection]:
        """By rank. Where workers come and go, only those that are here."""
        with self.changed:
            found = [each for each in self.connections.values() if self.is_shown(each)]
        return sorted(found, key=lambda each: each.rank)

    def is_shown(self, connection: Connection) -> bool:
        return self._shown.get(connection.name) is connection

    def find(self, to: str | int | WorkerInfo) -> Connection:
        """The worker with this name or rank."""
        key = to.name if isinstance(to, WorkerInfo) else to
        if isinstance(key, bool) or not isinstance(key, (str, int)):
            raise NotAWorkerError(f"a worker is a name, a rank or a WorkerInfo: got {to!r}")
        if (found := self._shown.get(key)) is None:
            names = [each.name for each in self.all()]
            listed = first_few(names, 16)
            raise UnknownWorkerError(f"there is no worker {key!r}: the workers are {listed}")
        return found

    def with_key(self, key: int) -> Connection:
        """The worker that a message names. One that is unknown here can only have left."""
        if (found := self.connections.get(key)) is not None:
            return found
        if not self.is_dynamic:
            raise wire.MalformedError(f"a message names rank {key}")
        if (found := next((c for c in self.departed.copy() if c.key == key), None)) is None:
            setup = msgspec.structs.replace(self._own, name="a worker", rank=-1, key=key)
            found = self._connect(_NoPeer(), setup)  # type: ignore[arg-type]
            found.has_ended = True
        return found
