"""Byte messages between processes that share a secret, over ZeroMQ with CURVE.

    inbox = queue.SimpleQueue()
    server = Channel(lambda peer, data: inbox.put((peer, data)), on_gone=print, secret="...")
    address = server.listen("tcp://127.0.0.1:0")    # with the real port

    client = Channel(lambda peer, data: print(bytes(data)), secret="...")
    client.connect(address, timeout=60).send(b"ping")

    peer, data = inbox.get()
    peer.send(b"pong")
    client.close()                                  # the server's on_gone(peer) is called

A `Peer` is one connection, and can be a dict key. Its messages arrive whole and in order, and then
`on_gone` is called, once. It never comes back: whoever connects again is a new `Peer`. A listener
first hears of a peer through its first message. Both callbacks run on the channel's own thread, and
must not wait. They may send and close. If `on_message` raises, that peer is dropped.

A killed peer is noticed at once, and a frozen process or lost host after `SILENCE` seconds.
ZeroMQ's own thread answers the heartbeats, so a peer that is busy, even with the GIL held, stays.
Channels share no state, and nothing here is collective.
"""

from __future__ import annotations

import hmac
import logging
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from anyshard.errors import InvalidValueError, PeerError, PeerTimeoutError, explaining
from anyshard.net import forks, sockets
from anyshard.net.addresses import Address, is_loopback_everywhere
from anyshard.net.keys import Keys
from anyshard.net.peer import FRAME_BYTES, GREETING, HELLO, NOW, OFFER, WINDOW, Ending, Peer, Socket
from anyshard.net.unix_transport import UnixTransport

MAX_MESSAGE_BYTES = 1 << 30
SILENCE = 10.0
_LINGER_MS = 2000
_SPARE_DESCRIPTORS = 16  # ZeroMQ aborts the process, or retries in silence, if it runs short
_HAS_EPOLL = hasattr(select, "epoll")

_log = logging.getLogger("anyshard.rpc")


class AuthenticationError(PeerError, PermissionError):
    """The other side has a different secret."""


