"""A pull as both jobs run it: what they tell each other, the plan, and the bridge that carries it.

Every rank of both jobs works out the same plan from the same documents.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist
import xxhash

from anyshard.comm.call import Call, Ranks
from anyshard.comm.job import Job
from anyshard.errors import AnyshardError, InvalidValueError, MismatchError, name_ranks
from anyshard.geometry.box import Shape
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import dtype_name, make_move, named_dtype
from anyshard.move.program import Program, Traffic
from anyshard.move.shards import Shards
from anyshard.move.transports.reach import Reach
from anyshard.net.addresses import Address, host_towards
from anyshard.planner.batches import batches
from anyshard.rules import as_rules
from anyshard.runtime import devices, patches
from anyshard.state.describe import TARGET, GlobalState, GlobalTensor, LocalState
from anyshard.state.fingerprint import check_presumed_replicas
from anyshard.state.match import Match, Pair, match_states, pair_up, untied_sources
from anyshard.state.walk import name_key
from anyshard.sync import verify
from anyshard.sync.coordinator import HubStore

T = TypeVar("T")

_LABEL = "the weight sync"
_KEPT_PLANS = 4


class Document(NamedTuple):
    """msgpack data that travels once, and is known by its digest from then on."""

    digest: str
    data: bytes

    @staticmethod
    def of(value: Any) -> Document:
        data = msgspec.msgpack.encode(value)
        return Document(xxhash.xxh3_128_hexdigest(data), data)


class PullOptions(msgspec.Struct, frozen=True):
    """How a subscriber wants a publication."""

    rules: list[dict[str, Any]]
    max_buffer_bytes: int
    verify: bool
    strict: bool = True
    skip_unchanged: bool = False
    dtype: str | None = None  # of a stream's floating-point tensors


class _SummaryRow(msgspec.Struct, array_like=True):
    owner: str
    shape: Shape
    dtype: str
    sharding: int  # an index into `Summary.shardings`


class Summary(msgspec.Struct):
    """A job's `GlobalState`, as it is sent to the other job."""

    ranks: Ranks
    shardings: list[Any]
    rows: dict[str, _SummaryRow]
    bare_keys: dict[str, str]
    device_types: dict[str, str]

    def state(self, first_rank: int) -> GlobalState:
        """The state, with the job's ranks numbered from `first_rank`."""
        numbering = {rank: first_rank + index for index, rank in enumerate(self.ranks)}
        shardings = [Sharding.from_data(data).renumbered(numbering) for data in self.shardings]
        tensors = {
            key: GlobalTensor((key,), r.owner, r.shape, named_dtype(r.dtype), shardings[r.sharding])
            for key, r in self.rows.items()
        }
        return GlobalState(tensors, self.bare_keys)


def summarise(call: Call, local: LocalState, state: GlobalState) -> Document:
    """The `Summary` of what a job publishes or wants. Collective within that job."""
    if local.role != TARGET:
        check_presumed_replicas(call, local, state.tensors)
    own = {key: tensor.device.type for key, tensor in local.tensors.items()}
    device_types: dict[str, str] = {}
    for theirs, _ in reversed(call.gather(own, dict[str, str])):
        device_types |= theirs
    numbers: dict[Sharding, int] = {}
    rows = {
        key: _SummaryRow(
            t.owner, t.shape, dtype_name(t.dtype), numbers.setdefault(t.sharding, len(numbers))
        )
        for key, t in state.tensors.items()
    }
    shardings = [sharding.to_data() for sharding in numbers]
    return Document.of(Summary(call.ranks, shardings, rows, state.bare_keys, device_types))


class Bucket:
    """Tensors that move together.

    When relayed, a target's replicas each get a share from the publisher and then swap shares, so
    that the publisher sends each element once.
    """

    def __init__(
        self, pairs: Sequence[Pair], want: Mapping[str, GlobalTensor], is_relayed: bool
    ) -> None:
        self.pairs = pairs
        self.sources, self.targets = [p.source for p in pairs], [p.target for p in pairs]
        shardings = {p.move.dst for p in pairs}
        shares = {s: s.without_replicas() if is_relayed else s for s in shardings}
        self.program = Program([p.move._replace(dst=shares[p.move.dst]) for p in pairs])
        entries = {key: want[key] for key in self.targets}
        relays = {
            key: make_move(e.shape, shares[e.sharding], e.sharding, e.dtype, e.dtype)
            for key, e in entries.items()
            if shares[e.sharding] != e.sharding
        }
        self.relayed, self.relay = list(relays), Program(list(relays.values()))


