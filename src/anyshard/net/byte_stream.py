"""One-way byte streams that carry large tensors beside the secure channel, unencrypted.

On one host a stream is a ring in shared memory, with a Unix socket for its signals: the receiver
copies out of the ring while the sender copies in. On a trusted network it is plain TCP. The sender
dials and presents a random token, which its messages on the secure channel then name.
"""

from __future__ import annotations

import errno
import os
import select
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from anyshard.errors import TooManyFilesError, explaining, tolerating
from anyshard.net import sockets
from anyshard.net.addresses import Address
from anyshard.net.secure_channel import Peer
from anyshard.runtime.memory import bytes_of
from anyshard.runtime.segments import Segment

RING_BYTES = 8 << 20
PIECE_BYTES = 512 << 10
AT_ONCE_BYTES = 2 << 20

_COUNT = struct.Struct("<Q")
_MAX_UNCLAIMED = 256
_TICK = 0.25  # how often a wait looks at its deadline and its peer


class ByteStream:
    """A stream over TCP. Methods raise TimeoutError at `deadline`, or another OSError if cut."""

    def __init__(self, sock: socket.socket, token: bytes, peer: Peer) -> None:
        self.token, self._socket, self._peer = token, sock, peer
        sock.settimeout(_TICK)
        self._hang_up = select.poll()
        self._hang_up.register(sock, select.POLLRDHUP)

    def is_cut(self) -> bool:
        """Whether the other side has closed it."""
        return bool(self._hang_up.poll(0))

    def write_at_once(self, buffers: Sequence[memoryview], nbytes: int) -> bool:
        """Writes all of a short message if that needs no waiting, and says whether it did."""
        return False

    def write(self, buffers: Sequence[memoryview], deadline: float) -> None:
        for rest in buffers:
            while rest:
                rest = rest[self._retry(self._socket.send, rest, deadline) :]

    def read(self, buffers: Sequence[memoryview], deadline: float, waiting: int = 0) -> None:
        """Fills `buffers`. `waiting` is the message's size if `write_at_once` wrote it."""
        if waiting:
            raise ValueError("a message can't be waiting in a TCP stream")
        for rest in buffers:
            while rest:
                rest = rest[self._retry(self._socket.recv_into, rest, deadline) :]

    def close(self) -> None:
        self._socket.close()

    def _retry(self, operation: Callable[[Any], Any], argument: Any, deadline: float) -> Any:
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


class _SharedRing(ByteStream):
    """A stream through shared memory. Each side signals its total of bytes written, or read."""

    def __init__(self, sock: socket.socket, token: bytes, peer: Peer, segment: Segment) -> None:
        super().__init__(sock, token, peer)
        self._ring = bytes_of(segment.bytes)
        self._ours = self._told = self._theirs = 0  # `_told` is our total as last signalled

    def write_at_once(self, buffers: Sequence[memoryview], nbytes: int) -> bool:
        if nbytes > AT_ONCE_BYTES:
            return False
        if self._room() < nbytes:
            self._socket.settimeout(0)
            with suppress(BlockingIOError):
                self._await_signal(0)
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
                    self._signal(deadline)
                    self._await_signal(deadline)
                rest = self._put(rest, min(self._room(), PIECE_BYTES))
                if self._ours - self._told >= PIECE_BYTES:
                    self._signal(deadline)
        self._signal(deadline)

    def read(self, buffers: Sequence[memoryview], deadline: float, waiting: int = 0) -> None:
        if self._socket.fileno() < 0:
            raise ConnectionAbortedError("an earlier message was cut short")
        self._theirs = max(self._theirs, self._ours + waiting)
        for rest in buffers:
            while rest:
                while self._theirs == self._ours:
                    self._await_signal(deadline)
                start = self._ours % len(self._ring)
                most = min(len(rest), self._theirs - self._ours, AT_ONCE_BYTES)
                piece = self._ring[start : start + most]
                rest[: len(piece)], rest = piece, rest[len(piece) :]
                self._ours += len(piece)
                if self._ours - self._told >= PIECE_BYTES:
                    with suppress(OSError):  # the sender may have finished and left
                        self._signal(0)

    def _room(self) -> int:
        return len(self._ring) - max(self._ours - self._theirs, 0)

    def _put(self, data: memoryview, most: int) -> memoryview:
        start = self._ours % len(self._ring)
        size = min(len(data), most, len(self._ring) - start)
        self._ring[start : start + size] = data[:size]
        self._ours += size
        return data[size:]

    def _signal(self, deadline: float) -> None:
        if self._told != self._ours:
            self._retry(self._socket.send, _COUNT.pack(self._ours), deadline)
            self._told = self._ours

    def _await_signal(self, deadline: float) -> None:
        counts = self._retry(self._socket.recv, 4096, deadline)
        if len(counts) % _COUNT.size:
            raise ConnectionAbortedError("a signal is malformed")
        self._theirs = max(self._theirs, _COUNT.unpack(counts[-_COUNT.size :])[0])


