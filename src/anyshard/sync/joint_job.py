"""`JointJob`: the ranks of two jobs, joined to carry pulls from one to the other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist

from anyshard.comm.call import Call
from anyshard.comm.job import Job
from anyshard.errors import AnyshardError, MismatchError
from anyshard.move.executors.delta import Deltas, Known
from anyshard.move.program import Traffic
from anyshard.move.shards import Shards
from anyshard.move.transports.peers import PeerTransports
from anyshard.net.addresses import Address, host_for_peers_of
from anyshard.runtime import collector, devices
from anyshard.state.sent_fingerprints import SentFingerprints, check_ties
from anyshard.state.transfer_program import RunOptions
from anyshard.sync import pull, verify
from anyshard.sync.hub_client import HubStore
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


class _OpeningVote(msgspec.Struct, array_like=True):
    digests: tuple[str, ...]  # of its job's documents
    has_accelerator: bool


class JointJob:
    """The ranks of a publisher and of one subscribing job, joined as one job of their own.

    It has its own connections, shared memory and c10d groups, so dropping it harms nothing else.
    The publisher's ranks come first. Both sides call `open`, `carry` for each bucket, and `finish`.
    A relay takes the publisher's part.
    """

    def __init__(
        self, store: HubStore, address: str, sides: Sides, rank: int, known: Known | None = None
    ) -> None:
        self.deltas = Deltas(Known() if known is None else known)
        self._store, self._sides, self._is_source = store, sides, rank < sides.publishers
        self._posted: set[str] = set()
        self.keeps_communicator = True  # beyond the pull under way
        self._agreed: dict[tuple[str, ...], Agreed] = {}
        kind = devices.default_device_type()
        backend = devices.default_backend(kind)
        self._job = Job(
            store,
            rank,
            sum(sides),
            {kind: backend} if backend != "gloo" and dist.is_backend_available(backend) else {},
            host=host_for_peers_of(Address.parse(address).host),
            name=sides.name,
        )
        self._group = self._job.group(self._job.everyone).named("joint job")

    def open(
        self,
        documents: list[Document],
        sources: Mapping[str, Shards],
        device: torch.device | None,
        take_turn: Callable[[], bool] = lambda: True,
    ) -> Agreed:
        """Agrees on the pull's plan, or raises in both jobs if their states don't fit.

        The publisher passes its summary. The subscriber passes its options and, unless it is
        streaming, its summary. If the data is to go through NCCL, `take_turn` waits until this rank
        may launch, and returns whether it has room to keep the communicator afterwards.
        """

        def body(call: Call) -> Agreed:
            if call.rank in (0, self._sides.publishers):
                for document in documents:
                    if document.digest not in self._posted:
                        self._store.set(document.digest, document.data)
                        self._posted.add(document.digest)
            own = _OpeningVote(tuple(d.digest for d in documents), device is not None)
            votes = {rank: vote for vote, ranks in call.gather(own, _OpeningVote) for rank in ranks}
            key = votes[0].digests + votes[self._sides.publishers].digests
            if key not in self._agreed:  # alike on all ranks, which have seen the same keys
                self._plan(call, key)
            agreed = self._agreed[key]
            plan = agreed.plan
            if plan.untied is not None:
                check_ties(call, plan.untied, plan.want, sources)
            # Patches are made on the host, and a relay must not launch beside its engine's NCCL.
            if plan.options.delta or plan.options.is_copy:
                return agreed
            if device is None or not all(vote.has_accelerator for vote in votes.values()):
                return agreed
            self._store.mark()
            backend = PeerTransports.of(call).accelerator(call, device)
            if backend is not None:
                self.keeps_communicator = all(room for room, _ in call.gather(take_turn(), bool))
                call.is_moving = True
                backend.connect(call.channel)  # here, where a failure leaves the target untouched
                call.is_moving = False
                call.gather(None)
            return agreed._replace(is_on_device=True, has_backend=backend is not None)

        return self._run(body)

    def _plan(self, call: Call, key: tuple[str, ...]) -> None:
        """Plans from the documents with these digests, and keeps the plan. Collective."""
        is_one_host = call.is_one_host()
        offered, asked, *wanted = map(self._store.get, key)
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
        plan = agreed.plan
        sources, targets = (own, {}) if self._is_source else ({}, own)
        wire = device if agreed.is_on_device else None
        deltas = self.deltas if plan.options.delta and bucket is plan.placed else None
        skips = plan.options.skip_unchanged and bucket is plan.placed and deltas is None

        def body(call: Call) -> Traffic:
            part, sent = bucket, SentFingerprints(call, plan.want)
            if skips:
                part = plan.part(agreed.changes.find(call, bucket.links, own, self._is_source))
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

    def finish(self) -> None:
        """Ends a pull, and frees its communicator unless that is to be kept.

        It waits for nobody.
        """
        if not self.keeps_communicator:
            self.keeps_communicator = True
            self._group.release()
            self._store.delete_since_mark()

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

    def interrupt(self, reason: str) -> None:
        """Makes a step that waits, now or later, raise. Any thread may call it."""
        self._job.interrupt(reason)

    def close(self) -> None:
        """Waits for a step that is running."""
        self._job.close()
