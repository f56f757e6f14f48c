"""Moves of whole state dicts, among the ranks of a group."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from anyshard.comm.call import Answer, Call
from anyshard.comm.job import Group
from anyshard.comm.world import as_group
from anyshard.errors import (
    InvalidValueError,
    MismatchError,
    list_problems,
    name_ranks,
)
from anyshard.geometry.box import as_int
from anyshard.geometry.sharding import Sharding
from anyshard.move import aliases
from anyshard.move.dtypes import make_move
from anyshard.move.program import Program, Traffic, accelerator_of
from anyshard.move.shards import Shards
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.rules import Rule, Rules, as_rules
from anyshard.runtime import devices, memory
from anyshard.state.describe import Catalog, Inventory
from anyshard.state.fingerprint import check_presumed_replicas
from anyshard.state.match import pair
from anyshard.state.walk import flatten, rebuild
from anyshard.tensor.local import as_local, check_readable

_CACHED_PLANS = 32


class _Plan(NamedTuple):
    identity: str  # equal on ranks that planned from the same manifests
    sources: list[str]  # the keys of each move
    targets: list[str]
    program: Program


@memory.collector_paused()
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
    `rules` rename, fuse, split, stack and transpose the sources on the way: see `anyshard.rules`.
    A plain tensor is the same on every rank that passes it. The plan is made once and cached.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    It returns this rank's `bytes_sent` and `bytes_received`, or with `async_op=True` a handle
    whose `wait()` does.
    """
    group = as_group(group)
    try:
        cap, sources, targets = check_cap(max_buffer_bytes), _inventory(src), _inventory(into)
        targets.require_writable()
        applied = as_rules(rules)
        written = []
        for key, tensor in targets.tensors.items():
            if applied or not _is_its_own_source(key, sources, targets):
                written.append(tensor.shards)
        reading = {key: tensor.shards for key, tensor in sources.tensors.items()}
        set_aside = aliases.protect(reading, written, cap // 2)
    except Exception as error:
        return group.refuse("transfer", error, async_op)
    reading |= set_aside
    writing = {key: tensor.shards for key, tensor in targets.tensors.items()}
    device = accelerator_of(reading.values(), writing.values())

    @memory.collector_paused()
    def body(call: Call) -> Traffic:
        signature = (applied, sources.signature(), targets.signature())
        plan: _Plan | None = group.cache.pop(signature, None)
        if plan is not None:
            group.cache[signature] = plan
        own = plan and plan.identity, device is not None, bool(set_aside)
        terms = {
            "max_buffer_bytes": str(cap),
            "rules": str(list(applied)),
            "group": group.channel,
        }
        votes = [vote for vote, _ in call.agree(terms, own)]
        if plan is None or any(vote[0] != plan.identity for vote in votes):
            plan = _remember(group, signature, _plan(call, sources, targets, applied))
        _agree_readable(call, sources, plan.sources)
        torch.autograd.graph.increment_version([leaf.value for leaf in targets.leaves.values()])
        return plan.program.run(
            call,
            [reading.get(key) for key in plan.sources],
            [writing.get(key) for key in plan.targets],
            cap // 2 if any(vote[2] for vote in votes) else cap,
            device if all(vote[1] for vote in votes) else None,
        )

    return group.launch("transfer", body, async_op, device)


def _inventory(state: Any) -> Inventory:
    return Inventory(flatten(state))


def _is_its_own_source(key: str, sources: Inventory, targets: Inventory) -> bool:
    source, target = sources.tensors.get(key), targets.tensors[key]
    if source is None or source.shards.parts[0].data_ptr() != target.shards.parts[0].data_ptr():
        return False
    return source[:3] == target[:3] and aliases.identity(source.shards) == aliases.identity(
        target.shards
    )


def _agree_readable(call: Call, sources: Inventory, keys: Sequence[str]) -> None:
    """Refuses sources with no memory. Only those that a plan reads matter."""
    with call.attempt():
        for key in keys:
            if key in sources.tensors:
                check_readable(sources.tensors[key], f"the source {key!r}" if key else "the source")


def _remember(group: Group, signature: Hashable, plan: _Plan) -> _Plan:
    if len(group.cache) >= _CACHED_PLANS:
        del group.cache[next(iter(group.cache))]
    group.cache[signature] = plan
    return plan


def _plan(call: Call, sources: Inventory, targets: Inventory, rules: Sequence[Rule]) -> _Plan:
    answers = call.gather([sources.manifest(), targets.manifest()])
    have, want = (
        Catalog([Answer(a.value[side], a.ranks) for a in answers], call.ranks, role, side == 0)
        for side, role in enumerate(("source", "target"))
    )
    if problems := have.problems + want.problems:
        raise MismatchError(list_problems("ranks disagree about transfer:", problems))
    pairs, _ = pair(have.entries, want.entries, rules)
    # Separate meshes that each fill a target of their own need not hold the same values.
    shared = {
        source: have.entries[source]
        for source, target, move in pairs
        if move.src.mesh.ndim == 1
        or not want.entries[target].is_presumed
        or move.src.mesh != move.dst.mesh
    }
    check_presumed_replicas(call, sources, shared)
    return _Plan(
        xxhash.xxh3_128_hexdigest(repr(answers).encode()),
        [source for source, _, _ in pairs],
        [target for _, target, _ in pairs],
        Program([move for _, _, move in pairs]),
    )


@memory.collector_paused()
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
        cap, sources = check_cap(max_buffer_bytes), _inventory(state)
        if rank is not None and as_int(rank, "rank") not in ranks:
            raise InvalidValueError(f"rank {rank} is not in the group ({name_ranks(ranks)})")
    except Exception as error:
        return group.refuse("full_state_dict", error)
    destination = Sharding.replicated(ranks if rank is None else [rank])
    device = accelerator_of(tensor.shards for tensor in sources.tensors.values())

    def body(call: Call) -> Any:
        terms = {"rank": str(rank), "max_buffer_bytes": str(cap)}
        votes = call.agree(terms, device is not None)
        catalog = Catalog(call.gather(sources.manifest()), ranks, "state", reading=True)
        if catalog.problems:
            raise MismatchError(list_problems("ranks disagree about the state:", catalog.problems))
        entries = {key: entry for key, entry in catalog.entries.items() if entry.owner == key}
        _agree_readable(call, sources, list(entries))
        check_presumed_replicas(call, sources, entries)
        wholes: dict[str, Shards] = {}
        if call.rank in destination.mesh:
            wholes = {
                key: as_local(memory.empty(entry.shape, entry.dtype, devices.CPU), key).shards
                for key, entry in entries.items()
            }
        moves = [
            make_move(e.shape, e.sharding, destination, e.dtype, e.dtype) for e in entries.values()
        ]
        reading = [t.shards if (t := sources.tensors.get(key)) else None for key in entries]
        wire = device if all(vote.value for vote in votes) else None
        Program(moves).run(call, reading, [wholes.get(key) for key in entries], cap, wire)
        if call.rank not in destination.mesh:
            return {}
        values = {entry.path: wholes[entry.owner].parts[0] for entry in catalog.entries.values()}
        return rebuild({} if state is None else state, values)

    return group.run("full_state_dict", body)