class PullPlan:
    """The moves of a pull. Making it raises if the two states don't fit.

    `want` is None for a stream. Then `everyone` gets whole tensors, a bucket at a time.
    """

    def __init__(
        self,
        have: GlobalState,
        want: GlobalState | None,
        options: PullOptions,
        everyone: Sharding,
        is_relayed: bool,
    ) -> None:
        self.options, self._is_relayed = options, is_relayed
        found = match_states(have, want, as_rules(options.rules), options.strict)
        sources = have.tensors
        self.want = want.tensors if want else _wholes(sources, found, options.dtype, everyone)
        pairs = pair_up(found.chosen.values(), sources, self.want, found)
        self.untied = pair_up(untied_sources(sources, self.want, found), sources, self.want, found)
        for key, tensor in self.want.items():
            if tensor.sharding.is_partial:
                raise InvalidValueError(f"the target {name_key(key)} cannot be partial")
        for source, _, move in pairs:
            if options.verify and move.src.is_partial:
                raise InvalidValueError(f"{name_key(source)} is partial, so it can't be verified")
        # A stream's tensors take half of the cap, and staging the other half.
        self.cap = options.max_buffer_bytes // (1 if want else 2)
        groups = [pairs] if want or not pairs else self._in_batches(pairs)
        self.buckets = [Bucket(group, self.want, is_relayed) for group in groups]
        self._last_part: tuple[Collection[str], Bucket] | None = None

    def _in_batches(self, pairs: Sequence[Pair]) -> list[list[Pair]]:
        """Groups the pairs by whole targets, within the cap. A larger target goes alone."""
        by_target: dict[str, list[Pair]] = {}
        for pair in pairs:
            by_target.setdefault(pair.target, []).append(pair)
        sizes = {key: math.prod(t.shape) * t.dtype.itemsize for key, t in self.want.items()}
        return [
            [pair for key in keys for pair in by_target[key]]
            for keys in batches(by_target, sizes.__getitem__, self.cap)
        ]

    def part(self, targets: Collection[str]) -> Bucket:
        """The bucket that fills just these targets."""
        if self._last_part is None or self._last_part[0] != targets:
            pairs = [pair for pair in self.buckets[0].pairs if pair.target in targets]
            self._last_part = targets, Bucket(pairs, self.want, self._is_relayed)
        return self._last_part[1]


def _wholes(
    have: Mapping[str, GlobalTensor], found: Match, dtype: str | None, everyone: Sharding
) -> dict[str, GlobalTensor]:
    """The targets of a stream: all that the rules leave, whole on every rank."""
    wholes = {}
    for key, view in found.views.items():
        own = have[next(iter(view.sources or have))].dtype
        wanted = named_dtype(dtype) if dtype and own.is_floating_point else own
        wholes[key] = GlobalTensor((key,), key, view.shape, wanted, everyone)
    return wholes


class Sides(NamedTuple):
    """How many ranks each of the two jobs has."""

    publishers: int
    subscribers: int

    def name(self, ranks: Iterable[int]) -> str:
        listed = list(ranks)
        sides = {
            "publisher": [rank for rank in listed if rank < self.publishers],
            "subscriber": [rank - self.publishers for rank in listed if rank >= self.publishers],
        }
        return " and ".join(f"the {side}'s {name_ranks(own)}" for side, own in sides.items() if own)


class Agreed(NamedTuple):
    """What the two jobs have agreed on for a pull."""

    plan: PullPlan
    device_types: Mapping[str, str]  # of the publisher's tensors
    changes: verify.Changes
    is_on_device: bool = False
    has_backend: bool = False  # so the data goes through NCCL or XCCL


class _OpeningVote(msgspec.Struct, array_like=True):
    digests: tuple[str, ...]  # of its job's documents
    has_accelerator: bool


