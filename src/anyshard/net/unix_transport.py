"""`UnixTransport`: a Unix socket that takes a connection's frames when both ends are on one host.

It spares each frame ZeroMQ's two threads and its cipher. Only one user can open it, and no other
can see into it. The caller of the connection listens, and the other end dials:

    caller --offer--> other --switch--> caller --switch--> other

Each end sends on the Unix transport after its own `switch`, and reads it after the other's. So
frames keep their order.
"""

from __future__ import annotations

import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress

from anyshard.net import sockets


class UnixTransport:
    """One end of the socket, with a queue for the frames that it can't take yet."""

    def __init__(self, sock: socket.socket) -> None:
        self.fd, self._socket, self._lock = sock.fileno(), sock, threading.Lock()
        self._unsent: deque[bytes] = deque()

    @staticmethod
    def listen() -> tuple[socket.socket, str] | None:
        with suppress(OSError):  # the connection works without
            return sockets.listen_local(socket.SOCK_SEQPACKET)
        return None

    @staticmethod
    def dial(name: str) -> UnixTransport | None:
        with suppress(OSError):
            sock = sockets.dial_local(name, socket.SOCK_SEQPACKET)
            return UnixTransport(sock) if sock else None
        return None

    @staticmethod
    def accept(listener: socket.socket) -> UnixTransport:
        """Accepts the peer's waiting connection, and skips any that other users made before it."""
        with listener:
            for _ in range(socket.SOMAXCONN):
                if sock := sockets.accept(listener):
                    return UnixTransport(sock)
        raise ConnectionAbortedError("the shortcut that it named was never opened")

    def put(self, frame: bytes) -> bool:
        """Sends or queues a frame, without waiting.

        True if the queue was empty and now needs `flush`.
        """
        with self._lock:
            if not self._unsent:
                try:
                    self._socket.send(frame, socket.MSG_NOSIGNAL)
                    return False
                except BlockingIOError:
                    pass
            self._unsent.append(frame)
            return len(self._unsent) == 1

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def flush(self) -> bool:
        """Sends what it can, and says whether that was all."""
        with self._lock:
            try:
                while self._unsent:
                    self._socket.send(self._unsent[0], socket.MSG_NOSIGNAL)
                    self._unsent.popleft()
            except BlockingIOError:
                return False
            except OSError:  # reading finds out why
                self._unsent.clear()
            return True

    def take(self, buffer: memoryview) -> bytes | None:
        """The next frame, if one has come. It is empty at the end."""
        while True:
            try:
                return bytes(buffer[: self._socket.recv_into(buffer)])
            except BlockingIOError:
                return None
            except ConnectionResetError:  # said once, ahead of the frames that are left
                continue

    def close(self, linger: float) -> None:
        deadline, poller = time.monotonic() + linger, select.poll()
        poller.register(self.fd, select.POLLOUT)
        while not self.flush() and (left := deadline - time.monotonic()) > 0:
            poller.poll(1000 * left)
        with self._lock:
            self._socket.close()
