"""Addresses of the form tcp://host:port, and the one at which others can reach this host."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import re
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from anyshard.errors import InvalidValueError, explaining, tolerating

LOOPBACK = "127.0.0.1"
NAME_AN_INTERFACE = "Set GLOO_SOCKET_IFNAME to the network interface between the hosts"

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_UP = 0x8913, 0x8915, 1
_FORM = re.compile(r"tcp://(?:\[([^\]]+)\]|([^:/\[\]\s]+)):(\d{1,5})/?")


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int

    @staticmethod
    def parse(text: str) -> Address:
        match = _FORM.fullmatch(text) if isinstance(text, str) else None
        if match is None or int(match[3]) > 65535:
            raise InvalidValueError(f"an address looks like 'tcp://127.0.0.1:5600': got {text!r}")
        return Address("0.0.0.0" if match[2] == "*" else match[1] or match[2], int(match[3]))

    @explaining()
    def resolved(self) -> Address:
        """With a numeric host, IPv4 if there is a choice. Raises OSError for an unknown name."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        best = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Address(str(best[4][0]), self.port)

    @property
    def is_loopback(self) -> bool:
        """Whether the host, which must be numeric, is a loopback address."""
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def is_wildcard(self) -> bool:
        """Whether it stands for every interface, which can be listened on but not dialled."""
        return self.host in ("0.0.0.0", "::")

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def job_host(master: str | None) -> str:
    """Where to listen for the other ranks of a job: on loopback, if they are all here.

    `master` is the name of the host that has the job's store, if that is known.
    """
    if is_job_on_one_host():
        return LOOPBACK
    master = master or os.environ.get("MASTER_ADDR", "localhost")
    is_meant_to_be_local = is_loopback_everywhere(master) and "NCCL_SOCKET_IFNAME" not in os.environ
    if is_meant_to_be_local:
        return _routed_host(master) or LOOPBACK
    return own_host(master)


def is_loopback_everywhere(name: str) -> bool:
    """Whether a name means loopback on any host.

    Debian and Ubuntu make a host's own name mean 127.0.1.1, but only on that host.
    """
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def is_job_on_one_host() -> bool:
    """Whether torchrun says that every rank runs on this host."""
    return os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")


def own_host(master: str | None = None) -> str:
    """An address at which other hosts can reach this one: Gloo's choice, or else NCCL's."""
    master = master or os.environ.get("MASTER_ADDR", "localhost")
    return _routed_host(master) or _nccls_choice() or LOOPBACK


def _routed_host(master: str) -> str | None:
    """`GLOO_SOCKET_IFNAME`'s address, or the one for this host's name, or the one for `master`."""
    if host := _named_interface():
        return host
    for name in (socket.gethostname(), master):
        with tolerating(OSError):
            if not Address(host := host_towards(name), 0).is_loopback:
                return host
    return None


def _nccls_choice() -> str | None:
    """The address of the interface through which NCCL's ranks would find each other.

    `NCCL_SOCKET_IFNAME` lists beginnings of names. A leading ^ excludes those, and a = asks for
    whole names. Without it, NCCL prefers InfiniBand, and avoids loopback and containers' bridges.
    """
    for rule in filter(None, (os.environ.get("NCCL_SOCKET_IFNAME"), "ib", "^docker,virbr,lo")):
        listed = tuple(rule.lstrip("^=").split(","))
        for name, host in _interfaces().items():
            is_listed = name in listed if "=" in rule[:2] else name.startswith(listed)
            if is_listed != rule.startswith("^"):
                return host
    return None


def gloo_variables(host: str) -> dict[str, str]:
    """What makes PyTorch's Gloo listen on `host`, where it would otherwise choose loopback."""
    if _named_interface() or Address(host, 0).is_loopback:
        return {}
    with tolerating(OSError):
        if not Address(socket.gethostname(), 0).resolved().is_loopback:
            return {}
    names = [name for name, own in _interfaces().items() if own == host]
    return {"GLOO_SOCKET_IFNAME": names[0]} if names else {}


def network_id() -> str:
    """Text that differs between two processes whose loopback interfaces differ."""
    with tolerating(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def host_for_peers_of(other: str) -> str:
    """This host's address for all who meet at the host `other`, which may be this one."""
    host = host_towards(other)
    if Address(host, 0).is_loopback and not is_loopback_everywhere(other):
        return own_host(other)
    return host


@explaining()
def host_towards(other: str) -> str:
    """This host's address for the host `other`: `GLOO_SOCKET_IFNAME`'s, or else the route's."""
    if host := _named_interface():
        return host
    target = Address(other, 1).resolved()
    with socket.socket(target.family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # picks a route, and sends nothing
        return str(probe.getsockname()[0])


def _named_interface() -> str | None:
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    return _address_of(name) if name else None


def _interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one, and is up."""
    found = {name: _address_of(name) for _, name in socket.if_nameindex()}
    return {name: host for name, host in found.items() if host is not None}


def _address_of(interface: str) -> str | None:
    request = struct.pack("256s", interface.encode())
    with tolerating(OSError), socket.socket() as probe:
        (flags,) = struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)
        if flags & _IFF_UP:
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    return None
