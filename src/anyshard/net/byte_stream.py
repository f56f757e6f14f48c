"""Lanes: one-way byte streams that carry large tensors past the channel's encryption.

On one host a lane is a ring in shared memory, with a Unix socket for its signals. The receiver
copies out of the ring while the sender copies in, into a tensor of its own. On a trusted network a
lane is plain TCP. The sender dials, and presents a random token that its messages then name.
"""

from __future__ import annotations

import os
import secrets
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from anyshard.net.addresses import Address
from anyshard.net.directory import is_same_user
from anyshard.net.secure_channel import Peer
from anyshard.runtime import settings
from anyshard.runtime.memory import Segment, bytes_of

RING_BYTES = 8 << 20
PIECE_BYTES = 512 << 10
AT_ONCE_BYTES = 2 << 20

_TOKEN_BYTES = 16
_COUNT = struct.Struct("<Q")
_MAX_UNCLAIMED = 256
_TICK = 0.25  # how often a wait looks at its deadline and its peer


class Lane:
    """Plain TCP. Methods raise TimeoutError at `deadline`, and another OSError if it is cut."""

    def __init__(self, sock: socket.socket, token: bytes, peer: Peer) -> None:
        self.token, self._socket, self._peer = token, sock, peer
        sock.settimeout(_TICK)

    def write_at_once(self, buffers: Sequence[memoryview], nbytes: int) -> bool:
        """Writes all of a short message if that needs no waiting, and says whether it did."""
        return False

    def write(self, buffers: Sequence[memoryview], deadline: float) -> None:
        for rest in buffers:
            while rest:
                rest = rest[self._patiently(self._socket.send, rest, deadline) :]

    def read(self, buffers: Sequence[memoryview], deadline: float, waiting: int = 0) -> None:
        """`waiting` is the message's size if `write_at_once` wrote it."""
        if waiting:
            raise ValueError("a message can't be waiting in a TCP lane")
        for rest in buffers:
            while rest:
                rest = rest[self._patiently(self._socket.recv_into, rest, deadline) :]

    def close(self) -> None:
        self._socket.close()

    def _patiently(self, operation: Callable[[Any], Any], argument: Any, deadline: float) -> Any:
        while True:
            try:
                if result := operation(argument):
                    return result
                raise ConnectionAbortedError("the other side gave up")
            except TimeoutError:
                if self._peer.gone is not None:
                    raise ConnectionResetError(self._peer.gone) from None
                if time.monotonic() > deadline:
                    raise


class _Ring(Lane):
    """Each side tells the other how many bytes it has written, or read, in all."""

    def __init__(self, sock: socket.socket, token: bytes, peer: Peer, segment: Segment) -> None:
        super().__init__(sock, token, peer)
        self._ring = bytes_of(segment.bytes)
        self._ours = self._told = self._theirs = 0

    def write_at_once(self, buffers: Sequence[memoryview], nbytes: int) -> bool:
        if nbytes > AT_ONCE_BYTES:
            return False
        if self._room() < nbytes:
            self._socket.settimeout(0)
            with suppress(BlockingIOError):
                self._listen(0)
            self._socket.settimeout(_TICK)
        if self._room() < nbytes:
            return False
        for rest in buffers:
            while rest:
                rest = self._put(rest, len(rest))
        self._told = self._ours  # the message itself says so
        return True

    def write(self, buffers: Sequence[memoryview], deadline: float) -> None:
        for rest in buffers:
            while rest:
                while not self._room():
                    self._tell(deadline)
                    self._listen(deadline)
                rest = self._put(rest, min(self._room(), PIECE_BYTES))
                if self._ours - self._told >= PIECE_BYTES:
                    self._tell(deadline)
        self._tell(deadline)

    def read(self, buffers: Sequence[memoryview], deadline: float, waiting: int = 0) -> None:
        if self._socket.fileno() < 0:
            raise ConnectionAbortedError("an earlier message was cut short")
        self._theirs = max(self._theirs, self._ours + waiting)
        for rest in buffers:
            while rest:
                while self._theirs == self._ours:
                    self._listen(deadline)
                start = self._ours % len(self._ring)
                most = min(len(rest), self._theirs - self._ours, AT_ONCE_BYTES)
                piece = self._ring[start : start + most]
                rest[: len(piece)], rest = piece, rest[len(piece) :]
                self._ours += len(piece)
                if self._ours - self._told >= PIECE_BYTES:
                    with suppress(OSError):  # the sender may have finished and left
                        self._tell(0)

    def _room(self) -> int:
        return len(self._ring) - max(self._ours - self._theirs, 0)

    def _put(self, data: memoryview, most: int) -> memoryview:
        start = self._ours % len(self._ring)
        size = min(len(data), most, len(self._ring) - start)
        self._ring[start : start + size] = data[:size]
        self._ours += size
        return data[size:]

    def _tell(self, deadline: float) -> None:
        if self._told != self._ours:
            self._patiently(self._socket.send, _COUNT.pack(self._ours), deadline)
            self._told = self._ours

    def _listen(self, deadline: float) -> None:
        counts = self._patiently(self._socket.recv, 4096, deadline)
        if len(counts) % _COUNT.size:
            raise ConnectionAbortedError("a signal is malformed")
        self._theirs = max(self._theirs, _COUNT.unpack(counts[-_COUNT.size :])[0])


