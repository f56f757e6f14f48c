"""How ranks find each other: each listens, and writes its address to the job's store."""

from __future__ import annotations

import socket

import msgspec
import torch.distributed as dist

from anyshard.errors import TooManyFilesError, explaining
from anyshard.net import sockets
from anyshard.net.addresses import Address


class RankAddress(msgspec.Struct, array_like=True, frozen=True):
    """What a rank writes to the store so that others can connect to it."""

    start: int  # how often this rank has registered: a store can outlive a restart of the job
    token: bytes  # what a caller must present; only those who can read the store know it
    local: str | None  # an abstract Unix socket, if this rank can share memory
    host: str
    port: int


class Directory:
    """This rank's listening sockets, and the way to the other ranks'.

    Making one, `accept` and `dial` raise TooManyFilesError when file descriptors run out.
    """

    _made = 0
    accept = staticmethod(sockets.accept)

    @explaining()
    def __init__(self, store: dist.Store, rank: int, host: str) -> None:
        self._store = store
        unix, local = sockets.listen_local() or (None, None)
        tcp, address = sockets.listen_tcp(host)
        self.listeners = [tcp] if unix is None else [unix, tcp]
        self._is_first = Directory._made == 0
        Directory._made += 1
        self.own = RankAddress(store.add(f"starts/{rank}", 1), sockets.new_token(), local, *address)
        store.set(f"address/{rank}", msgspec.msgpack.encode(self.own))  # type: ignore[arg-type]

    @explaining()
    def dial(self, rank: int) -> tuple[socket.socket, bytes] | None:
        """A connection to `rank` and its token, or None if it can't be reached yet.

        Raises ConnectionRefusedError if it has gone. Two ranks are on one host exactly if the
        Unix socket connects: containers share host names and boot ids, so those prove nothing.
        """
        if not self._store.check([f"address/{rank}"]):
            return None
        other = msgspec.msgpack.decode(self._store.get(f"address/{rank}"), type=RankAddress)
        # An earlier start's address is dead after a restart, but a process that has made its
        # process group anew may still be listening on it.
        is_stale = other.start < self.own.start
        if is_stale and not self._is_first:
            return None
        try:
            sock = sockets.dial_local(other.local) if self.own.local and other.local else None
            return sock or sockets.dial_tcp(Address(other.host, other.port)), other.token
        except TooManyFilesError:
            raise
        except OSError as error:
            if isinstance(error, ConnectionRefusedError) and not is_stale:
                raise
            return None
