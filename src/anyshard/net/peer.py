"""`Peer`: one connection of a secure channel, and the frames that its messages are cut into."""

from __future__ import annotations

import enum
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

import numpy as np
import zmq

from anyshard.errors import InvalidValueError, PeerError, PeerTimeoutError
from anyshard.net.unix_transport import UnixTransport

FRAME_BYTES = 120 << 10  # longer messages are cut up, so that heartbeats pass between the pieces
WINDOW = 2048  # with this many frames that the peer hasn't read, `send` waits

Bytes = bytes | bytearray | memoryview

# A frame's first byte. An empty frame says nothing.
HELLO, _WHOLE, _FIRST, _NEXT, _READ, _BYE, OFFER, _SWITCH = (bytes([kind]) for kind in range(8))
GREETING = HELLO + b"anyshard channel 1"
_SIZE = struct.Struct("<Q")
_READ_EVERY = 256
_EVENTS, _POLLIN, NOW = zmq.EVENTS, int(zmq.POLLIN), int(zmq.NOBLOCK)
_MORE = int(zmq.SNDMORE | zmq.NOBLOCK)
_send = zmq.backend.Socket.send  # without the Python wrapper, whose cost shows in a small call


class Socket:
    """A ZeroMQ socket, with the lock that lets several threads use it."""

    def __init__(self, raw: zmq.Socket[bytes], monitor: Socket | None = None) -> None:
        self.raw, self.monitor, self.lock = raw, monitor, threading.RLock()
        self.fd: int = raw.getsockopt(zmq.FD)  # type: ignore[assignment]
        self.parts = {zmq.DEALER: 1, zmq.ROUTER: 2}.get(raw.type, 0)  # type: ignore[call-overload]
        self.peers: dict[bytes, Peer] = {}  # by routing id, which is empty on the calling side
        self.handle: Callable[[list[bytes]], object] = lambda frames: None

    def has_input(self) -> bool:
        return bool(self.raw.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def close(self, linger_ms: int) -> None:
        with self.lock:
            if self.monitor is not None and not self.raw.closed:
                self.raw.monitor(None, 0)  # first, or ZeroMQ blocks on its next event
                self.monitor.close(0)
            self.raw.close(linger_ms)


class _PeerOwner(Protocol):
    """What a peer needs of the `Channel` that it belongs to."""

    max_message_bytes: int

    def is_own_thread(self) -> bool: ...
    def _soon(self, task: Callable[[], object]) -> None: ...
    def _drain(self, sock: Socket) -> None: ...
    def _lose(self, peer: Peer) -> None: ...
    def _forget(self, peer: Peer) -> None: ...
    def _add_unix(self, peer: Peer, unix: UnixTransport) -> None: ...
    def _read_unix(self, peer: Peer) -> None: ...
    def _flush(self, unix: UnixTransport) -> None: ...


class Ending(enum.Enum):
    """How a connection ended."""

    CLOSED = enum.auto()  # on purpose, by either side
    DROPPED = enum.auto()  # by this side, for a malformed message
    LOST = enum.auto()  # the other process died, or can't be reached


class Peer:
    """The other end of one connection. `gone` is None, or says why the connection ended."""

    def __init__(self, channel: _PeerOwner, sock: Socket, route: bytes, name: str) -> None:
        self.name = name  # how errors refer to it; the owner may change that
        self.gone: str | None = None
        self.ending: Ending | None = None
        self._channel, self._socket, self._route = channel, sock, route
        self._sent = self._read = self._received = 0  # frames; `_read` is what the peer has read
        self._room = threading.Condition()
        self._one_long_message = threading.Lock()
        self._buffer, self._filled = memoryview(b""), 0
        self._offered: socket.socket | None = None  # where the other end may open a Unix transport
        self._unix: UnixTransport | None = None

    def __repr__(self) -> str:
        return f"<Peer {self.name}>"

    def send(self, *parts: Bytes, timeout: float | None = 60.0) -> None:
        """Queues one message, the parts joined. Any thread may call it, and reuse the parts after.

        Raises PeerError if the peer has gone, and PeerTimeoutError, with nothing sent, if its
        queue stays full. With `timeout=None` it never waits. A memoryview must be of single bytes.
        """
        size, limit = sum(map(len, parts)), self._channel.max_message_bytes
        if size > limit:
            raise InvalidValueError(
                f"a message of {size:,} bytes to {self.name} is over the limit of {limit:,}"
            )
        is_full = self._sent - self._read >= WINDOW
        if is_full and timeout is not None and not self._channel.is_own_thread():
            self._await_room(timeout)
        if size <= FRAME_BYTES:
            self._put(b"".join((_WHOLE, *parts)))
        else:
            with self._one_long_message:
                self._put(_FIRST + _SIZE.pack(size))
                for frame in _cut(parts):
                    self._put(frame)

    def close(
        self, reason: str = "it was closed on this side", ending: Ending = Ending.CLOSED
    ) -> None:
        """Ends the connection, after what was sent already. `on_gone` follows on both sides."""
        with suppress(PeerError):
            self._put(_BYE)
        self._end(ending, reason)

    def _await_room(self, timeout: float) -> None:
        with self._room:
            if not self._room.wait_for(
                lambda: self.gone or self._sent - self._read < WINDOW,
                min(timeout, threading.TIMEOUT_MAX),
            ):
                raise PeerTimeoutError(
                    f"{self.name} has read nothing for {timeout:g} s, and its queue is full"
                )

    def _put(self, frame: bytes) -> None:
        sock = self._socket
        with sock.lock:
            if self.gone is not None or sock.raw.closed:
                raise PeerError(f"{self.name} has gone: {self.gone or 'the channel is closed'}")
            if frame and (unix := self._unix) is not None:  # probes test the connection
                with suppress(OSError):  # the channel's thread is about to find it closed
                    if unix.put(frame):
                        self._channel._soon(partial(self._channel._flush, unix))
                self._sent += 1
                return
            try:
                if self._route:
                    _send(sock.raw, self._route, _MORE)
                _send(sock.raw, frame, NOW)
                self._sent += 1
            except zmq.ZMQError:
                self._channel._soon(partial(self._channel._lose, self))
                raise PeerError(f"{self.name} has gone: the connection was lost") from None
            except BaseException:  # Ctrl-C: the next message must not be taken for this one's end
                with suppress(zmq.ZMQError):
                    sock.raw.send(b"", NOW)
                raise
            finally:
                if sock.has_input():  # sending can swallow the signal that would have said so
                    self._channel._soon(partial(self._channel._drain, sock))

    def _take(self, frame: bytes) -> memoryview | None:
        """The message that this frame completes, if any. Raises ValueError if it is malformed."""
        self._received += 1
        if self._received % _READ_EVERY == 0:
            with suppress(PeerError):
                self._put(_READ + _SIZE.pack(self._received))
        kind, body = frame[:1], memoryview(frame)[1:]
        if kind == _WHOLE and len(body) <= self._channel.max_message_bytes:
            return body
        if kind == _NEXT and 0 < len(body) <= len(self._buffer) - self._filled:
            self._buffer[self._filled : self._filled + len(body)] = body
            self._filled += len(body)
            if self._filled == len(self._buffer):
                whole, self._buffer, self._filled = self._buffer, memoryview(b""), 0
                return whole
        elif kind == _FIRST and len(body) == _SIZE.size:
            if (size := _SIZE.unpack(body)[0]) > self._channel.max_message_bytes:
                raise ValueError(f"a message of {size:,} bytes is over the limit")
            self._buffer, self._filled = np.empty(size, np.uint8).data, 0
        elif kind == _READ and len(body) == _SIZE.size:
            with self._room:
                self._read = _SIZE.unpack(body)[0]
                self._room.notify_all()
        elif kind == _BYE:
            self._end(Ending.CLOSED, "it closed the connection")
        elif kind == OFFER and self._route and self._unix is None:
            if frame[1:2] == b"\0" and (unix := UnixTransport.dial(bytes(body[:100]).decode())):
                self._switch(unix)
            else:
                self._put(OFFER)
        elif kind == OFFER and self._offered is not None:  # it is declined
            self._offered.close()
            self._offered = None
        elif kind == _SWITCH and (self._offered or self._unix):
            if (listener := self._offered) is not None:
                self._offered = None
                self._switch(UnixTransport.accept(listener))
            self._channel._read_unix(self)
        elif frame and frame != GREETING:
            raise ValueError("a frame is malformed, or over the size limit")
        return None

    def _switch(self, unix: UnixTransport) -> None:
        with self._socket.lock:
            with suppress(PeerError):
                self._put(_SWITCH)
            self._unix = unix
        self._channel._add_unix(self, unix)

    def _end(self, ending: Ending, reason: str) -> None:
        with self._room:
            if self.gone is None:
                self.ending, self.gone = ending, reason
                self._room.notify_all()
                self._channel._soon(partial(self._channel._forget, self))


def _cut(parts: Sequence[Bytes]) -> Iterator[bytes]:
    pieces: list[Bytes] = [_NEXT]
    room = FRAME_BYTES
    for part in parts:
        rest = memoryview(part)
        while len(rest) >= room:
            yield b"".join((*pieces, rest[:room]))
            rest, pieces, room = rest[room:], [_NEXT], FRAME_BYTES
        pieces.append(rest)
        room -= len(rest)
    if room < FRAME_BYTES:
        yield b"".join(pieces)
