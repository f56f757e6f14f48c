"""`Relay`: one rank's part in passing on, to other jobs, the version that its job has pulled."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from anyshard import settings
from anyshard.errors import PeerError
from anyshard.move.program import accelerator_of
from anyshard.move.shards import Shards
from anyshard.runtime import devices
from anyshard.sync.hub_client import HubClient
from anyshard.sync.messages import Document, Summary
from anyshard.sync.server import Publication, PullServer, snapshot


class Relay:
    """Serves the job's own targets, which the program is free to change.

    So it keeps their content digest from when they were pulled, and a reader whose copy has another
    goes elsewhere. It lasts as long as one connection to the hub, in which its job is `member`.
    """

    def __init__(self, client: HubClient, address: str, rank: int, member: str) -> None:
        self.member, self._client = member, client
        self.server = PullServer(client, address, rank, self._on_failure)
        self._held: Publication | None = None
        self._serial = 0  # of that
        self._summary: tuple[str, list[str], Document] | None = None
        self._earlier: Mapping[str, Shards] | None = None
        self._buffer: torch.Tensor | None = None

    def _on_failure(self, joint_job: str, serial: int, error: Exception) -> None:
        if not isinstance(error, PeerError) or not error.ranks:  # or else the reader knows already
            self._client.tell("spoil", joint_job)

    def remember(self, targets: Mapping[str, Shards]) -> None:
        """Keeps what targets hold before a pull, so that their readers too can get deltas."""
        self._earlier, self._buffer = snapshot(targets, self._buffer)

    def hold(
        self,
        serial: int,
        wanted: Document,
        tensors: Mapping[str, Shards],
        content_digest: bytes,
        keys: list[str],
    ) -> None:
        """Gets ready to serve this rank's `tensors`. `keys` are those that any rank has filled."""
        if self._summary is None or self._summary[:2] != (wanted.digest, keys):
            self._summary = (
                wanted.digest,
                keys,
                Document.of(Summary.of(wanted.data).only(set(keys))),
            )
        device = accelerator_of(tensors.values())
        held = Publication(
            self._summary[2], _aliases(tensors), device, None, content_digest, self._earlier
        )
        if self._earlier is None:
            self._buffer = None
        self._held, self._serial, self._earlier = held, serial, None
        self.server.add(serial, held)

    def move(self, serial: int, tensors: Mapping[str, Shards]) -> None:
        """Serves from other tensors that have the same values. Running pulls keep the old ones."""
        if (held := self._held) is not None and serial == self._serial:
            if (device := accelerator_of(tensors.values())) is not None:
                devices.synchronize(device)  # since other threads will read them
            held.tensors, held.device = _aliases(tensors), device

    def stop(self) -> None:
        """Serves no more, and lets the pulls that are running end."""
        if (held := self._held) is not None:
            self._held = None
            self._client.tell("release", self.member)
            self.server.retire(held)
            self.server.await_readers(held, settings.timeout())
            if held.readers:
                self.server.withdraw(held, "the relay has stopped")


def _aliases(tensors: Mapping[str, Shards]) -> dict[str, Shards]:
    """Views that stay as they are when the program gives a parameter other memory."""
    return {k: s._replace(parts=[part.detach() for part in s.parts]) for k, s in tensors.items()}
