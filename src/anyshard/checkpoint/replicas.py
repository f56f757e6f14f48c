"""Checks that the replicas of a sharded tensor are equal, before a save takes boxes from each.

A rank votes with one checksum for each set of ranks that it shares boxes with, so the vote does
not grow with the number of tensors. An accelerator computes its own checksums. Only if some differ
do the ranks compare box by box on the host, which finds the names.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache

import msgspec
import torch
import xxhash

from anyshard.comm.call import Call
from anyshard.comm.votes import versions_by_key
from anyshard.errors import MismatchError, list_problems, name_ranks
from anyshard.geometry.box import Box
from anyshard.geometry.sharding import BoxSharding, Sharding
from anyshard.move.checksums import host_checksum, queued_checksum
from anyshard.move.host_staging import HostBuffer
from anyshard.move.shards import Shards
from anyshard.runtime import memory
from anyshard.state.walk import name_key

_MOST_SETS_NAMED = 2  # each costs a vote with a checksum for each box


_Tensors = Mapping[str, tuple[Sharding, Shards | None]]


def check_replicas(call: Call, tensors: _Tensors) -> None:
    """Raises on all ranks if two of them hold different bits of one box. Collective.

    Args:
        tensors: the same keys and shardings on every rank, each with this rank's shards if it
            has any.
    """
    shardings = {sharding for sharding, _ in tensors.values()}
    if not (with_replicas := set(filter(_has_replicas, shardings))):
        return
    with call.refusing():
        own_shardings = {sharding for sharding in with_replicas if call.rank in sharding.mesh}
        held = {key: each for key, each in tensors.items() if each[0] in own_shardings}
        own = {
            holders: _joint_checksum(parts)
            for holders, parts in _parts_by_holders(held, call.rank).items()
        }
    versions = versions_by_key(
        (holders, checksum, ranks)
        for checksums, ranks in call.gather(own, dict[int, int])
        for holders, checksum in checksums.items()
    )
    # Equal bits have different checksums on different kinds of device, so these may yet be equal.
    doubtful = [holders for holders, seen in versions.items() if len(seen) > 1]
    for start in range(0, len(doubtful), _MOST_SETS_NAMED):
        some = doubtful[start : start + _MOST_SETS_NAMED]
        _compare_on_host(call, held, some)


def _has_replicas(sharding: Sharding) -> bool:
    if isinstance(sharding, BoxSharding):
        return any(len(holders) > 1 for holders in sharding.holders.values())
    return bool(sharding.replica_axes)


def _parts_by_holders(held: _Tensors, rank: int) -> dict[int, list[torch.Tensor]]:
    """What this rank shares with others, by a number that stands for the ranks that hold it."""
    found: dict[int, list[torch.Tensor]] = {}
    for sharding, shards in held.values():
        if isinstance(sharding, BoxSharding):
            for holders, _, view in _replicated_boxes(sharding, shards, rank):
                found.setdefault(holders, []).append(view)
        elif shards is not None:  # its replicas have parts of the same shapes
            found.setdefault(_holders_on_mesh(sharding, rank), []).extend(shards.parts)
    return found


def _replicated_boxes(
    sharding: Sharding, shards: Shards | None, rank: int
) -> Iterator[tuple[int, Box, torch.Tensor]]:
    """Each box that other ranks hold too, after the number that stands for its holders."""
    for box, view in sorted(shards.boxes() if shards else (), key=lambda pair: pair[0]):
        if not isinstance(sharding, BoxSharding):
            yield _holders_on_mesh(sharding, rank), box, view
        elif len(holders := sharding.holders.get(box, [])) > 1:
            yield _digest(holders), box, view


@lru_cache(maxsize=256)
def _holders_on_mesh(sharding: Sharding, rank: int) -> int:
    return _digest(sorted(sharding.mesh.through(rank, sharding.replica_axes).ranks))


def _digest(numbers: list[int]) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(numbers))


@torch.no_grad()
def _joint_checksum(parts: list[torch.Tensor]) -> int:
    """One checksum of all the tensors. The host waits once for each accelerator."""
    digest, buffer = xxhash.xxh3_64(), HostBuffer()
    queued: dict[torch.device, list[torch.Tensor]] = {}
    for part in parts:
        if memory.is_plain_memory(part):
            digest.update(memory.bytes_of(part))
        elif part.is_cpu:
            for data in buffer.stream(part) if part.numel() else ():
                digest.update(data)
        elif part.numel():
            queued.setdefault(part.device, []).append(queued_checksum(part))
    for results in queued.values():
        digest.update(msgspec.msgpack.encode(torch.stack(results).tolist()))
    return digest.intdigest()


def _compare_on_host(call: Call, held: _Tensors, chosen: list[int]) -> None:
    """Raises on all ranks if a box differs among one of the `chosen` sets of holders."""

    def checksums() -> list[tuple[str, Box, int]]:
        buffer = HostBuffer()
        return [
            (key, box, host_checksum(view, buffer))
            for key, (sharding, shards) in held.items()
            for holders, box, view in _replicated_boxes(sharding, shards, call.rank)
            if holders in chosen
        ]

    answers = call.step(checksums, list[tuple[str, Box, int]])
    versions = versions_by_key(
        ((key, box), checksum, ranks) for said, ranks in answers for key, box, checksum in said
    )
    problems = [
        f"{name_key(key)} at {box} - {' against '.join(map(name_ranks, list(seen.values())[:4]))}"
        for (key, box), seen in versions.items()
        if len(seen) > 1
    ]
    if problems:
        headline = (
            f"replicas differ, so {call.label} would store a mix of them. Build the tensors from "
            "one seed on all ranks, or make them with distribute_tensor, which takes one rank's:"
        )
        raise MismatchError(list_problems(headline, problems))
