"""Lets the ranks of a job read ranges of each other's files.

A request is the server's token, a start, a count and a name. The answer is the file's size, or a
negative `errno`, and then as many of those bytes as the file has. Sockets block in the kernel, so a
file of any size costs a few turns at the GIL, and one copy.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import selectors
import socket
import struct
import threading
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

from anyshard import settings
from anyshard.net import forks, sockets
from anyshard.net.addresses import Address
from anyshard.runtime.threads import start_thread

_REQUEST = struct.Struct(f"<{sockets.TOKEN_BYTES}sQQ96s")
_ANSWER = struct.Struct("<q")
_FIRST_REQUEST_SECONDS = 10.0
_MOST_STRANGERS = 64  # callers that have yet to show the token
_MOST_CONNECTIONS = 16  # of a client
_SEND_BUFFER_BYTES = 4 << 20


class ServerAddress(NamedTuple):
    token: bytes  # only the job's ranks are told it
    local: str | None  # an abstract Unix socket
    host: str
    port: int


class LinkError(Exception):
    """A server can't be reached, or has stopped answering. Its files may well be sound."""


class FileServer:
    """Serves the files below `folder` whose names match `allowed`, until `close`."""

    def __init__(self, folder: str, allowed: re.Pattern[str], host: str) -> None:
        self._folder, self._allowed = folder, allowed
        unix, local = sockets.listen_local() or (None, None)
        tcp, address = sockets.listen_tcp(host)
        self.address = ServerAddress(sockets.new_token(), local, *address)
        self._stop, stopped = socket.socketpair()
        forks.close_in_child(self._stop)
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        listeners = [tcp] if unix is None else [unix, tcp]
        start_thread(partial(self._listen, listeners, stopped), "files")

    def close(self) -> None:
        """Takes no more callers. Those that are connected are served until they hang up."""
        self._stop.close()

    def _listen(self, listeners: list[socket.socket], stopped: socket.socket) -> None:
        with selectors.PollSelector() as selector:
            for sock in (*listeners, stopped):
                selector.register(sock, selectors.EVENT_READ)
            while stopped not in (ready := [key.fileobj for key, _ in selector.select()]):
                for listener in filter(ready.__contains__, listeners):
                    with suppress(OSError):  # the caller will say that it got no answer
                        if caller := sockets.accept(listener):
                            self._strangers.acquire()
                            start_thread(partial(self._serve, caller), "files")
        for sock in (*listeners, stopped):
            sock.close()

    def _serve(self, sock: socket.socket) -> None:
        request = memoryview(bytearray(_REQUEST.size))
        with sock, suppress(OSError):
            try:
                _block_for(sock, _FIRST_REQUEST_SECONDS)
                _receive(sock, request)
            finally:
                self._strangers.release()
            _block_for(sock, settings.timeout())
            if sock.family == socket.AF_UNIX:  # TCP finds its own size
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            while True:
                token, start, count, name = _REQUEST.unpack(request)
                if not secrets.compare_digest(token, self.address.token):
                    return
                self._answer(sock, name.rstrip(b"\0").decode(errors="replace"), start, count)
                _receive(sock, request)

    def _answer(self, sock: socket.socket, name: str, start: int, count: int) -> None:
        try:
            if not self._allowed.fullmatch(name):
                raise OSError(errno.EACCES, name)
            fd = os.open(os.path.join(self._folder, name), os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            sock.sendall(_ANSWER.pack(-(error.errno or errno.EIO)), socket.MSG_NOSIGNAL)
            return
        try:
            size = os.fstat(fd).st_size
            sock.sendall(_ANSWER.pack(size), socket.MSG_NOSIGNAL)
            stop = min(start + count, size)
            while start < stop:
                if not (sent := os.sendfile(sock.fileno(), fd, start, stop - start)):
                    raise ConnectionAbortedError("the file has been cut")
                start += sent
        finally:
            os.close(fd)


class FileClient:
    """Reads from servers, over connections that last until the end of a `with` block.

    Its methods raise OSError for what is wrong with a file, and otherwise LinkError.
    """

    def __init__(self) -> None:
        self._open: dict[ServerAddress, socket.socket] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def read_into(self, server: ServerAddress, name: str, start: int, out: memoryview) -> None:
        if self._ask(server, name, start, out) < start + len(out):
            raise OSError(errno.EIO, "it has been cut")

    def read_whole(self, server: ServerAddress, name: str, limit: int) -> bytes:
        if (size := self._ask(server, name, 0, memoryview(bytearray()))) > limit:
            raise OSError(errno.EIO, f"it has {size} bytes, and the limit is {limit}")
        self.read_into(server, name, 0, out := memoryview(bytearray(size)))
        return bytes(out)

    def _ask(self, server: ServerAddress, name: str, start: int, out: memoryview) -> int:
        """Fills as much of `out` as the file has, and returns the file's size."""
        try:
            sock = self._open.pop(server, None) or _dial(server)
            with sockets.closing_on_error(sock):
                request = _REQUEST.pack(server.token, start, len(out), name.encode())
                sock.sendall(request, socket.MSG_NOSIGNAL)
                _receive(sock, answer := memoryview(bytearray(_ANSWER.size)))
                size: int = _ANSWER.unpack(answer)[0]
                _receive(sock, out[: max(size - start, 0)])
        except OSError as error:
            reason = "it does not answer" if isinstance(error, BlockingIOError) else error
            raise LinkError(f"{Address(server.host, server.port)}: {reason}") from error
        self._open[server] = sock  # the first in the dict is the least recently used
        if len(self._open) > _MOST_CONNECTIONS:
            self._open.pop(next(iter(self._open))).close()
        if size < 0:
            raise OSError(-size, os.strerror(-size))
        return size


def _dial(server: ServerAddress) -> socket.socket:
    sock = None
    if server.local and settings.shared_memory_allowed():
        sock = sockets.dial_local(server.local)
    sock = sock or sockets.dial_tcp(Address(server.host, server.port), _FIRST_REQUEST_SECONDS)
    _block_for(sock, settings.timeout())
    return sock


def _block_for(sock: socket.socket, seconds: float) -> None:
    """Has the kernel keep the deadline. Python's would return to the interpreter at each packet."""
    sock.setblocking(True)
    whole, rest = divmod(min(seconds, 1 << 30), 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(whole), int(rest * 1e6)))


def _receive(sock: socket.socket, out: memoryview) -> None:
    while out:
        if not (count := sock.recv_into(out, min(len(out), 1 << 30), socket.MSG_WAITALL)):
            raise ConnectionResetError("it has hung up")
        out = out[count:]