class Bridge:
    """The ranks of a publisher and of one subscribing job, joined as one job of their own.

    It has its own connections, shared memory and c10d groups, so dropping it harms nothing else.
    The publisher's ranks come first. Both sides call `open`, and then `carry` for each bucket.
    """

    def __init__(self, store: HubStore, address: str, sides: Sides, rank: int) -> None:
        self._store, self._sides, self._is_source = store, sides, rank < sides.publishers
        self._posted: set[str] = set()
        self._agreed: dict[tuple[str, ...], Agreed] = {}
        kind = devices.default_device_type()
        backend = devices.default_backend(kind)
        self._job = Job(
            store,
            rank,
            sum(sides),
            {kind: backend} if backend != "gloo" and dist.is_backend_available(backend) else {},
            host=host_towards(Address.parse(address).host),
            name=sides.name,
        )
        self._group = self._job.group(self._job.everyone).named("bridge")

    def open(
        self, documents: list[Document], sources: Mapping[str, Shards], device: torch.device | None
    ) -> Agreed:
        """Settles the plan, or raises on both sides if they don't fit.

        The publisher passes its summary. The subscriber passes its options and, unless it is
        streaming, its summary.
        """

        def body(call: Call) -> Agreed:
            for document in documents if call.rank in (0, self._sides.publishers) else ():
                if document.digest not in self._posted:
                    self._store.set(document.digest, document.data)
                    self._posted.add(document.digest)
            own = _OpeningVote(tuple(d.digest for d in documents), device is not None)
            votes = {rank: vote for vote, ranks in call.gather(own, _OpeningVote) for rank in ranks}
            key = votes[0].digests + votes[self._sides.publishers].digests
            if key not in self._agreed:  # alike on all ranks, which have seen the same keys
                self._plan(call, key)
            agreed = self._agreed[key]
            if agreed.plan.untied:
                verify.check_ties(call, agreed.plan.untied, agreed.plan.want, sources)
            if device is None or not all(vote.has_accelerator for vote in votes.values()):
                return agreed
            backend = Reach.of(call).accelerator(call, device)
            return agreed._replace(is_on_device=True, has_backend=backend is not None)

        return self._run(body)

    def _plan(self, call: Call, key: tuple[str, ...]) -> None:
        """Plans from the documents with these digests, and keeps the plan. Collective."""
        is_relayed, first = not call.is_one_host(), self._sides.publishers
        offered, asked, *wanted = map(self._store.get, key)
        summary = msgspec.msgpack.decode(offered, type=Summary)
        options = msgspec.msgpack.decode(asked, type=PullOptions)
        everyone = Sharding.replicated(range(first, sum(self._sides)))
        with call.attempt():
            try:
                want = None
                if wanted:
                    want = msgspec.msgpack.decode(wanted[0], type=Summary).state(first)
                plan = PullPlan(summary.state(0), want, options, everyone, is_relayed)
            except AnyshardError as error:  # the publisher tells a misfit by this type
                raise MismatchError(str(error)) from None
        if len(self._agreed) >= _KEPT_PLANS:
            del self._agreed[next(iter(self._agreed))]
        self._agreed[key] = Agreed(plan, summary.device_types, verify.Changes())

    def carry(
        self, agreed: Agreed, bucket: Bucket, own: Mapping[str, Shards], device: torch.device | None
    ) -> Traffic:
        """Moves one bucket, with this rank's `own` sources or targets. On return, all have it."""
        plan = agreed.plan
        sources, targets = (own, {}) if self._is_source else ({}, own)
        wire = device if agreed.is_on_device else None

        def body(call: Call) -> Traffic:
            part = bucket
            if plan.options.skip_unchanged:
                part = plan.part(agreed.changes.find(call, bucket.pairs, own, self._is_source))
            else:
                call.gather(None)
            reading, writing = map(sources.get, part.sources), map(targets.get, part.targets)
            traffic = part.program.run(call, list(reading), list(writing), plan.cap, wire)
            if part.relayed:
                shares = list(map(targets.get, part.relayed))
                part.relay.run(call, shares, shares, plan.cap, wire)
            if device is not None:
                devices.settle(device)
            if plan.options.verify:
                verify.check_landed(call, bucket.pairs, plan.want, sources, targets)
            call.gather(None)
            if plan.options.skip_unchanged:
                agreed.changes.record({key: targets[key] for key in part.targets if key in targets})
            return traffic

        return self._run(body)

    def _run(self, body: Callable[[Call], T]) -> T:
        with patches.collector_paused():
            return self._group.run(_LABEL, body)

    def interrupt(self, reason: str) -> None:
        """Makes a step that waits, now or later, raise. Any thread may call it."""
        self._job.interrupt(reason)

    def close(self) -> None:
        """Waits for a step that is running."""
        self._job.close()
