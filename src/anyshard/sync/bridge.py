"""`Bridge`: the ranks of a publisher and of one subscribing job, as one job of their own.

It has its own connections, shared memory and c10d groups, so dropping it harms nothing else. The
publisher's ranks come first. Both sides run the same steps: `open`, then `carry` for each load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist

from anyshard.comm.call import Call
from anyshard.comm.job import Job
from anyshard.errors import AnyshardError, MismatchError, name_ranks
from anyshard.geometry.sharding import Sharding
from anyshard.move.program import Traffic
from anyshard.move.shards import Shards
from anyshard.net.addresses import Address, host_towards
from anyshard.runtime import devices, memory
from anyshard.sync import checks
from anyshard.sync.deal import Deal, Load, Request
from anyshard.sync.line import HubStore
from anyshard.sync.survey import Document, read_survey

T = TypeVar("T")

_LABEL = "the weight sync"
_KEPT_DEALS = 4


class Sides(NamedTuple):
    publishers: int
    subscribers: int

    def name(self, ranks: Iterable[int]) -> str:
        listed = list(ranks)
        sides = {
            "publisher": [rank for rank in listed if rank < self.publishers],
            "subscriber": [rank - self.publishers for rank in listed if rank >= self.publishers],
        }
        return " and ".join(f"the {side}'s {name_ranks(own)}" for side, own in sides.items() if own)


class Terms(NamedTuple):
    """What `open` settled."""

    deal: Deal
    device_types: Mapping[str, str]  # of the publisher's tensors
    changes: checks.Changes
    is_on_device: bool


class Bridge:
    def __init__(self, store: HubStore, address: str, sides: Sides, rank: int) -> None:
        self._store, self._sides, self._is_source = store, sides, rank < sides.publishers
        self._posted: set[str] = set()
        self._deals: dict[tuple[str, ...], Terms] = {}
        kind = devices.default_device_type()
        backend = devices.default_backend(kind)
        self._job = Job(
            store,
            rank,
            sum(sides),
            {kind: backend} if backend != "gloo" and dist.is_backend_available(backend) else {},
            host=_host_towards(address),
            name=sides.name,
        )

    def open(
        self, documents: list[Document], sources: Mapping[str, Shards], device: torch.device | None
    ) -> Terms:
        """Settles the plan, or raises on both sides if they don't fit.

        The publisher passes its survey. The subscriber passes its request and, unless it is
        streaming, its survey.
        """

        def body(call: Call) -> Terms:
            for document in documents if call.rank in (0, self._sides.publishers) else ():
                if document.digest not in self._posted:
                    self._store.set(document.digest, document.data)
                    self._posted.add(document.digest)
            answers = call.gather([[d.digest for d in documents], device is not None])
            digests = {rank: answer.value[0] for answer in answers for rank in answer.ranks}
            key = (*digests[0], *digests[self._sides.publishers])
            is_relayed, refusal = not call.is_one_host(), None
            if key not in self._deals:
                offered, request, *wanted = map(self._store.get, key)
                try:
                    self._remember(key, self._plan(offered, request, wanted, is_relayed))
                except AnyshardError as error:
                    refusal = MismatchError(str(error))
            call.gather(None, error=refusal)
            if self._deals[key].deal.rivals:
                checks.check_ties(call, self._deals[key].deal, sources)
            return self._deals[key]._replace(is_on_device=all(a.value[1] for a in answers))

        return self._run(body)

    def _plan(self, offered: bytes, request: bytes, wanted: list[bytes], is_relayed: bool) -> Terms:
        first = self._sides.publishers
        have, device_types = read_survey(offered, 0)
        want = read_survey(wanted[0], first)[0] if wanted else None
        everyone = Sharding.replicated(range(first, sum(self._sides)))
        deal = Deal(have, want, msgspec.msgpack.decode(request, type=Request), everyone, is_relayed)
        return Terms(deal, device_types, checks.Changes(), False)

    def _remember(self, key: tuple[str, ...], terms: Terms) -> None:
        if len(self._deals) >= _KEPT_DEALS:
            del self._deals[next(iter(self._deals))]
        self._deals[key] = terms

    def carry(
        self, terms: Terms, load: Load, own: Mapping[str, Shards], device: torch.device | None
    ) -> Traffic:
        """Moves one load, with this rank's `own` sources or targets. On return, all have it."""
        deal = terms.deal
        sources, targets = (own, {}) if self._is_source else ({}, own)
        wire = device if terms.is_on_device else None

        def body(call: Call) -> Traffic:
            part = load
            if deal.request.skip_unchanged:
                part = deal.part(terms.changes.find(call, load, own, self._is_source))
            else:
                call.gather(None)
            reading, writing = map(sources.get, part.sources), map(targets.get, part.targets)
            traffic = part.program.run(call, list(reading), list(writing), deal.cap, wire)
            if part.relayed:
                shares = list(map(targets.get, part.relayed))
                part.relay.run(call, shares, shares, deal.cap, wire)
            if device is not None:
                devices.settle(device)
            if deal.request.verify:
                checks.verify(call, load, deal.want, sources, targets)
            call.gather(None)
            if deal.request.skip_unchanged:
                terms.changes.record({key: targets[key] for key in part.targets if key in targets})
            return traffic

        return self._run(body)

    def _run(self, body: Callable[[Call], T]) -> T:
        with memory.collector_paused():
            return self._job.group(self._job.everyone).run(_LABEL, body)

    def interrupt(self, reason: str) -> None:
        """Makes a step that waits, now or later, raise. Any thread may call it."""
        self._job.interrupt(reason)

    def close(self) -> None:
        """Waits for a step that is running."""
        self._job.close()


def _host_towards(address: str) -> str:
    """Where this rank listens for the other job: on the interface that leads to the hub."""
    return host_towards(Address.parse(address).host)
