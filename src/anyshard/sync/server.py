"""`PullServer`: serves pulls from one rank of a publisher or a relay, in the background."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from anyshard import settings
from anyshard.errors import MismatchError, PeerError
from anyshard.move import host_staging
from anyshard.move.executors.delta import Known
from anyshard.move.shards import Shards
from anyshard.planner.schedule import lay_out
from anyshard.runtime import devices, segments
from anyshard.sync.hub_client import HubClient, HubStore
from anyshard.sync.joint_job import JointJob
from anyshard.sync.messages import Document
from anyshard.sync.pull import Sides
from anyshard.tensor.local import has_memory

log = logging.getLogger("anyshard")


@dataclass
class Publication:
    """One version of the weights, as this rank holds it."""

    summary: Document
    tensors: Mapping[str, Shards]
    device: torch.device | None
    buffer: torch.Tensor | None = None  # in which a snapshot lies
    content_digest: bytes | None = None  # of a relay's tensors, when they had just been pulled
    earlier: Mapping[str, Shards] | None = None  # what a relay's tensors held before that
    readers: int = 0
    is_retired: bool = False


def snapshot(
    tensors: Mapping[str, Shards], spare: torch.Tensor | None
) -> tuple[dict[str, Shards], torch.Tensor]:
    """Copies of shards, and the host memory that they lie in, which other processes can map.

    That is `spare`, if it fits.
    """
    parts = [part for shards in tensors.values() for part in shards.parts]
    starts, size = lay_out(part.nbytes for part in parts)
    buffer = (
        spare if spare is not None and len(spare) == size else segments.shared_if_possible(size)
    )
    copies = [
        host_staging.typed(buffer, at, p.shape, p.dtype)
        for at, p in zip(starts, parts, strict=True)
    ]
    with torch.inference_mode():
        for copy, part in zip(copies, parts, strict=True):
            if part.numel():
                host_staging.copy(copy, part)
    rest = iter(copies)
    return {k: s._replace(parts=[next(rest) for _ in s.parts]) for k, s in tensors.items()}, buffer


class PullServer:
    """Serves, on one rank and in the background, the pulls that the hub grants.

    Each pull has a thread, so a slow or dead subscriber holds up nobody else. Only pulls through
    NCCL take turns, in the hub's order, since every rank must launch them in one order.
    `on_failure(joint_job, serial, error)` is called when one fails. The owner of `client` passes on
    its notices. The first `kept_communicators` jobs keep their communicators from pull to pull.
    """

    def __init__(
        self,
        client: HubClient,
        address: str,
        rank: int,
        on_failure: Callable[[str, int, Exception], None],
        kept_communicators: int = 0,
    ) -> None:
        self._room = kept_communicators
        self._with_communicator: set[str] = set()  # the names of joint jobs
        self.bytes_sent = 0
        self.lost: str | None = None  # why the hub is out of reach
        self._client, self._address = client, address
        self._rank, self._on_failure = rank, on_failure
        self._known = Known()
        self._changed = threading.Condition()
        self._publications: dict[int, Publication] = {}
        self._joint_jobs: dict[str, JointJob | None] = {}  # None until its first pull has made it
        self.readers = 0
        self._threads: list[threading.Thread] = []
        self._turns: list[threading.Event] = []

    def add(self, serial: int, publication: Publication) -> None:
        with self._changed:
            self._publications[serial] = publication

    def await_retirement(self, publication: Publication) -> None:
        """Waits until the hub has retired `publication`, which then gains no more readers."""
        with self._changed:
            self._changed.wait_for(lambda: publication.is_retired or self.lost, settings.timeout())
            self._retire(publication)

    def await_readers(self, publication: Publication | None, seconds: float | None) -> None:
        """Waits until nobody reads `publication`, or with None, any publication.

        Even with no `seconds` this ends, since each reader's waits have deadlines.
        """
        with self._changed:
            self._changed.wait_for(lambda: not (publication or self).readers, seconds)

    def withdraw(self, publication: Publication | None, reason: str) -> None:
        """Ends the pulls that are running, and serves `publication` no more."""
        with self._changed:
            if publication is not None:
                self._retire(publication)
            for name in list(self._joint_jobs):
                self._drop(name, reason)
        self.await_readers(None, None)

    def retire(self, publication: Publication) -> None:
        with self._changed:
            self._retire(publication)

    def close(self) -> None:
        """Stops serving. Close the hub client first, or a pull may still be waiting for the hub."""
        self.withdraw(None, "the publisher was closed")
        self._publications.clear()
        for thread in self._threads:
            thread.join()

    def _retire(self, publication: Publication) -> None:
        publication.is_retired = True
        self._publications = {s: p for s, p in self._publications.items() if p is not publication}

    def _drop(self, name: str, reason: str) -> None:
        self._with_communicator.discard(name)
        if (joint_job := self._joint_jobs.pop(name, None)) is not None:
            joint_job.interrupt(reason)
            self._spawn(joint_job.close)

    def _spawn(self, task: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=task, args=arguments, name="anyshard-serve", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def on_notice(self, notice: str, *arguments: Any) -> None:
        with self._changed:
            if notice == "serve":
                self._start(*arguments)
            elif (
                notice == "forget" and (joint_job := self._joint_jobs.get(arguments[0])) is not None
            ):
                joint_job.deltas.forget()  # that job now gets its weights from a relay
            elif notice == "retire" and arguments[0] in self._publications:
                self._retire(self._publications[arguments[0]])
            elif notice == "drop":
                self._drop(arguments[0], "the subscriber has gone")
            elif notice == "gone":
                self.lost = arguments[0]
                for name in list(self._joint_jobs):
                    self._drop(name, arguments[0])
            self._changed.notify_all()

    def _start(self, name: str, own_size: int, size: int, serial: int) -> None:
        if (publication := self._publications.get(serial)) is None:
            self._on_failure(name, serial, PeerError("that version is no longer served"))
            return
        publication.readers += 1
        self.readers += 1
        self._joint_jobs.setdefault(name, None)
        self._turns = [*(turn for turn in self._turns if not turn.is_set()), threading.Event()]
        self._spawn(self._serve, publication, self._turns, name, Sides(own_size, size), serial)

    def _serve(
        self,
        publication: Publication,
        turns: list[threading.Event],
        name: str,
        sides: Sides,
        serial: int,
    ) -> None:
        """Serves one pull.

        `turns` has the events that order its launches after those of earlier pulls.
        """
        tensors, device, content_digest, sent = (
            publication.tensors,
            publication.device,
            publication.content_digest,
            0,
        )
        try:
            if content_digest and not all(
                has_memory(p) for shards in tensors.values() for p in shards.parts
            ):
                raise MismatchError("the relay's tensors have been freed")
            joint_job = self._joint_job(name, sides)
            devices.select(device or devices.CPU)
            take_turn = partial(self._take_turn, name, turns[:-1])
            agreed = joint_job.open([publication.summary], tensors, device, take_turn)
            if not agreed.has_backend:
                turns[-1].set()
            before = {id(tensors[key]): each for key, each in (publication.earlier or {}).items()}
            joint_job.deltas.start(before if content_digest else None)
            for bucket in (agreed.plan.placed, *agreed.plan.streamed):
                if bucket.keys:
                    sent += joint_job.carry(agreed, bucket, tensors, device).bytes_sent
            if content_digest:
                joint_job.compare(content_digest)
            if not joint_job.keeps_communicator:  # another rank may have had no room
                self._with_communicator.discard(name)
            joint_job.finish()
        except Exception as error:  # a subscriber's trouble must not reach the training loop
            if self._rank == 0 or not isinstance(error, MismatchError | PeerError):
                log.warning("a subscriber was not served: %s", error)
            self._on_failure(name, serial, error)
        turns[-1].set()
        with self._changed:
            publication.readers -= 1
            self.readers -= 1
            self.bytes_sent += sent
            self._changed.notify_all()

    def _take_turn(self, name: str, earlier: list[threading.Event]) -> bool:
        """Waits for earlier pulls. Returns whether this joint job may keep its communicator."""
        for turn in earlier:
            turn.wait()  # each of its own waits has a deadline
        with self._changed:
            if name in self._joint_jobs and len(self._with_communicator) < self._room:
                self._with_communicator.add(name)
            return name in self._with_communicator

    def _joint_job(self, name: str, sides: Sides) -> JointJob:
        if (joint_job := self._joint_jobs.get(name)) is not None:
            return joint_job
        joint_job = JointJob(
            HubStore(self._client, name), self._address, sides, self._rank, self._known
        )
        with self._changed:
            if name in self._joint_jobs:
                self._joint_jobs[name] = joint_job
                return joint_job
        joint_job.close()
        raise PeerError("the subscriber has gone")