class StreamEndpoint:
    """Opens a worker's streams to others, and accepts theirs.

    Others dial `unix_address` or `tcp_address`. Either is empty if that kind is not on offer.
    """

    def __init__(self, host: str, trusts_network: bool) -> None:
        self._selector, self._lock = selectors.DefaultSelector(), threading.Lock()
        self._greeting: list[socket.socket] = []  # accepted, but their token has yet to come
        self._unclaimed: dict[bytes, tuple[socket.socket, list[int]]] = {}
        unix, self.unix_address = sockets.listen_local() or (None, "")
        tcp, address = sockets.listen_tcp(host) if trusts_network else (None, "")
        self.tcp_address = str(address)
        self._listeners = list(filter(None, (unix, tcp)))
        self._spare = socket.socket(socket.AF_UNIX)  # holds a descriptor in reserve
        for listener in self._listeners:
            self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def dial(self, peer: Peer, unix_address: str, tcp_address: str) -> ByteStream | None:
        """A stream to the worker with these addresses, or None if the channel has to do."""
        token = sockets.new_token()
        is_unix = self.unix_address and unix_address.startswith("\0")
        if is_unix and (sock := sockets.dial_local(unix_address)):
            with tolerating(OSError), sockets.closing_on_error(sock):
                segment = Segment.create(RING_BYTES)
                socket.send_fds(sock, [token], [segment.fd])
                return _SharedRing(sock, token, peer, segment)
        if self.tcp_address and tcp_address:
            with tolerating(OSError):
                sock = sockets.dial_tcp(Address.parse(tcp_address))
                sock.sendall(token)
                return ByteStream(sock, token, peer)
        return None

    def claim(self, peer: Peer, token: bytes) -> ByteStream:
        """The stream that `peer` has dialled with this token. Raises OSError if there is none."""
        try:
            return self._await_stream(peer, token)
        except TooManyFilesError:
            self._hang_up_on_callers()
            raise

    def close(self) -> None:
        with self._lock:
            self._trim(0)
            self._selector.close()
            for sock in (*self._listeners, self._spare):
                sock.close()

    @explaining()
    def _await_stream(self, peer: Peer, token: bytes) -> ByteStream:
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            with self._lock:
                if self._selector.get_map() is None:
                    break
                if token in self._unclaimed:
                    sock, fds = self._unclaimed.pop(token)
                    if not fds:
                        return ByteStream(sock, token, peer)
                    with sockets.closing_on_error(sock):
                        return _SharedRing(sock, token, peer, Segment(fds[0]))
                for key, _ in self._selector.select(0.05):
                    with tolerating(OSError):
                        key.data(key.fileobj)
                self._trim(_MAX_UNCLAIMED)
        raise ConnectionAbortedError("the stream that the message names was never opened")

    def _hang_up_on_callers(self) -> None:
        """Ends the unclaimed streams, whose senders would otherwise wait for us to read."""
        with self._lock, suppress(OSError):
            self._trim(0)
            self._spare.close()  # accepting a call needs a descriptor, even just to end it
            for listener in self._listeners:
                while sock := sockets.accept(listener):
                    sock.close()
            self._spare = socket.socket(socket.AF_UNIX)

    def _trim(self, most: int) -> None:
        """Closes the oldest unclaimed streams, leaving `most` at each stage."""
        while len(self._greeting) > most:
            self._selector.unregister(oldest := self._greeting.pop(0))
            oldest.close()
        while len(self._unclaimed) > most:
            self._discard(next(iter(self._unclaimed)))

    def _accept(self, listener: socket.socket) -> None:
        if sock := sockets.accept(listener):
            self._greeting.append(sock)
            self._selector.register(sock, selectors.EVENT_READ, self._greet)

    def _greet(self, sock: socket.socket) -> None:
        self._greeting.remove(sock)
        self._selector.unregister(sock)
        token, fds, flags, _ = socket.recv_fds(sock, sockets.TOKEN_BYTES, 1)
        if flags & socket.MSG_CTRUNC and not fds:  # the kernel had no room for the descriptor
            sock.close()
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        for fd in fds:
            os.set_inheritable(fd, False)
        self._discard(token)
        self._unclaimed[token] = sock, fds
        if len(token) != sockets.TOKEN_BYTES or (sock.family == socket.AF_UNIX and not fds):
            self._discard(token)

    def _discard(self, token: bytes) -> None:
        if token in self._unclaimed:
            sock, fds = self._unclaimed.pop(token)
            sock.close()
            for fd in fds:
                os.close(fd)
