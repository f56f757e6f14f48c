"""`PullRunner`: plans pulls and moves their bytes, in a group that has both of their ends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import msgspec
import torch

from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.errors import AnyshardError, MismatchError
from anyshard.move.executors.delta import Deltas, Known
from anyshard.move.program import Traffic
from anyshard.move.shards import Shards
from anyshard.runtime import collector, devices
from anyshard.state.sent_fingerprints import SentFingerprints, check_ties
from anyshard.state.transfer_program import RunOptions
from anyshard.sync import pull, verify
from anyshard.sync.messages import Document, PullOptions, Summary
from anyshard.sync.pull import Sides, TargetBatch

T = TypeVar("T")

_LABEL = "the weight sync"
_KEPT_PLANS = 4


class Agreed(NamedTuple):
    """What the two jobs have agreed on for a pull."""

    plan: pull.PullPlan
    changes: verify.Changes
    is_on_device: bool = False
    has_backend: bool = False  # so the data goes through NCCL or XCCL


class PullRunner(ABC):
    """Every rank of `group` calls `open`, `carry` for each bucket, and `finish`."""

    def __init__(self, group: Group, sides: Sides, known: Known | None = None) -> None:
        self.deltas = Deltas(Known() if known is None else known)
        self._group, self._sides = group, sides
        self._agreed: dict[tuple[str, ...], Agreed] = {}

    @abstractmethod
    def open(
        self, documents: list[Document], sources: Mapping[str, Shards], device: torch.device | None
    ) -> Agreed:
        """Agrees on the pull's plan, or raises on all ranks if the two states don't fit."""

    @abstractmethod
    def finish(self) -> None:
        """Ends a pull. It waits for nobody."""

    @abstractmethod
    def _ends(self, own: Mapping[str, Shards]) -> tuple[Mapping[str, Shards], Mapping[str, Shards]]:
        """This rank's sources and targets, given the tensors that it passes to `carry`."""

    def _agree(
        self,
        call: Call,
        key: tuple[str, ...],
        documents: Callable[[str], bytes],
        sources: Mapping[str, Shards],
    ) -> Agreed:
        """The plan for the documents with the digests in `key`. Collective."""
        if key not in self._agreed:  # alike on all ranks, which have seen the same keys
            self._plan(call, key, documents)
        plan = self._agreed[key].plan
        if plan.untied is not None:
            check_ties(call, plan.untied, plan.tied_targets, sources)
        return self._agreed[key]

    def _plan(self, call: Call, key: tuple[str, ...], documents: Callable[[str], bytes]) -> None:
        """Plans from the documents with these digests, and keeps the plan. Collective."""
        is_one_host = not self._sides.publishers or call.is_one_host()
        offered, asked, *wanted = map(documents, key)
        options = msgspec.msgpack.decode(asked, type=PullOptions)
        want = Summary.of(wanted[0]) if wanted else None
        with call.attempt():
            try:
                plan = pull.PullPlan(Summary.of(offered), want, options, self._sides, is_one_host)
            except AnyshardError as error:  # the publisher tells a misfit by this type
                raise MismatchError(str(error)) from None
        if len(self._agreed) >= _KEPT_PLANS:
            del self._agreed[next(iter(self._agreed))]
        self._agreed[key] = Agreed(plan, verify.Changes())

    def carry(
        self,
        agreed: Agreed,
        bucket: TargetBatch,
        own: Mapping[str, Shards],
        device: torch.device | None,
    ) -> Traffic:
        """Moves one bucket, with this rank's `own` sources or targets. On return, all have it."""
        plan, is_source = agreed.plan, self._group.index < self._sides.publishers
        sources, targets = self._ends(own)
        wire = device if agreed.is_on_device else None
        deltas = self.deltas if plan.options.delta and bucket is plan.placed else None
        skips = plan.options.skip_unchanged and bucket is plan.placed and deltas is None

        def body(call: Call) -> Traffic:
            part, sent = bucket, SentFingerprints(call, plan.want)
            if skips:
                part = plan.part(agreed.changes.find(call, bucket.links, own, is_source))
            else:
                call.gather(None)
            sees_all = plan.options.verify and part is bucket
            way = RunOptions(wire, deltas, sent.add if sees_all else None)
            traffic = part.transfer.run(call, sources, targets, way)[0]
            if part.swapped:
                shares = list(map(targets.get, part.swapped))
                part.swap.run(call, shares, shares, plan.cap, wire)
            if device is not None:
                devices.synchronize(device)
            if plan.options.verify:
                if not sees_all:
                    bucket.transfer.run(
                        call, sources, {}, RunOptions(wire, None, sent.add, delivers=False)
                    )
                verify.check_landed(sent, bucket.filled, targets)
            call.gather(None)
            if skips:
                agreed.changes.record({key: targets[key] for key in part.filled if key in targets})
            return traffic

        return self._run(body)

    def compare(self, content_digest: bytes) -> None:
        """Raises in both jobs unless each rank's content digest equals that of its relay."""

        def body(call: Call) -> None:
            content_digests = {
                rank: each for each, ranks in call.gather(content_digest, bytes) for rank in ranks
            }
            count = self._sides.publishers
            if any(content_digests[rank] != content_digests[count + rank] for rank in range(count)):
                call.verdict = MismatchError(
                    "the relay's tensors have changed since it pulled them"
                )
                raise call.verdict

        self._run(body)

    def _run(self, body: Callable[[Call], T]) -> T:
        with collector.paused():
            return self._group.run(_LABEL, body)
