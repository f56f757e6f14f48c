"""How ranks find each other: each listens, and writes its address to the job's store."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import secrets
import socket
import struct
from contextlib import suppress

import msgspec
import torch.distributed as dist

from anyshard.runtime import settings
from anyshard.runtime.memory import Segment

_SIOCGIFADDR = 0x8915


class Address(msgspec.Struct, array_like=True, frozen=True):
    start: int  # how often this rank has registered: a store can outlive a restart of the job
    token: bytes  # what a caller must present; only those who can read the store know it
    local: str | None  # an abstract Unix socket, if this rank can share memory
    host: str
    port: int


class Directory:
    """This rank's listening sockets, and the way to the other ranks'."""

    _made = 0

    def __init__(self, store: dist.Store, rank: int, host: str) -> None:
        self._store = store
        self._is_first = Directory._made == 0
        Directory._made += 1
        self.listeners: list[socket.socket] = []
        local = None
        if settings.shared_memory_allowed() and Segment.available():
            with suppress(OSError):
                name = f"\0anyshard-{secrets.token_hex(16)}"
                self._listen(socket.AF_UNIX, name)
                local = name
        port = self._listen(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, 0))[1]
        start = store.add(f"starts/{rank}", 1)
        self.own = Address(start, secrets.token_bytes(16), local, host, port)
        store.set(f"address/{rank}", msgspec.msgpack.encode(self.own))  # type: ignore[arg-type]

    def _listen(self, family: int, address: str | tuple[str, int]) -> tuple[str, int]:
        sock = socket.socket(family, socket.SOCK_STREAM)
        sock.bind(address)
        sock.listen(socket.SOMAXCONN)
        sock.setblocking(False)
        self.listeners.append(sock)
        bound: tuple[str, int] = sock.getsockname()
        return bound

    def accept(self, listener: socket.socket) -> socket.socket | None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return None
        if sock.family == socket.AF_UNIX and not is_same_user(sock):
            sock.close()
            return None
        return _prepared(sock)

    def dial(self, rank: int) -> tuple[socket.socket, bytes] | None:
        """A connection to `rank` and its token, or None if it can't be reached yet.

        Raises ConnectionRefusedError if it has gone. Two ranks are on one host exactly if the
        Unix socket connects: containers share host names and boot ids, so those prove nothing.
        """
        if not self._store.check([f"address/{rank}"]):
            return None
        address = msgspec.msgpack.decode(self._store.get(f"address/{rank}"), type=Address)
        # An earlier start's address is dead after a restart, but a process that has made its
        # process group anew may still be listening on it.
        is_stale = address.start < self.own.start
        if is_stale and not self._is_first:
            return None
        try:
            sock = self._dial_local(address) or socket.create_connection(
                (address.host, address.port), timeout=2
            )
        except ConnectionRefusedError:
            if is_stale:
                return None
            raise
        except OSError:
            return None
        return _prepared(sock), address.token

    def _dial_local(self, address: Address) -> socket.socket | None:
        if self.own.local is None or address.local is None:
            return None
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        sock.setblocking(False)
        if sock.connect_ex(address.local) == 0 and is_same_user(sock):
            return sock
        sock.close()
        return None


def is_same_user(sock: socket.socket) -> bool:
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


def _prepared(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The peer's kernel answers these, so a busy rank passes, and a lost host fails in 30 s.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def own_host() -> str:
    """An address at which other hosts can reach this one, chosen as Gloo chooses it."""
    if host := named_interface():
        return host
    for name in (socket.gethostname(), os.environ.get("MASTER_ADDR", "localhost")):
        with suppress(OSError):
            if not ipaddress.ip_address(host := route_to(name)).is_loopback:
                return host
    return "127.0.0.1"


def job_host() -> str:
    """Where to listen for the other ranks of this job: on loopback, if they are all here."""
    is_here = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    return "127.0.0.1" if is_here else own_host()


def named_interface() -> str | None:
    """The address of the first interface in `GLOO_SOCKET_IFNAME`, if that is set."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        with suppress(OSError), socket.socket() as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            return socket.inet_ntoa(reply[20:24])
    return None


def route_to(name: str) -> str:
    """This host's address on the way to another, IPv4 if there is a choice."""
    found = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # picks a route, and sends nothing
        host: str = probe.getsockname()[0]
    return host
