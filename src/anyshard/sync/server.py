"""What each rank of a publisher does in the background: it serves the pulls that the hub grants."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anyshard.errors import MismatchError, PeerError
from anyshard.move.shards import Shards
from anyshard.runtime import devices, settings
from anyshard.sync.bridge import Bridge, Sides
from anyshard.sync.line import HubStore, Line
from anyshard.sync.survey import Document

log = logging.getLogger("anyshard")


@dataclass
class Publication:
    survey: Document
    tensors: Mapping[str, Shards]
    device: torch.device | None
    readers: int = 0
    is_retired: bool = False


class Server:
    """A thread serves each pull, so a slow or dead subscriber holds up nobody else.

    `report(serial, job, error)` is called when one ends.
    """

    def __init__(
        self,
        address: str,
        secret: str | bytes | None,
        rank: int,
        report: Callable[[int, str, Exception | None], None],
    ) -> None:
        self.bytes_sent = 0
        self.lost: str | None = None  # why the hub is out of reach
        self._address, self._rank, self._report = address, rank, report
        self._changed = threading.Condition()
        self._publications: dict[int, Publication] = {}
        self._bridges: dict[str, Bridge | None] = {}  # None until its first pull has made it
        self.readers = 0
        self._threads: list[threading.Thread] = []
        self._line = Line(secret, self._on_notice)
        try:
            self._line.connect(address, settings.timeout())
            self._line.ask("enlist")
        except BaseException:
            self._line.close()
            raise

    def add(self, serial: int, publication: Publication) -> None:
        with self._changed:
            self._publications[serial] = publication

    def await_retirement(self, publication: Publication) -> None:
        """Waits for the hub's word, after which `publication` gains no readers."""
        with self._changed:
            self._changed.wait_for(lambda: publication.is_retired or self.lost, settings.timeout())
            self._retire(publication)

    def await_readers(self, publication: Publication | None, seconds: float | None) -> None:
        """Waits until nobody reads `publication`, or any. Each of their waits has a deadline."""
        with self._changed:
            self._changed.wait_for(lambda: not (publication or self).readers, seconds)

    def withdraw(self, publication: Publication | None, reason: str) -> None:
        """Ends the pulls that are running, and serves `publication` no more."""
        with self._changed:
            if publication is not None:
                self._retire(publication)
            for name in list(self._bridges):
                self._drop(name, reason)
        self.await_readers(None, None)

    def close(self) -> None:
        self._line.close()
        self.withdraw(None, "the publisher was closed")
        self._publications.clear()
        for thread in self._threads:
            thread.join()

    def _retire(self, publication: Publication) -> None:
        publication.is_retired = True
        self._publications = {s: p for s, p in self._publications.items() if p is not publication}

    def _drop(self, name: str, reason: str) -> None:
        if (bridge := self._bridges.pop(name, None)) is not None:
            bridge.interrupt(reason)
            self._spawn(bridge.close)

    def _spawn(self, task: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=task, args=arguments, name="anyshard-serve", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _on_notice(self, notice: str, *arguments: Any) -> None:
        with self._changed:
            if notice == "serve" and (publication := self._publications.get(arguments[-1])):
                publication.readers += 1
                self.readers += 1
                self._bridges.setdefault(arguments[0], None)
                self._spawn(self._serve, publication, *arguments)
            elif notice == "retire" and arguments[0] in self._publications:
                self._retire(self._publications[arguments[0]])
            elif notice == "drop":
                self._drop(arguments[0], "the subscriber has gone")
            elif notice == "gone":
                self.lost = arguments[0]
                for name in list(self._bridges):
                    self._drop(name, arguments[0])
            self._changed.notify_all()

    def _serve(self, publication: Publication, name: str, job: str, size: int, serial: int) -> None:
        failure, sent = None, 0
        try:
            bridge, device = self._bridge(name, size), publication.device
            with devices.side_stream(device)():
                terms = bridge.open([publication.survey], publication.tensors, device)
                for load in terms.deal.loads:
                    sent += bridge.carry(terms, load, publication.tensors, device).bytes_sent
        except Exception as error:  # a subscriber's trouble must not reach the training loop
            failure = error
            if self._rank == 0 or not isinstance(error, MismatchError | PeerError):
                log.warning("a subscriber was not served: %s", error)
        self._report(serial, job, failure)
        with self._changed:
            publication.readers -= 1
            self.readers -= 1
            self.bytes_sent += sent
            self._changed.notify_all()

    def _bridge(self, name: str, size: int) -> Bridge:
        if (bridge := self._bridges.get(name)) is not None:
            return bridge
        sides = Sides(self._line.publisher_size, size)
        bridge = Bridge(HubStore(self._line, name), self._address, sides, self._rank)
        with self._changed:
            if name in self._bridges:
                self._bridges[name] = bridge
                return bridge
        bridge.close()
        raise PeerError("the subscriber has gone")
