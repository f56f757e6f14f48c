"""Checks, when training starts, that ranks which are to hold the same shard do.

Every step gives replicas the same update, so replicas that start out different stay so.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import xxhash

from anyshard.comm.call import Call
from anyshard.comm.votes import versions_by_key
from anyshard.errors import MismatchError, list_problems
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.move.checksums import queued_checksum
from anyshard.tensor.subclasses import plain_tensors

_MOST_NAMES = 5


def compare_replicas(call: Call, plans: Sequence[UnitPlan]) -> None:
    """Raises on all ranks unless the replicas of these plans' shards are equal. Collective."""
    # By a key that only the same replicas share, and then by the parameter.
    checksums: dict[str, dict[str, int]] = {}
    for plan in plans:
        for entry in (plan.entries[index] for index in plan.replicated):
            ranks = entry.sharding.mesh.through(call.rank, entry.replicated_axes).ranks
            own = checksums.setdefault(f"{ranks[0]}/{len(ranks)}/{ranks[-1]}", {})
            sums = (int(queued_checksum(plain)) for plain in plain_tensors(entry.part()))
            own[entry.description] = functools.reduce(operator.xor, sums, 0)
    digests = {
        key: xxhash.xxh3_64_intdigest(repr(list(each.values())).encode())
        for key, each in checksums.items()
    }
    if not (unequal := _differing(call, digests)):
        return
    details = _differing(call, checksums.get(min(unequal), {}))
    name, lines = call.group.shared.name, []
    for description, sides in list(details.items())[:_MOST_NAMES]:
        lines.append(f"{description} differs between {' and '.join(map(name, sides))}")
    headline = (
        "replicas of the model differ, and would train apart. Build it from one seed on every "
        "rank, or use anyshard.materialize or anyshard.load:"
    )
    raise MismatchError(list_problems(headline, lines))


def _differing(call: Call, own: dict[str, int]) -> dict[str, list[list[int]]]:
    """The keys for which ranks have different values, each with the ranks of each value."""
    answers = call.gather(own, dict[str, int])
    claims = ((key, value, ranks) for each, ranks in answers for key, value in each.items())
    versions = versions_by_key(claims)
    return {key: list(sides.values()) for key, sides in versions.items() if len(sides) > 1}
