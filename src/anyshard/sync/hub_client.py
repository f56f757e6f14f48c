"""One rank's connection to the hub, and the store that it reaches through that."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

import msgspec
import torch.distributed as dist

from anyshard import settings
from anyshard.errors import MismatchError, PeerError, PeerTimeoutError
from anyshard.net.secure_channel import Channel, Peer
from anyshard.sync.protocol import PROTOCOL


class HubClient:
    """One rank's connection to the hub.

    `on_notice(name, *arguments)` is called on the channel's thread for each of the hub's notices,
    and with "gone" when the hub is lost.
    """

    def __init__(self, secret: str | bytes | None, on_notice: Callable[..., object]) -> None:
        self.publisher: str | None = None  # while connected; a restarted publisher has another
        self.publisher_size = 0
        self._on_notice = on_notice
        self._peer: Peer | None = None
        self._numbers = itertools.count()
        self._pending: dict[int, futures.Future[Any]] = {}
        self._channel = Channel(self._on_message, self._on_gone, secret=secret)

    def connect(self, address: str, timeout: float) -> None:
        self._peer = self._channel.connect(address, timeout)
        self._peer.name = f"the publisher at {address}"
        protocol, *greeting = self.ask("hello")
        if protocol != PROTOCOL:
            self.hang_up()
            raise MismatchError(
                f"the publisher at {address} speaks protocol {protocol}, and this process "
                f"{PROTOCOL}: install one release of anyshard in both jobs"
            )
        self.publisher, self.publisher_size = greeting

    def ask(self, name: str, *arguments: Any) -> Any:
        if (peer := self._peer) is None:
            raise PeerError("the publisher has gone")
        number = next(self._numbers)
        reply = self._pending[number] = futures.Future()
        try:
            peer.send(msgspec.msgpack.encode([number, name, *arguments]))
            if not futures.wait([reply], seconds := settings.timeout()).done:
                raise PeerTimeoutError(f"{peer.name} did not answer within {seconds:g} s")
            return reply.result()
        finally:
            self._pending.pop(number, None)

    def tell(self, name: str, *arguments: Any) -> None:
        """Sends a request, if it can, and waits for nothing."""
        if (peer := self._peer) is not None:
            with suppress(PeerError):
                peer.send(msgspec.msgpack.encode([None, name, *arguments]), timeout=None)

    def hang_up(self) -> None:
        if (peer := self._peer) is not None:
            self._fail("the connection to the publisher was closed")
            peer.close()

    def close(self) -> None:
        self.hang_up()
        self._channel.close()

    def _on_message(self, peer: Peer, data: memoryview) -> None:
        number, value = msgspec.msgpack.decode(data)
        if number is None:
            self._on_notice(*value)
        elif (reply := self._pending.pop(number, None)) is not None:
            reply.set_result(value)

    def _on_gone(self, peer: Peer) -> None:
        if peer is self._peer:
            self._fail(reason := f"{peer.name} has gone: {peer.gone}")
            self._on_notice("gone", reason)

    def _fail(self, reason: str) -> None:
        self._peer = self.publisher = None
        for number in list(self._pending):
            if (reply := self._pending.pop(number, None)) is not None:
                reply.set_exception(PeerError(reason))


class HubStore(dist.Store):
    """A c10d store kept by the hub, with the methods that we, Gloo and NCCL use.

    Unlike TCPStore, it is authenticated.
    """

    def __init__(self, client: HubClient, joint_job: str) -> None:
        super().__init__()
        self._client, self._joint_job = client, joint_job
        self._keys: list[str] = []  # that this rank has set since the mark

    def mark(self) -> None:
        self._keys = []

    def delete_since_mark(self) -> None:
        """Deletes the keys that this rank has set since `mark`."""
        self._client.tell("delete", self._joint_job, self._keys)

    def set(self, key: str, value: str | bytes) -> None:
        self._keys.append(key)
        self._client.ask(
            "set", self._joint_job, key, value.encode() if isinstance(value, str) else value
        )

    def get(self, key: str) -> bytes:
        value: bytes | None = self._client.ask("get", self._joint_job, key)
        if value is None:
            raise PeerError("the other job has gone")
        return value

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return bool(self._client.ask("check", self._joint_job, keys))

    def add(self, key: str, value: int) -> int:
        return int(self._client.ask("add", self._joint_job, key, value))

    def clone(self) -> HubStore:
        return self
