"""Small messages over one-way, non-blocking sockets. A Unix socket may carry a file with one.

A signal's handler may raise between any two Python calls, which would lose the result of a `send`
or a `recv`, and with it our place in the stream. So both are called through `map`, whose result
is stored before a handler can run.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
from collections import deque
from typing import Any, NamedTuple

MAX_FRAME_BYTES = 1 << 30
LOST_FILE = -1  # in place of a descriptor that arrived when this process could open no more

_HEADER = struct.Struct("<B?QQI")  # kind, whether a file comes with it, group, call, length
_FD = struct.Struct("i")
_TRUNCATED = int(socket.MSG_CTRUNC)
_RECEIVE = (1 << 16,), (socket.CMSG_SPACE(_FD.size),), (getattr(socket, "MSG_CMSG_CLOEXEC", 0),)


class Frame(NamedTuple):
    """One message as it has been received."""

    kind: int
    group: int
    call: int  # its number among the group's calls
    payload: bytearray
    fd: int | None  # whoever takes the frame must close it


class FrameWriter:
    """Frames to one peer. They queue until there is a socket, and while it is full."""

    def __init__(self) -> None:
        self.sock: socket.socket | None = None
        self.backlog: deque[tuple[bytes | memoryview, list[Any], object]] = deque()
        self.broken_at: float | None = None
        self.is_used = False  # until it is, it can be closed without looking like a death
        self._greeting: bytes | None = None  # until it is in the backlog
        self._sent: list[int] = []  # of the backlog's first entry, and not yet taken off it

    def put(
        self, kind: int, group: int, call: int, payload: Any, file: tuple[int, object] | None = None
    ) -> None:
        """`file` is a descriptor to pass along, and the object that keeps it open."""
        data = _HEADER.pack(kind, file is not None, group, call, len(payload)) + payload
        self.is_used = True
        if file is None:
            self.backlog.append((data, [], None))
        else:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(file[0])
            self.backlog.append((data, [rights], file[1]))

    def open(self, sock: socket.socket, greeting: bytes) -> None:
        """Takes a connected socket. `greeting` is the payload of its first frame."""
        self._greeting = _HEADER.pack(0, False, 0, 0, len(greeting)) + greeting
        self.sock = sock

    def flush(self) -> None:
        """Sends what fits now. Raises OSError if the peer is gone."""
        backlog, sent = self.backlog, self._sent
        if backlog and self._greeting is not None:
            greeting, self._greeting = self._greeting, None
            backlog.appendleft((greeting, [], None))
        while backlog and self.sock is not None:
            data, rights, _ = backlog[0]
            size = len(data)
            if not sent:
                try:
                    sent.extend(map(self.sock.sendmsg, ([data],), (rights,)))
                except BlockingIOError:
                    return
                except OSError as error:
                    if error.errno == errno.ETOOMANYREFS:  # until the peer has taken some files
                        return
                    raise
            if sent[0] < size:
                backlog[0] = memoryview(data)[sent[0] :], [], None
            else:
                del backlog[0]
            del sent[0]

    def close(self) -> None:
        self.backlog.clear()
        if self.sock is not None:
            self.sock.close()
            self.sock = None


class FrameReader:
    """Frames from one connection."""

    def __init__(self, sock: socket.socket, limit: int) -> None:
        self.sock = sock
        self.limit = limit
        self.peer: int | None = None  # until it has introduced itself
        self.is_local = sock.family == socket.AF_UNIX
        self._reads: list[tuple[bytes, list[Any], int, Any]] = []
        self._buffer = bytearray()
        self._fds: deque[int] = deque()

    def fill(self) -> None:
        """Takes in what has arrived. Raises OSError at the end of the stream."""
        if not self._reads:
            try:
                self._reads.extend(map(self.sock.recvmsg, *_RECEIVE))
            except BlockingIOError:
                return
        data, rights, flags, _ = self._reads[0]
        if not data:
            raise ConnectionResetError
        if rights and len(rights[0][2]) >= _FD.size:
            self._fds += [fd for (fd,) in _FD.iter_unpack(rights[0][2])]
        elif flags & _TRUNCATED:
            self._fds += [LOST_FILE]
        self._buffer += data
        del self._reads[0]

    def peek(self) -> Frame | None:
        """The next whole frame. Raises OSError on one that breaks the rules."""
        if len(self._buffer) < _HEADER.size:
            return None
        kind, has_fd, group, call, length = _HEADER.unpack_from(self._buffer)
        if length > self.limit or (has_fd and not self._fds):
            raise ConnectionAbortedError
        if len(self._buffer) < (end := _HEADER.size + length):
            return None
        payload = self._buffer[_HEADER.size : end]
        return Frame(kind, group, call, payload, self._fds[0] if has_fd else None)

    def move_to(self, frames: deque[Frame], frame: Frame) -> None:
        """Takes the frame that `peek` gave off the stream, in a step that can't be interrupted."""
        del self._buffer[: _HEADER.size + len(frame.payload)]
        if frame.fd is not None:
            del self._fds[0]
        frames.append(frame)

    def close(self) -> None:
        while self._fds:
            if (fd := self._fds.pop()) != LOST_FILE:
                os.close(fd)
        self.sock.close()
