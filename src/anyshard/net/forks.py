"""Takes the channels' TCP sockets away from a forked child, such as a data loader's worker.

It would keep a port from being listened on again, and hide its parent's death from peers. ZeroMQ
doesn't tell its descriptors, so they are found by their ports.
"""

from __future__ import annotations

import os
import socket
import weakref
from contextlib import suppress

from anyshard.net.addresses import Address

_listening: weakref.WeakKeyDictionary[object, Address] = weakref.WeakKeyDictionary()
_connected: weakref.WeakKeyDictionary[object, Address] = weakref.WeakKeyDictionary()


def note(owner: object, address: Address, is_listening: bool) -> None:
    (_listening if is_listening else _connected)[owner] = address


def forget(owner: object) -> None:
    _listening.pop(owner, None)
    _connected.pop(owner, None)


def _is_ours(fd: int) -> bool:
    sock = socket.socket(fileno=fd)
    try:
        if sock.family not in (socket.AF_INET, socket.AF_INET6) or sock.type != socket.SOCK_STREAM:
            return False
        host, port = sock.getsockname()[:2]
        if any(
            at.port == port and at.host in (host, "0.0.0.0", "::") for at in _listening.values()
        ):
            return True
        return Address(*sock.getpeername()[:2]) in _connected.values()
    finally:
        sock.detach()


def _disown() -> None:
    if _listening or _connected:
        with suppress(OSError), open(os.devnull) as nothing:
            for fd in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError):
                    if _is_ours(fd):
                        os.dup2(nothing.fileno(), fd, inheritable=False)
        _listening.clear()
        _connected.clear()


os.register_at_fork(after_in_child=_disown)
