"""Listening, accepting and dialling: by Unix socket within a host, and by TCP between hosts.

Every socket made here is non-blocking, and is closed in a forked child. Running out of file
descriptors is always raised: it is never taken for "unreachable" or "no shared memory".
"""

from __future__ import annotations

import os
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from anyshard import settings
from anyshard.errors import explaining, tolerating
from anyshard.net import forks
from anyshard.net.addresses import Address
from anyshard.runtime.segments import Segment

DIAL_TIMEOUT = 2.0
TOKEN_BYTES = 16

# The peer's kernel answers these probes, so a busy process passes, and a lost host fails in 30 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def new_token() -> bytes:
    """A random password for a caller to present."""
    return secrets.token_bytes(TOKEN_BYTES)


def listen_local(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, str] | None:
    """A Unix socket and its abstract name, or None if this process can't share memory."""
    if not settings.shared_memory_allowed():
        return None
    if not Segment.available():
        require_descriptors(2)  # a segment takes two, so their lack may be the reason
        return None
    name = f"\0anyshard-{secrets.token_hex(16)}"
    with tolerating(OSError):
        return _listen(socket.AF_UNIX, name, kind), name
    return None


def listen_tcp(host: str) -> tuple[socket.socket, Address]:
    """A socket on a free port of `host`, and its address."""
    sock = _listen(Address(host, 0).family, (host, 0))
    return sock, Address(host, sock.getsockname()[1])


def accept(listener: socket.socket) -> socket.socket | None:
    """The next caller, if there is one. Another user's call on a Unix socket is turned away."""
    with tolerating(BlockingIOError, ConnectionError):
        sock, _ = listener.accept()
        with closing_on_error(sock):
            _check_user(sock)
            return _configured(sock)
    return None


def dial_local(name: str, kind: int = socket.SOCK_STREAM) -> socket.socket | None:
    """A connection to a Unix socket, or None unless this user listens there on this host."""
    with tolerating(OSError), closing_on_error(socket.socket(socket.AF_UNIX, kind)) as sock:
        _configured(sock).connect(name)
        _check_user(sock)
        return sock
    return None


def dial_tcp(address: Address, timeout: float = DIAL_TIMEOUT) -> socket.socket:
    """Raises ConnectionRefusedError if nobody listens there, and another OSError if unreachable."""
    with explaining(), closing_on_error(socket.create_connection(address, timeout)) as sock:
        if sock.getsockname() == sock.getpeername():  # TCP lets a free port dial itself
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionRefusedError("Connection refused")
        return _configured(sock)


def require_descriptors(count: int) -> None:
    """Raises unless `count` more files can be opened.

    ZeroMQ and c10d would hang or abort instead.
    """
    with explaining(), ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _listen(
    family: int, address: str | tuple[str, int], kind: int = socket.SOCK_STREAM
) -> socket.socket:
    with explaining(), closing_on_error(socket.socket(family, kind)) as sock:
        sock.bind(address)
        sock.listen(socket.SOMAXCONN)
        return _configured(sock)


def _check_user(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            raise ConnectionRefusedError("the other end belongs to another user")


def _configured(sock: socket.socket) -> socket.socket:
    forks.close_in_child(sock)
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


@contextmanager
def closing_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise
