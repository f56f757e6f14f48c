"""One-way byte streams that carry large tensors beside the secure channel.

On one host a stream is a ring in shared memory, with a Unix socket for its signals: the receiver
copies out of the ring while the sender copies in. Where the kernel allows, it reads the largest
messages straight from the sender instead. Between hosts it is TCP, which is encrypted unless both
ends trust the network. The sender dials and presents a random token, which its messages on the
secure channel then name, along with the stream's key.
"""

from __future__ import annotations

import errno
import os
import secrets
import select
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from anyshard import settings
from anyshard.errors import TooManyFilesError, explaining, tolerating
from anyshard.net import sockets
from anyshard.net.addresses import Address
from anyshard.net.secure_channel import Peer
from anyshard.runtime import processes
from anyshard.runtime.memory import bytes_of
from anyshard.runtime.segments import Segment

RING_BYTES = 8 << 20
PIECE_BYTES = 512 << 10
AT_ONCE_BYTES = 2 << 20
DIRECT_BYTES = 1 << 20  # the least that the buffers of a direct read have, on average
RECORD_BYTES = 512 << 10
KEY_BYTES, _TAG_BYTES = 32, 16
_MOST_SEALED = 1 << 38  # bytes under one key, well within what AES-GCM is safe for

_COUNT = struct.Struct("<Q")
_TAKEN, _REFUSED = 1 << 63, 1 << 62  # in a signal: the answer to an offer of a direct read
_MAX_UNCLAIMED = 256
_NO, _YES = memoryview(b"\0"), memoryview(b"\1")
_TICK = 0.25  # how often a wait looks at its deadline and its peer


class ByteStream:
    """A stream over TCP. Methods raise TimeoutError at `deadline`, or another OSError if cut."""

    key = b""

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


class _EncryptedStream(ByteStream):
    """TCP in records of AES-256-GCM, numbered by their nonces. Its key is new, and its own."""

    def __init__(self, sock: socket.socket, token: bytes, peer: Peer, key: bytes) -> None:
        super().__init__(sock, token, peer)
        self.key, self._cipher, self._count = key, AESGCM(key), 0
        self._record = memoryview(bytearray(RECORD_BYTES + _TAG_BYTES))

    def is_cut(self) -> bool:
        return self._count * RECORD_BYTES > _MOST_SEALED or super().is_cut()

    def write(self, buffers: Sequence[memoryview], deadline: float) -> None:
        for nonce, piece, record in self._records(buffers):
            self._cipher.encrypt_into(nonce, piece, None, record)
            super().write([record], deadline)

    def read(self, buffers: Sequence[memoryview], deadline: float, waiting: int = 0) -> None:
        for nonce, piece, record in self._records(buffers):
            super().read([record], deadline, waiting)
            try:
                self._cipher.decrypt_into(nonce, record, None, piece)
            except InvalidTag:
                raise ConnectionAbortedError("they were altered on the way") from None

    def _records(self, buffers: Sequence[memoryview]) -> Iterator[tuple[bytes, Any, Any]]:
        for buffer in buffers:
            for start in range(0, len(buffer), RECORD_BYTES):
                piece, self._count = buffer[start : start + RECORD_BYTES], self._count + 1
                nonce = self._count.to_bytes(12, "little")
                yield nonce, piece, self._record[: len(piece) + _TAG_BYTES]


