"""Small messages over one-way, non-blocking sockets. A Unix socket may carry a segment with one."""

from __future__ import annotations

import os
import socket
import struct
from collections import deque
from typing import NamedTuple

MAX_FRAME_BYTES = 1 << 30
_HEADER = struct.Struct("<B?QI")  # kind, whether a file descriptor comes with it, call, length


class Frame(NamedTuple):
    kind: int
    call: int  # how many collective calls the two ranks have shared
    payload: bytes = b""
    fd: int | None = None  # belongs to whoever holds the frame

    def discard(self) -> None:
        if self.fd is not None:
            os.close(self.fd)


class Outlet:
    """Frames to one peer. They queue until there is a socket, and while it is full."""

    def __init__(self) -> None:
        self.sock: socket.socket | None = None
        self.backlog: deque[tuple[memoryview, int | None]] = deque()
        self.broken_at: float | None = None

    def put(self, frame: Frame, first: bool = False) -> None:
        header = _HEADER.pack(frame.kind, frame.fd is not None, frame.call, len(frame.payload))
        entry = memoryview(header + frame.payload), frame.fd
        self.backlog.insert(0 if first else len(self.backlog), entry)

    def flush(self) -> None:
        """Sends what fits now. Raises OSError if the peer is gone."""
        while self.backlog and self.sock is not None:
            data, fd = self.backlog[0]
            try:
                if fd is None:
                    sent = self.sock.send(data)
                else:
                    sent = socket.send_fds(self.sock, [data], [fd])
                    os.close(fd)
            except BlockingIOError:
                return
            if sent < len(data):
                self.backlog[0] = data[sent:], None
            else:
                self.backlog.popleft()

    def close(self) -> None:
        while self.backlog:
            if (fd := self.backlog.pop()[1]) is not None:
                os.close(fd)
        if self.sock is not None:
            self.sock.close()
            self.sock = None


class Inlet:
    """Frames from one connection."""

    def __init__(self, sock: socket.socket, limit: int) -> None:
        self.sock = sock
        self.limit = limit
        self.peer: int | None = None  # until it has introduced itself
        self.is_local = sock.family == socket.AF_UNIX
        self._buffer = bytearray()
        self._fds: deque[int] = deque()

    def fill(self) -> None:
        """Takes in what has arrived. Raises OSError at the end of the stream."""
        try:
            data, fds, _, _ = socket.recv_fds(self.sock, 1 << 16, 4)
        except BlockingIOError:
            return
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds.extend(fds)
        if not data:
            raise ConnectionResetError
        self._buffer += data

    def take(self) -> Frame | None:
        """The next whole frame. Raises OSError on one that breaks the rules."""
        if len(self._buffer) < _HEADER.size:
            return None
        kind, has_fd, call, length = _HEADER.unpack_from(self._buffer)
        if length > self.limit or (has_fd and not self._fds):
            raise ConnectionAbortedError
        if len(self._buffer) < (end := _HEADER.size + length):
            return None
        payload = bytes(self._buffer[_HEADER.size : end])
        del self._buffer[:end]
        return Frame(kind, call, payload, self._fds.popleft() if has_fd else None)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
        self.sock.close()
