"""Addresses of the form tcp://host:port, and the one at which others can reach this host."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import re
import socket
import struct
from typing import NamedTuple

from anyshard.errors import InvalidValueError, explaining, tolerating

LOOPBACK = "127.0.0.1"

_SIOCGIFADDR = 0x8915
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


def job_host() -> str:
    """Where to listen for the other ranks of this job: on loopback, if they are all here."""
    return LOOPBACK if is_job_on_one_host() else own_host()


def is_job_on_one_host() -> bool:
    """Whether torchrun says that every rank runs on this host."""
    return os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")


def own_host() -> str:
    """An address at which other hosts can reach this one, chosen as Gloo chooses it."""
    if host := _named_interface():
        return host
    for name in (socket.gethostname(), os.environ.get("MASTER_ADDR", "localhost")):
        with tolerating(OSError):
            if not Address(host := host_towards(name), 0).is_loopback:
                return host
    return LOOPBACK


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
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        with tolerating(OSError), socket.socket() as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            return socket.inet_ntoa(reply[20:24])
    return None
