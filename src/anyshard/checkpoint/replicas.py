"""Checks that the replicas of a sharded tensor are equal, before a save takes boxes from each.

A rank votes with one checksum for each set of ranks that it shares boxes with, so the vote does
not grow with the number of tensors. An accelerator computes its own checksums. Only if some differ
do the ranks compare box by box on the host, which finds the names.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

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
from anyshard.state.walk import name_key

_MOST_SETS_NAMED = 2  # each costs a vote with a checksum for each box


class _ReplicatedBox(NamedTuple):
    key: str
    box: Box
    view: torch.Tensor


def check_replicas(call: Call, tensors: Mapping[str, tuple[Sharding, Shards | None]]) -> None:
    """Raises on all ranks if two of them hold different bits of one box. Collective.

    Args:
        tensors: the same keys and shardings on every rank, each with this rank's shards if it
            has any.
    """
    with_replicas = {s for s in {sharding for sharding, _ in tensors.values()} if _has_replicas(s)}
    if not with_replicas:
        return
    by_holders: dict[int, list[_ReplicatedBox]] = {}
    with call.refusing():
        for key, (sharding, shards) in tensors.items():
            if sharding in with_replicas and shards is not None and call.rank in sharding.mesh:
                for holders, box, view in _replicated_boxes(sharding, shards, call.rank):
                    by_holders.setdefault(holders, []).append(_ReplicatedBox(key, box, view))
        own = {holders: _joint_checksum(boxes) for holders, boxes in by_holders.items()}
    versions = versions_by_key(
        (holders, checksum, ranks)
        for checksums, ranks in call.gather(own, dict[int, int])
        for holders, checksum in checksums.items()
    )
    # Equal bits have different checksums on different kinds of device, so these may yet be equal.
    doubtful = [holders for holders, seen in versions.items() if len(seen) > 1]
    for start in range(0, len(doubtful), _MOST_SETS_NAMED):
        some = doubtful[start : start + _MOST_SETS_NAMED]
        _compare_on_host(call, [box for holders in some for box in by_holders.get(holders, ())])


def _replica_axes(sharding: Sharding) -> list[int]:
    placements, shape = sharding.placements, sharding.mesh.shape
    return [axis for axis, each in enumerate(placements) if each.is_replicate() and shape[axis] > 1]


def _has_replicas(sharding: Sharding) -> bool:
    if isinstance(sharding, BoxSharding):
        return any(len(holders) > 1 for holders in sharding.holders.values())
    return bool(_replica_axes(sharding))


def _replicated_boxes(
    sharding: Sharding, shards: Shards, rank: int
) -> Iterator[tuple[int, Box, torch.Tensor]]:
    """Each box that other ranks hold too, after a number that stands for all its holders."""
    for box, view in sorted(shards.boxes(), key=lambda pair: pair[0]):
        if not box.numel:
            continue
        if not isinstance(sharding, BoxSharding):
            yield _holders_on_mesh(sharding, rank), box, view
        elif len(holders := sharding.holders[box]) > 1:
            yield _digest(holders), box, view


@lru_cache(maxsize=256)
def _holders_on_mesh(sharding: Sharding, rank: int) -> int:
    return _digest(sorted(sharding.mesh.through(rank, _replica_axes(sharding)).ranks))


def _digest(numbers: list[int]) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(numbers))


def _joint_checksum(boxes: list[_ReplicatedBox]) -> int:
    """One checksum of all the boxes. The host waits once for each accelerator."""
    checksums, buffer = [], HostBuffer()
    queued: dict[torch.device, list[torch.Tensor]] = {}
    for _, _, view in boxes:
        if view.is_cpu:
            checksums.append(host_checksum(view, buffer))
        else:
            queued.setdefault(view.device, []).append(queued_checksum(view.detach()))
    for results in queued.values():
        checksums += torch.stack(results).tolist()
    return _digest(checksums)


def _compare_on_host(call: Call, boxes: list[_ReplicatedBox]) -> None:
    buffer = HostBuffer()
    answers = call.step(
        lambda: [(key, box, host_checksum(view, buffer)) for key, box, view in boxes],
        list[tuple[str, Box, int]],
    )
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
