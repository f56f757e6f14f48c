"""`JointJob`: the ranks of two jobs, joined to carry pulls from one to the other."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import msgspec
import torch
import torch.distributed as dist

from anyshard.comm.call import Call
from anyshard.comm.job import Job
from anyshard.move.executors.delta import Known
from anyshard.move.shards import Shards
from anyshard.move.transports.peers import PeerTransports
from anyshard.net.addresses import Address, host_for_peers_of
from anyshard.runtime import devices
from anyshard.sync.hub_client import HubStore
from anyshard.sync.messages import Document
from anyshard.sync.pull import Sides
from anyshard.sync.pull_runner import Agreed, PullRunner


class _OpeningVote(msgspec.Struct, array_like=True):
    digests: tuple[str, ...]  # of its job's documents
    has_accelerator: bool


class JointJob(PullRunner):
    """The ranks of a publisher and of one subscribing job, joined as one job of their own.

    It has its own connections, shared memory and c10d groups, so dropping it harms nothing else.
    The publisher's ranks come first. A relay takes the publisher's part.
    """

    def __init__(
        self, store: HubStore, address: str, sides: Sides, rank: int, known: Known | None = None
    ) -> None:
        self._store, self._is_source = store, rank < sides.publishers
        self._posted: set[str] = set()
        self.keeps_communicator = True  # beyond the pull under way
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
        super().__init__(self._job.group(self._job.everyone).named("joint job"), sides, known)

    def _ends(self, own: Mapping[str, Shards]) -> tuple[Mapping[str, Shards], Mapping[str, Shards]]:
        return (own, {}) if self._is_source else ({}, own)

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
            agreed = self._agree(call, key, self._store.get, sources)
            plan = agreed.plan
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

    def finish(self) -> None:
        """Ends a pull, and frees its communicator unless that is to be kept.

        It waits for nobody.
        """
        if not self.keeps_communicator:
            self.keeps_communicator = True
            self._group.release()
            self._store.delete_since_mark()

    def interrupt(self, reason: str) -> None:
        """Makes a step that waits, now or later, raise. Any thread may call it."""
        self._job.interrupt(reason)

    def close(self) -> None:
        """Waits for a step that is running."""
        self._job.close()