class Lanes:
    """Where a worker's lanes begin and end. `local` and `plain` are its addresses, or empty."""

    def __init__(self, host: str, trusts_network: bool) -> None:
        self.local = self.plain = ""
        self._selector, self._lock = selectors.DefaultSelector(), threading.Lock()
        self._greeting: list[socket.socket] = []
        self._unclaimed: dict[bytes, tuple[socket.socket, list[int]]] = {}
        if settings.shared_memory_allowed() and Segment.available():
            with suppress(OSError):
                self._listen(socket.AF_UNIX, name := f"\0anyshard-{secrets.token_hex(16)}")
                self.local = name
        if trusts_network:
            self.plain = str(Address(host, self._listen(Address(host, 0).family, (host, 0))[1]))

    def dial(self, peer: Peer, local: str, plain: str) -> Lane | None:
        """A lane to the worker with these addresses, or None if the channel has to do."""
        token = secrets.token_bytes(_TOKEN_BYTES)
        if self.local and local.startswith("\0"):
            sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
            sock.settimeout(2)
            with suppress(OSError):
                if sock.connect_ex(local) == 0 and is_same_user(sock):
                    segment = Segment.create(RING_BYTES)
                    socket.send_fds(sock, [token], [segment.fd])
                    return _Ring(sock, token, peer, segment)
            sock.close()
        if self.plain and plain:
            with suppress(OSError):
                sock = socket.create_connection(Address.parse(plain), 2)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.sendall(token)
                return Lane(sock, token, peer)
        return None

    def claim(self, peer: Peer, token: bytes) -> Lane:
        """The lane that `peer` has dialled. Raises OSError if there is none."""
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            with self._lock:
                if self._selector.get_map() is None:
                    break
                if token in self._unclaimed:
                    sock, fds = self._unclaimed.pop(token)
                    if not fds:
                        return Lane(sock, token, peer)
                    return _Ring(sock, token, peer, Segment(fds[0]))
                for key, _ in self._selector.select(0.05):
                    with suppress(OSError):
                        key.data(key.fileobj)
                while len(self._greeting) > _MAX_UNCLAIMED:
                    self._selector.unregister(oldest := self._greeting.pop(0))
                    oldest.close()
                while len(self._unclaimed) > _MAX_UNCLAIMED:
                    self._discard(next(iter(self._unclaimed)))
        raise ConnectionAbortedError("the lane that the message names was never opened")

    def close(self) -> None:
        with self._lock:
            for key in list(self._selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
            self._selector.close()
            for token in list(self._unclaimed):
                self._discard(token)

    def _listen(self, family: int, address: str | tuple[str, int]) -> Any:
        sock = socket.socket(family, socket.SOCK_STREAM)
        sock.bind(address)
        sock.listen(socket.SOMAXCONN)
        sock.setblocking(False)
        self._selector.register(sock, selectors.EVENT_READ, self._accept)
        return sock.getsockname()

    def _accept(self, listener: socket.socket) -> None:
        sock, _ = listener.accept()
        if sock.family == socket.AF_UNIX and not is_same_user(sock):
            sock.close()
        else:
            sock.setblocking(False)
            self._greeting.append(sock)
            self._selector.register(sock, selectors.EVENT_READ, self._greet)

    def _greet(self, sock: socket.socket) -> None:
        self._greeting.remove(sock)
        self._selector.unregister(sock)
        token, fds, _, _ = socket.recv_fds(sock, _TOKEN_BYTES, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
        self._discard(token)
        self._unclaimed[token] = sock, fds
        if len(token) != _TOKEN_BYTES or (sock.family == socket.AF_UNIX and not fds):
            self._discard(token)

    def _discard(self, token: bytes) -> None:
        if token in self._unclaimed:
            sock, fds = self._unclaimed.pop(token)
            sock.close()
            for fd in fds:
                os.close(fd)
