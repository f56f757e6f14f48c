"""How ranks find each other: each listens, and writes its address to the job's store."""

from __future__ import annotations

import socket
from functools import partial

import msgspec

from anyshard.errors import PeerError, TooManyFilesError, explaining
from anyshard.net import addresses, sockets
from anyshard.net.addresses import Address
from anyshard.net.stores import JobStore


class RankAddress(msgspec.Struct, array_like=True, frozen=True):
    """What a rank writes to the store so that others can connect to it."""

    start: int  # how often this rank has registered: a store can outlive a restart of the job
    token: bytes  # what a caller must present; only those who can read the store know it
    local: str | None  # an abstract Unix socket, if this rank can share memory
    host: str
    port: int
    network: str  # see `addresses.network_id`


class Directory:
    """This rank's listening sockets, and the way to the other ranks'.

    Making one, `accept` and `dial` raise TooManyFilesError when file descriptors run out.
    """

    _made = 0
    accept = staticmethod(sockets.accept)

    @explaining()
    def __init__(self, store: JobStore, rank: int, host: str) -> None:
        self._store = store
        unix, local = sockets.listen_local() or (None, None)
        tcp, address = sockets.listen_tcp(host)
        self.listeners = [tcp] if unix is None else [unix, tcp]
        self._is_first = Directory._made == 0
        Directory._made += 1
        token, network = sockets.new_token(), addresses.network_id()

        def register() -> RankAddress:
            own = RankAddress(store.quick.add(f"starts/{rank}", 1), token, local, *address, network)
            store.quick.set(f"address/{rank}", msgspec.msgpack.encode(own))
            return own

        self.own = store.ask(register)

    def _look_up(self, rank: int) -> RankAddress | None:
        if not self._store.quick.check([key := f"address/{rank}"]):
            return None
        return msgspec.msgpack.decode(self._store.quick.get(key), type=RankAddress)

    @explaining()
    def dial(self, rank: int) -> tuple[socket.socket, bytes] | None:
        """A connection to `rank` and its token, or None if it can't be reached yet.

        Raises ConnectionRefusedError if it has gone. Two ranks are on one host exactly if the
        Unix socket connects: containers share host names and boot ids, so those prove nothing.
        """
        if (other := self._store.ask(partial(self._look_up, rank))) is None:
            return None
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
            if not isinstance(error, ConnectionRefusedError) or is_stale:
                return None
            if other.network != self.own.network and Address(other.host, 0).is_loopback:
                raise PeerError(
                    f"rank {rank} is on another host, but listens on {other.host}. "
                    f"{addresses.NAME_AN_INTERFACE}, and start again",
                    [rank],
                ) from None
            raise