class _SharedRing(ByteStream):
    """A stream through shared memory. Each side signals its total of bytes written, or read."""

    def __init__(self, sock: socket.socket, token: bytes, peer: Peer, segment: Segment) -> None:
        super().__init__(sock, token, peer)
        self._ring = bytes_of(segment.bytes)
        self._ours = self._told = self._theirs = 0  # `_told` is our total as last signalled
        self._answer, self._may_be_direct = 0, settings.transport() == "auto"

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
        """After a direct read, one more byte says that the buffers stayed as they were for it."""
        if not (self._may_be_direct and sum(map(len, buffers)) >= DIRECT_BYTES * len(buffers)):
            self._write([_NO, *buffers], deadline)
            return
        offer = processes.process_token() + b"".join(
            _COUNT.pack(_address(each)) for each in buffers
        )
        self._answer = 0
        self._write([_YES, memoryview(offer)], deadline)
        while not self._answer:
            self._await_signal(deadline)
        self._may_be_direct = self._answer == _TAKEN
        self._write([_YES] if self._may_be_direct else buffers, deadline)

    def _write(self, buffers: Sequence[memoryview], deadline: float) -> None:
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
        if not waiting and self._next(1, deadline) == _YES:
            process_token = bytes(self._next(len(processes.process_token()), deadline))
            addresses = self._next(_COUNT.size * len(buffers), deadline).cast("Q")
            is_taken = self._may_be_direct and self._fetch(process_token, addresses, buffers)
            answer = _COUNT.pack(self._ours | (_TAKEN if is_taken else _REFUSED))
            self._retry(self._socket.send, answer, deadline)
            self._told, buffers = self._ours, [memoryview(bytearray(1))] if is_taken else buffers
        self._read(buffers, deadline)

    def _fetch(self, process_token: bytes, addresses: Any, buffers: Sequence[memoryview]) -> bool:
        sender = processes.Process(self._socket, process_token)
        if is_readable := sender.is_readable():
            for address, buffer in zip(addresses, buffers, strict=True):
                places = _address(buffer), address
                if buffer:
                    sender.read(*(processes.StridedRuns(at, (), (), len(buffer)) for at in places))
        return is_readable

    def _next(self, nbytes: int, deadline: float) -> memoryview:
        self._read([found := memoryview(bytearray(nbytes))], deadline)
        return found

    def _read(self, buffers: Sequence[memoryview], deadline: float) -> None:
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
        (last,) = _COUNT.unpack(counts[-_COUNT.size :])
        self._answer = last & (_TAKEN | _REFUSED)
        self._theirs = max(self._theirs, last - self._answer)


def _address(buffer: memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def _over_tcp(sock: socket.socket, token: bytes, peer: Peer, key: bytes) -> ByteStream:
    return _EncryptedStream(sock, token, peer, key) if key else ByteStream(sock, token, peer)


class StreamEndpoint:
    """Opens a worker's streams to others, and accepts theirs.

    Others dial `unix_address` or `tcp_address`. The former is empty without shared memory.
    """

    def __init__(self, host: str) -> None:
        self._selector, self._lock = selectors.DefaultSelector(), threading.Lock()
        self._greeting: list[socket.socket] = []  # accepted, but their token has yet to come
        self._unclaimed: dict[bytes, tuple[socket.socket, list[int]]] = {}
        unix, self.unix_address = sockets.listen_local() or (None, "")
        tcp, address = sockets.listen_tcp(host)
        self.tcp_address = str(address)
        self._listeners = list(filter(None, (unix, tcp)))
        self._spare = socket.socket(socket.AF_UNIX)  # holds a descriptor in reserve
        for listener in self._listeners:
            self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def dial(
        self, peer: Peer, unix_address: str, tcp_address: str, is_trusted: bool
    ) -> ByteStream | None:
        """A stream to the worker with these addresses, or None if the channel has to do."""
        token = sockets.new_token()
        is_unix = self.unix_address and unix_address.startswith("\0")
        if is_unix and (sock := sockets.dial_local(unix_address)):
            with tolerating(OSError), sockets.closing_on_error(sock):
                segment = Segment.create(RING_BYTES)
                socket.send_fds(sock, [token], [segment.fd])
                return _SharedRing(sock, token, peer, segment)
        with tolerating(OSError):
            sock = sockets.dial_tcp(Address.parse(tcp_address))
            sock.sendall(token)
            return _over_tcp(
                sock, token, peer, b"" if is_trusted else secrets.token_bytes(KEY_BYTES)
            )
        return None

    def claim(self, peer: Peer, token: bytes, key: bytes) -> ByteStream:
        """The stream that `peer` has dialled with this token. Raises OSError if there is none."""
        try:
            return self._await_stream(peer, token, key)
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
    def _await_stream(self, peer: Peer, token: bytes, key: bytes) -> ByteStream:
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            with self._lock:
                if self._selector.get_map() is None:
                    break
                if token in self._unclaimed:
                    sock, fds = self._unclaimed.pop(token)
                    if not fds:
                        return _over_tcp(sock, token, peer, key)
                    with sockets.closing_on_error(sock):
                        return _SharedRing(sock, token, peer, Segment(fds[0]))
                for ready, _ in self._selector.select(0.05):
                    with tolerating(OSError):
                        ready.data(ready.fileobj)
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