class Channel:
    """Any number of listening addresses and connections, served by one thread.

    With `uses_unix_sockets`, a connection that it makes within a host moves to a `UnixTransport`.
    """

    def __init__(
        self,
        on_message: Callable[[Peer, memoryview], object],
        on_gone: Callable[[Peer], object] = lambda peer: None,
        *,
        secret: str | bytes | None = None,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
        uses_unix_sockets: bool = False,
    ) -> None:
        sockets.require_descriptors(_SPARE_DESCRIPTORS)
        self.keys, self.max_message_bytes = Keys(secret), max_message_bytes
        self.on_message, self._on_gone = on_message, on_gone
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._sockets: set[Socket] = set()
        self._tcp = forks.SocketsByAddress()
        self._tasks: list[Callable[[], object]] = []
        self._poller: Any = select.epoll() if _HAS_EPOLL else select.poll()  # `selectors` is slow
        self._by_fd: dict[int, Socket] = {}
        self._unix_peers: dict[int, tuple[Peer, int]] = {}  # each with POLLIN, once it is read
        self._uses_unix_sockets, self._inbox = (
            uses_unix_sockets,
            memoryview(bytearray(FRAME_BYTES + 2)),
        )
        self._wake_reader, self._wake_writer = socket.socketpair()  # wakes the thread for its tasks
        self._wake_writer.setblocking(False)
        self._poller.register(self._wake_reader, select.POLLIN)
        self._probe_at, self._probe_every = 0.0, 1.0
        self._is_closed, self._closing = False, threading.RLock()

        gate = Socket(self._context.socket(zmq.REP))
        gate.raw.bind("inproc://zeromq.zap.01")  # where ZeroMQ asks whether to let a caller in
        gate.handle = lambda request: gate.raw.send_multipart(self._authenticate(request))
        self._watch(gate)
        self._thread = threading.Thread(target=self._run, name="anyshard-channel", daemon=True)
        self._thread.start()

    @explaining()
    def listen(self, address: str) -> str:
        """Accepts peers at "tcp://host:port". Returns the numeric address, with its real port."""
        sockets.require_descriptors(_SPARE_DESCRIPTORS)
        try:
            where = self._permitted(given := Address.parse(address), "listen on")
            if where.is_loopback and not (self.keys.is_local or is_loopback_everywhere(given.host)):
                where = where._replace(host="0.0.0.0")  # others know the name by another address
        except OSError as error:
            raise InvalidValueError(f"can't listen on {address}: {error}") from None
        sock = self._open(zmq.ROUTER, where, zmq.EVENT_DISCONNECTED)
        sock.raw.curve_server, sock.raw.curve_secretkey = True, self.keys.listener_secret
        sock.raw.zap_domain, sock.raw.router_mandatory = b"anyshard", True
        sock.raw.backlog = socket.SOMAXCONN
        try:
            sock.raw.bind(str(where))
        except zmq.ZMQError as error:
            sock.close(0)
            raise InvalidValueError(
                f"can't listen on {address}: {zmq.strerror(error.errno or 0)}. "
                "Choose a free port on one of this machine's addresses"
            ) from None
        bound = sock.raw.getsockopt_string(zmq.LAST_ENDPOINT)
        self._tcp.listening[sock] = Address.parse(bound)
        self._adopt(sock, partial(self._from_caller, sock, bound), self._probe_soon)
        return bound

    @explaining()
    def connect(self, address: str, timeout: float = 60.0) -> Peer:
        """Waits for a listener at `address`. Raises PeerTimeoutError or AuthenticationError."""
        deadline, target = time.monotonic() + timeout, Address.parse(address)
        refusals, pause = 0, 0.01
        while True:
            sockets.require_descriptors(_SPARE_DESCRIPTORS)
            try:
                where = self._permitted(target, "connect to")
                check_listener(where, min(max(deadline - time.monotonic(), 1), 5))
                if sock := self._shake_hands(where, max(deadline - time.monotonic(), 1)):
                    break
                refusals, problem = refusals + 1, "it refused us; is the secret the same?"
            except OSError as error:
                refusals, problem = 0, str(error)
            if refusals == 3:  # once could be a listener that was just closing
                raise AuthenticationError(
                    f"{address} refused this process's secret, which came from "
                    f"{self.keys.source}. Give both sides the same secret= or ANYSHARD_SECRET"
                )
            if self._is_closed:
                raise PeerError(f"the channel was closed while connecting to {address}")
            if not refusals and time.monotonic() >= deadline:
                raise PeerTimeoutError(
                    f"nobody answered at {address} within {timeout:g} s ({problem})"
                )
            time.sleep(pause := min(2 * pause, 0.1))
        self._tcp.connected[sock] = where
        peer = sock.peers[b""] = Peer(self, sock, b"", address)
        sock.raw.send(GREETING, NOW)
        if self._uses_unix_sockets and (offer := UnixTransport.listen()):
            peer._offered = offer[0]
            sock.raw.send(OFFER + offer[1].encode(), NOW)
        self._adopt(sock, partial(self._deliver, peer), lambda _: self._lose(peer))
        return peer

    def close(self) -> None:
        """Closes every connection, giving queued messages two seconds. No callbacks follow."""
        with self._closing:
            self._is_closed = True
        self._soon(lambda: None)
        if not self.is_own_thread():
            self._thread.join(10)

    def has_unsent(self) -> bool:
        """Whether `close` would have to wait for a peer on this host, and might give up."""
        peers = [peer for peer, _ in self._unix_peers.copy().values()]
        return any(peer._unix and peer._unix.has_unsent for peer in peers)

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _permitted(self, address: Address, verb: str) -> Address:
        resolved = address.resolved()
        if self.keys.is_local and not resolved.is_loopback:
            raise InvalidValueError(
                f"refusing to {verb} {address} without a secret. Use 127.0.0.1 on one machine, "
                "or give every process the same secret= or ANYSHARD_SECRET"
            )
        return resolved

    def _open(self, kind: int, where: Address, events: int) -> Socket:
        with self._closing:
            if self._is_closed:
                raise InvalidValueError("the channel is closed")
            raw, monitor = self._context.socket(kind), self._context.socket(zmq.PAIR)
        raw.ipv6, raw.maxmsgsize = where.family == socket.AF_INET6, FRAME_BYTES + 64
        raw.heartbeat_ivl, raw.heartbeat_timeout = int(100 * SILENCE), int(1000 * SILENCE)
        # A full queue would stop the heartbeats, so WINDOW keeps an honest peer short of it.
        raw.sndhwm, raw.rcvhwm = 0, min(4 * (WINDOW + self.max_message_bytes // FRAME_BYTES), 2**30)
        raw.reconnect_ivl = 10**9  # never; -1 would discard the last messages of a lost peer
        name = f"inproc://monitor-{id(raw)}-{time.monotonic_ns()}"
        raw.monitor(name, events)
        monitor.rcvhwm = 0
        monitor.connect(name)
        return Socket(raw, Socket(monitor))

    def _shake_hands(self, where: Address, timeout: float) -> Socket | None:
        """A connected socket, or None if the listener hung up."""
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        sock = self._open(zmq.DEALER, where, events)
        assert sock.monitor is not None
        try:
            sock.raw.curve_serverkey = self.keys.listener_public
            sock.raw.curve_publickey = self.keys.caller_public
            sock.raw.curve_secretkey = self.keys.caller_secret
            sock.raw.connect(str(where))
            if not sock.monitor.raw.poll(int(1000 * min(timeout, 5))):
                raise TimeoutError("the handshake timed out")
            if recv_monitor_message(sock.monitor.raw)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return sock
        except BaseException as error:
            sock.close(0)
            if isinstance(error, zmq.ContextTerminated):
                raise ConnectionAbortedError from None
            raise
        sock.close(0)
        return None

    def _adopt(self, sock: Socket, on_frames: Any, on_disconnect: Any) -> None:
        assert sock.monitor is not None
        sock.handle, sock.monitor.handle = on_frames, on_disconnect
        with self._closing:
            if self._is_closed:
                sock.close(0)
                raise InvalidValueError("the channel is closed")
            self._soon(partial(self._watch, sock))

    def _soon(self, task: Callable[[], object]) -> None:
        """Has the channel's thread run `task`."""
        self._tasks.append(task)
        with suppress(OSError):  # a wake-up is pending already, or the channel is closed
            self._wake_writer.send(b"!")

    # The rest runs on the channel's thread.

    def _run(self) -> None:
        try:
            while not self._is_closed:
                if (left := self._probe_at - time.monotonic()) <= 0:
                    left = self._probe()
                for fd, events in self._poller.poll(left if _HAS_EPOLL else 1000 * left):
                    if fd in self._unix_peers:
                        self._on_unix_event(*self._unix_peers[fd], events)
                    elif fd in self._by_fd:
                        self._drain(self._by_fd[fd])
                    elif fd == self._wake_reader.fileno():
                        self._wake_reader.recv(4096)
                        self._run_tasks()
        finally:
            self._is_closed = True
            self._run_tasks()
            for sock in list(self._sockets):
                for peer in list(sock.peers.values()):
                    peer.close("the channel is closed")
                    self._close_unix(peer)
                sock.close(_LINGER_MS)
            self._context.term()
            self._tcp.listening.clear()
            self._tcp.connected.clear()
            self._wake_reader.close()
            self._wake_writer.close()
            if _HAS_EPOLL:
                self._poller.close()

    def _run_tasks(self) -> None:
        for _ in range(len(self._tasks)):
            self._tasks.pop(0)()

    def _watch(self, sock: Socket) -> None:
        self._sockets.add(sock)
        for each in filter(None, (sock, sock.monitor)):
            self._by_fd[each.fd] = each
            self._poller.register(each.fd, select.POLLIN)
            self._soon(partial(self._drain, each))

    def _drain(self, sock: Socket, most: int = 256) -> None:
        raw = sock.raw
        for turn in range(most):
            with sock.lock:
                if self._is_closed or raw.closed or (turn and not sock.has_input()):
                    return
                try:
                    frames = [raw.recv(NOW)]
                except zmq.Again:
                    continue
                while sock.parts != 1 and (len(frames) < sock.parts or raw.get(zmq.RCVMORE)):
                    frames.append(raw.recv(NOW))
            sock.handle(frames)
        self._soon(partial(self._drain, sock))  # after the others have had a turn

    def _add_unix(self, peer: Peer, unix: UnixTransport) -> None:
        self._poller.register(unix.fd, 0)
        self._unix_peers[unix.fd] = peer, 0

    def _read_unix(self, peer: Peer) -> None:
        assert peer._unix is not None
        self._unix_peers[peer._unix.fd] = peer, select.POLLIN
        self._flush(peer._unix)

    def _is_open(self, unix: UnixTransport) -> bool:
        return unix.fd in self._unix_peers and self._unix_peers[unix.fd][0]._unix is unix

    def _flush(self, unix: UnixTransport) -> None:
        if self._is_open(unix):
            reading = self._unix_peers[unix.fd][1]
            writing = 0 if unix.flush() else select.POLLOUT
            self._poller.modify(unix.fd, reading | writing)

    def _on_unix_event(self, peer: Peer, reading: int, events: int) -> None:
        unix = peer._unix
        assert unix is not None
        if events & select.POLLOUT:
            self._flush(unix)
        if reading and (frame := unix.take(self._inbox)) is not None:
            if frame:
                self._deliver(peer, [frame])
            else:
                self._lose(peer)

    def _close_unix(self, peer: Peer) -> None:
        if peer._offered is not None:
            peer._offered.close()
        if (unix := peer._unix) is not None and self._is_open(unix):
            del self._unix_peers[unix.fd]
            self._poller.unregister(unix.fd)
            unix.close(_LINGER_MS / 1000)

    def _authenticate(self, request: list[bytes]) -> list[bytes]:
        expected = z85.decode(self.keys.caller_public)
        is_known = request[5] == b"CURVE" and hmac.compare_digest(request[6], expected)
        return [*request[:2], b"200" if is_known else b"400", b"", b"", b""]

    def _from_caller(self, sock: Socket, address: str, frames: list[bytes]) -> None:
        route = frames.pop(0)
        if route in sock.peers:
            self._deliver(sock.peers[route], frames)
        elif frames[0].startswith(HELLO):  # anything else is from a peer that was dropped
            peer = sock.peers[route] = Peer(self, sock, route, f"a caller of {address}")
            self._deliver(peer, frames)

    def _deliver(self, peer: Peer, frames: list[bytes]) -> None:
        if peer.gone is None:
            try:
                (frame,) = frames
                if (message := peer._take(frame)) is not None:
                    self.on_message(peer, message)
            except Exception as error:
                _log.warning("dropping %s for a message that it sent: %r", peer.name, error)
                peer.close(f"it was dropped for a message that it sent ({error!r})", Ending.DROPPED)

    def _probe_soon(self, _: object) -> None:
        self._probe_at, self._probe_every = time.monotonic() + 0.005, 0.005

    def _probe(self) -> float:
        """Finds out which callers have left, by sending to each. ZeroMQ says only that one has."""
        self._probe_every = min(4 * self._probe_every, 4.0)
        self._probe_at = time.monotonic() + self._probe_every
        for peer in [peer for sock in self._sockets for peer in sock.peers.values() if peer._route]:
            if peer._sent - peer._read < WINDOW or self._probe_every < 4:
                with suppress(PeerError):
                    peer._put(b"")
        return self._probe_every

    def _lose(self, peer: Peer) -> None:
        if peer.gone is None:
            self._drain(peer._socket, 16 * WINDOW)  # its last messages
            if (unix := peer._unix) is not None and self._unix_peers[unix.fd][1]:
                while peer.gone is None and (frame := unix.take(self._inbox)):
                    self._deliver(peer, [frame])
            peer._end(
                Ending.LOST, "the connection was lost; its process died, or it can't be reached"
            )

    def _forget(self, peer: Peer) -> None:
        sock, peer._buffer = peer._socket, memoryview(b"")
        sock.peers.pop(peer._route, None)
        self._close_unix(peer)
        if not peer._route and sock in self._sockets:
            self._sockets.remove(sock)
            for each in filter(None, (sock, sock.monitor)):
                self._poller.unregister(self._by_fd.pop(each.fd).fd)
            sock.close(0 if peer.ending is Ending.LOST else _LINGER_MS)
            del self._tcp.connected[sock]
        if not self._is_closed:
            try:
                self._on_gone(peer)
            except Exception:
                _log.exception("while reporting that %s has gone", peer.name)


def check_listener(where: Address, timeout: float) -> None:
    """Raises OSError unless ZeroMQ listens there, so that a later refusal is about the secret."""
    with sockets.dial_tcp(where, timeout) as sock:
        sock.settimeout(timeout)
        if sock.recv(1) != b"\xff":
            raise ConnectionError("what listens there is not anyshard")
