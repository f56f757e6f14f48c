"""Addresses of the form tcp://host:port."""

from __future__ import annotations

import ipaddress
import re
import socket
from typing import NamedTuple

from anyshard.errors import InvalidValueError

_FORM = re.compile(r"tcp://(?:\[([^\]]+)\]|([^:/\[\]\s]+)):(\d{1,5})/?")


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> Address:
        match = _FORM.fullmatch(text) if isinstance(text, str) else None
        if match is None or int(match[3]) > 65535:
            raise InvalidValueError(f"an address looks like 'tcp://127.0.0.1:5600': got {text!r}")
        return Address("0.0.0.0" if match[2] == "*" else match[1] or match[2], int(match[3]))

    def resolved(self) -> Address:
        """With a numeric host, IPv4 if there is a choice. Raises OSError for an unknown name."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        best = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Address(str(best[4][0]), self.port)

    @property
    def is_loopback(self) -> bool:
        """For a resolved address."""
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"
