"""Closes our sockets in a forked child, such as a data loader's worker.

A child that kept them would hide its parent's death from peers, and keep its ports in use.
"""

from __future__ import annotations

import os
import socket
import weakref
from contextlib import suppress
from typing import Protocol

from anyshard import patches
from anyshard.net.addresses import Address


class Closable(Protocol):
    """An owner of sockets."""

    def close(self) -> object: ...


_owners: weakref.WeakSet[Closable] = weakref.WeakSet()


def close_in_child(owner: Closable) -> None:
    """Has `owner.close()` run in every forked child. It doesn't keep `owner` alive.

    That `close` must take no lock, send nothing and unregister nothing from an epoll: the child
    has none of the parent's other threads, and shares its sockets and epolls.
    """
    _owners.add(owner)
    patches.AFTER_FORK.install(_close_all)


class SocketsByAddress:
    """TCP sockets whose descriptors we are not told, as with ZeroMQ. `close` looks for them."""

    def __init__(self) -> None:
        self.listening: dict[object, Address] = {}  # our end's address, under any key
        self.connected: dict[object, Address] = {}  # the other end's address
        close_in_child(self)

    def close(self) -> None:
        """Puts /dev/null in each one's place, so that its number isn't given out again."""
        if self.listening or self.connected:
            with open(os.devnull) as nothing:
                for fd in map(int, os.listdir("/proc/self/fd")):
                    with suppress(OSError):
                        if self._includes(fd):
                            os.dup2(nothing.fileno(), fd, inheritable=False)
            self.listening.clear()
            self.connected.clear()

    def _includes(self, fd: int) -> bool:
        sock = socket.socket(fileno=fd)
        try:
            is_ip = sock.family in (socket.AF_INET, socket.AF_INET6)
            if not is_ip or sock.type != socket.SOCK_STREAM:
                return False
            host, port = sock.getsockname()[:2]
            for at in self.listening.values():
                if at.port == port and (at.host == host or at.is_wildcard):
                    return True
            return Address(*sock.getpeername()[:2]) in self.connected.values()
        finally:
            sock.detach()


def _close_all() -> None:
    for owner in list(_owners):
        with suppress(Exception):  # one failure must not leave the others open
            owner.close()
    _owners.clear()
