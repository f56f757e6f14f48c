"""`transfer` and `full_state_dict`: moves of whole state dicts among the ranks of a group."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import (
    InvalidValueError,
    name_ranks,
)
from anyshard.geometry.box import as_int
from anyshard.geometry.sharding import Sharding
from anyshard.move import aliases
from anyshard.move.dtypes import make_move
from anyshard.move.program import PARTLY_WRITTEN, Program, Traffic, accelerator_of, agreed_device
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.rules import Rule, Rules, View, as_rules
from anyshard.rules.transforms import is_computed, real_sources
from anyshard.runtime import collector, devices, memory
from anyshard.state.describe import (
    SOURCE,
    TARGET,
    GlobalState,
    GlobalTensor,
    LocalState,
    PlanCache,
    describe,
)
from anyshard.state.fingerprint import check_presumed_replicas
from anyshard.state.match import match_states, untied_sources
from anyshard.state.replicas import Checksums, Replicas
from anyshard.state.sent_fingerprints import check_ties
from anyshard.state.transfer_program import RunOptions, TransferProgram
from anyshard.state.walk import flatten, rebuild
from anyshard.tensor import async_sources
from anyshard.tensor.local import as_local

_CACHED_PLANS = 32


class _TransferPlan(NamedTuple):
    transfer: Callable[[int], TransferProgram]  # for a cap
    replicas: Replicas
    untied: Callable[[int], TransferProgram] | None  # into tied targets, from sources that are not
    want: Mapping[str, GlobalTensor]


class _TransferVote(msgspec.Struct, array_like=True):
    """What may change from one transfer to the next without changing the plan."""

    has_accelerator: bool
    has_set_aside: bool  # copies of sources, which take half of the cap
    is_readable: bool  # every source has memory
    is_async: bool  # so the program may touch a source too early
    is_shared: bool  # its first source is in shared memory, which others can read with one copy
    replicas: Checksums | None  # None if this rank has no plan yet


@collector.paused()
def transfer(
    src: Any,
    into: Any,
    *,
    rules: Rules = None,
    group: Any = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    async_op: bool = False,
) -> Any:
    """Copies `src` into the tensors of `into`, whatever their shardings, dtypes and strides.

    Both are tensors, modules, or nested dicts and lists of them; a rank with no part in one side
    passes None. Every target needs a source of the same key and shape; other sources are ignored.
    `rules` rename, rearrange, pad and quantise the sources on the way: see `anyshard.rules`.
    A plain tensor is the same on every rank that passes it. The plan is made once and cached.
    The prefixes that DDP and `torch.compile` add to a module's keys need not match.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    It returns this rank's `bytes_sent` and `bytes_received`, or with `async_op=True` a handle
    whose `wait()` does.
    """
    group = as_group(group)
    try:
        cap, applied = check_cap(max_buffer_bytes), as_rules(rules)
        sources, targets = LocalState(flatten(src), SOURCE), LocalState(flatten(into), TARGET)
        targets.require_writable()
        written = targets.shards.values() if applied else _changed_targets(sources, targets)
        set_aside = aliases.protect(sources.shards, written, cap // 2)
        watch = _watch(sources, targets, set_aside) if async_op else None
        if watch is not None and not set_aside:
            set_aside = watch.copies(sources.shards, cap // 2)
    except Exception as error:
        return group.refuse("transfer", error, async_op)
    reading = sources.shards | set_aside
    device = accelerator_of(reading.values(), targets.shards.values())

    kept: list[_TransferPlan | None] = []  # the plan that this rank has voted by

    def vote(known: _TransferPlan | None) -> _TransferVote:
        kept.append(known)
        is_readable = _is_readable(sources)
        checksums = known.replicas.checksums(sources) if known and is_readable else None
        return _TransferVote(
            device is not None,
            bool(set_aside),
            is_readable,
            bool(async_op),
            _is_shared(sources),
            checksums,
        )

    @collector.paused()
    def body(call: Call) -> Traffic:
        plans: PlanCache[_TransferPlan] = group.cache.setdefault(
            "transfer", PlanCache(_CACHED_PLANS)
        )
        plan, votes = plans.agree(
            call,
            (sources, targets),
            lambda have, want: _plan(have, want, applied),
            {"max_buffer_bytes": str(cap), "rules": str(list(applied))},
            kind=_TransferVote,
            options=applied,
            vote_for=vote,
        )
        room = cap // 2 if any(vote.has_set_aside for vote in votes) else cap
        transfer, untied = plan.transfer(room), plan.untied(room) if plan.untied else None
        read = [*transfer.sources, *(untied.sources if untied else ())]
        if not all(vote.is_readable for vote in votes):  # no error, unless the plan reads one
            call.step(lambda: sources.require_readable(read))
        checksums = [vote.replicas if plan is kept[0] else None for vote in votes]
        plan.replicas.check(call, sources, checksums)
        if untied:
            check_ties(call, untied, plan.want, reading)
        targets.mark_written(targets.tensors)
        wire = agreed_device(device, [vote.has_accelerator for vote in votes])
        way = RunOptions(wire, may_be_small=not any(vote.is_shared for vote in votes))
        traffic = Traffic.total(transfer.run(call, reading, targets.shards, way))
        if any(vote.is_async for vote in votes):
            among, outcome = set(map(id, map(reading.get, transfer.sources))), f". {PARTLY_WRITTEN}"
            call.step(lambda: watch.check_values(among) if watch else None, outcome=outcome)
        return traffic

    return group.launch("transfer", body, async_op, device, watch)


def _watch(
    sources: LocalState, targets: LocalState, set_aside: Container[str]
) -> async_sources.Watch:
    """Watches the sources of a background transfer for writes by the program."""

    def written() -> list[torch.Tensor]:
        parts = [part for shards in targets.shards.values() for part in shards.parts]
        return [*parts, *(leaf.value for leaf in targets.leaves.values())]

    read = [(sources.leaves[k].value, s) for k, s in sources.shards.items() if k not in set_aside]
    return async_sources.Watch(read, written)


def _changed_targets(sources: LocalState, targets: LocalState) -> list[Shards]:
    """The targets, without those that are their own source: filling those changes nothing."""
    return [
        targets.shards[key]
        for key, address in targets.addresses.items()
        if sources.addresses.get(key) != address or sources.identity(key) != targets.identity(key)
    ]


def _is_shared(state: LocalState) -> bool:
    first = next(iter(state.shards.values()), None)
    return first is not None and first.parts[0].is_cpu and first.parts[0].is_shared()


def _is_readable(state: LocalState) -> bool:
    try:
        state.require_readable()
    except InvalidValueError:
        return False
    return True


def _plan(have: GlobalState, want: GlobalState, rules: Sequence[Rule]) -> _TransferPlan:
    found = match_states(have, want, rules)
    found.check_casts(have.tensors, want.tensors)
    found.check_four_bit_scales(have.tensors, want.tensors)
    views = found.chosen_views()
    shared = {}
    for key, view in views.items():
        target = want.tensors[key]
        for source in real_sources(view, found.transforms):
            mesh = have.tensors[source].sharding.mesh
            # Separate meshes that each fill a target of their own need not hold the same values.
            is_independent = target.is_presumed and mesh.ndim > 1 and mesh == target.sharding.mesh
            if not is_independent or is_computed(view):
                shared[source] = have.tensors[source]

    def programs_for(views: Mapping[str, View]) -> Callable[[int], TransferProgram]:
        program = partial(TransferProgram, views, have.tensors, want.tensors, found.transforms)
        return lru_cache(2)(program)

    untied = {key: found.views[key] for key in untied_sources(have.tensors, want.tensors, found)}
    return _TransferPlan(
        programs_for(views),
        Replicas(shared),
        programs_for(untied) if untied else None,
        want.tensors,
    )


@collector.paused()
def full_state_dict(
    state: Any,
    rank: int | None = 0,
    *,
    group: Any = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
) -> Any:
    """A module's or a state dict's tensors, whole, as new plain CPU tensors.

    They go to `rank` of the job, and the other ranks get an empty dict; with `rank=None`, to all.
    The result has the keys that any rank passes, nested as they were. Ties are kept, and values
    that are not tensors are this rank's own. Collective over `group`, as `transfer` is.
    """
    group = as_group(group)
    ranks = group.ranks
    try:
        cap, sources = check_cap(max_buffer_bytes), LocalState(flatten(state))
        if rank is not None and as_int(rank, "rank") not in ranks:
            raise InvalidValueError(f"rank {rank} is not in the group ({name_ranks(ranks)})")
    except Exception as error:
        return group.refuse("full_state_dict", error)
    destination = Sharding.replicated(ranks if rank is None else [rank])
    device = accelerator_of(sources.shards.values())

    def body(call: Call) -> Any:
        terms = {"rank": str(rank), "max_buffer_bytes": str(cap)}
        have, votes = describe(call, sources, terms, device is not None, bool)
        tensors = {key: tensor for key, tensor in have.tensors.items() if tensor.owner == key}
        call.step(lambda: sources.require_readable(tensors))
        check_presumed_replicas(call, sources, tensors)
        wholes: dict[str, Shards] = {}
        if call.rank in destination.mesh:
            wholes = {
                key: as_local(memory.empty(tensor.shape, tensor.dtype, devices.CPU), key).shards
                for key, tensor in tensors.items()
            }
        moves = [
            make_move(t.shape, t.sharding, destination, t.dtype, t.dtype) for t in tensors.values()
        ]
        reading, writing = list(map(sources.shards.get, tensors)), list(map(wholes.get, tensors))
        wire = agreed_device(device, [vote.value for vote in votes])
        Program(moves).run(call, reading, writing, cap, wire)
        if call.rank not in destination.mesh:
            return {}
        values = {tensor.path: wholes[tensor.owner].parts[0] for tensor in have.tensors.values()}
        return rebuild({} if state is None else state, values)

    return group.run("full_state_dict", body)
