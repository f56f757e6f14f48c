"""The wires between a communicator's ranks: Unix sockets, with no tags and no buffering.

Nothing here tells a dead peer from a late one. As over NVLink, a wait ends only with its data, an
abort or the timeout.
"""

import os
import pickle
import secrets
import select
import socket
import struct
import time
import zlib
from collections import defaultdict

import _sim
import torch.distributed as dist

_RANK = struct.Struct("<I")
_READY = struct.Struct("<IQ")  # a checksum of the operation's label, and the bytes expected
_ACCEPTED = object()  # what a send yields once its receive has begun


class Aborted(Exception):
    pass


class Links:
    def __init__(self, store, rank, timeout):
        self._store, self._rank, self._timeout = store, rank, timeout
        self._listener, self._bell = None, None
        self._outgoing, self._incoming = {}, {}
        self.is_aborted = self.is_sending = False
        self._proxy_seconds = float(os.environ.get("SIM_PROXY_SECONDS", "0"))

    def connect(self, peers, device):
        """Blocks until each of `peers` has called this too. `device` names this rank's."""
        if self._listener is None:
            self._bell = os.eventfd(0)
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(address := f"\0simgpu-{secrets.token_hex(8)}")
            self._listener.listen(1024)
            self._store.set(f"sim/{self._rank}", pickle.dumps((address, device)))
        deadline = time.monotonic() + self._timeout
        for peer in peers:
            while peer not in self._outgoing and not self._dial(peer, device):
                self._wait({}, deadline, seconds=0.002)
        while not self._incoming.keys() >= set(peers):
            if self._wait({self._listener: select.POLLIN}, deadline):
                sock, _ = self._listener.accept()
                if greeting := sock.recv(_RANK.size, socket.MSG_WAITALL):
                    self._incoming[_RANK.unpack(greeting)[0]] = sock

    def _dial(self, peer, device):
        if not self._store.check([f"sim/{peer}"]):
            return False
        address, theirs = pickle.loads(self._store.get(f"sim/{peer}"))
        if theirs == device:
            raise dist.DistBackendError("Duplicate GPU detected")
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(address)
            sock.sendall(_RANK.pack(self._rank))
        except ConnectionError:
            sock.close()
            return False
        self._outgoing[peer] = sock
        return True

    def exchange(self, label, sends, receives, end_early=None):
        """Both are lists of a peer and a buffer. A send ends only once its receive has begun.

        With `SIM_PROXY_SECONDS`, it calls `end_early` when only its last sends' bytes are left, and
        sends those that much later.
        """
        if self.is_aborted:  # earlier operations may have been dropped, so this one would mispair
            raise Aborted
        tag, messages = zlib.crc32(label.encode()), defaultdict(list)
        own = ([data for peer, data in each if peer == self._rank] for each in (sends, receives))
        for source, target in zip(*own, strict=True):
            target[:] = source
        for steps, socks, pairs in (
            (_send, self._outgoing, sends),
            (_recv, self._incoming, receives),
        ):
            for peer, data in pairs:
                if peer != self._rank:
                    messages[socks[peer]].append(steps(socks[peer], memoryview(data), tag, label))
        # Each socket's messages go in order. A step yields the event that it waits for.
        tasks = {sock: _in_order(steps) for sock, steps in messages.items()}
        unaccepted = sum(peer != self._rank for peer, _ in sends)
        deadline, ready, waiting = time.monotonic() + self._timeout, list(tasks), {}
        while True:
            for sock in ready:
                waiting.pop(sock, None)
                try:
                    while (event := next(tasks[sock])) is _ACCEPTED:
                        unaccepted -= 1
                        is_receiving = any(each in tasks for each in self._incoming.values())
                        if end_early and self._proxy_seconds and not (unaccepted or is_receiving):
                            self._linger(end_early, deadline)
                    waiting[sock] = event
                except StopIteration:
                    del tasks[sock]
                except ConnectionError:
                    pass  # the task stays, and never ends
            if not tasks:
                self.is_sending = False
                return
            ready = self._wait(waiting, deadline)

    def _linger(self, end_early, deadline):
        self.is_sending = True
        end_early()
        self._wait({}, deadline, self._proxy_seconds)

    def _wait(self, events, deadline, seconds=1.0):
        poll = select.poll()
        for source, event in {**events, self._bell: select.POLLIN}.items():
            poll.register(source, event)
        ready = dict(poll.poll(0 if self.is_aborted else 1000 * seconds))
        if self.is_aborted:
            raise Aborted
        if time.monotonic() > deadline:
            raise TimeoutError
        return [sock for sock in events if sock.fileno() in ready]

    def abort(self):
        self.is_aborted, self.is_sending = True, False
        if self._bell is not None:
            os.eventfd_write(self._bell, 1)

    def close(self):
        if self._listener is not None:
            bell, self._bell = self._bell, None
            for sock in (self._listener, *self._outgoing.values(), *self._incoming.values()):
                sock.close()
            if bell is not None:
                os.close(bell)


def _in_order(messages):
    for steps in messages:
        yield from steps


def _send(sock, data, tag, label):
    yield from _read(sock, memoryview(ready := bytearray(_READY.size)))
    their_tag, expected = _READY.unpack(ready)
    if (their_tag, expected) != (tag, len(data)):
        theirs = f"{expected} bytes" if their_tag == tag else "another operation"
        _sim.report(f"mismatch: {label} sends {len(data)} bytes to a rank that expects {theirs}")
        raise ConnectionError
    copied = memoryview(bytes(data) or b"\0")
    yield _ACCEPTED
    yield from _write(sock, copied)


def _recv(sock, data, tag, label):
    yield from _write(sock, _READY.pack(tag, len(data)))
    yield from _read(sock, data if len(data) else memoryview(bytearray(1)))


def _write(sock, data):
    while len(data):
        try:
            data = data[sock.send(data, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            yield select.POLLOUT


def _read(sock, data):
    while len(data):
        try:
            if not (count := sock.recv_into(data, 0, socket.MSG_DONTWAIT)):
                raise ConnectionError
            data = data[count:]
        except BlockingIOError:
            yield select.POLLIN
