"""What can be wrong with the names, ranks and device maps of a group's workers.

Rank 0 of a fixed group calls `group_problems` on all workers at once. In a dynamic group, each
member calls `newcomer_problems` on a worker that greets it. A new rule belongs in both.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from anyshard.rpc.worker import WorkerSetup


def group_problems(members: list[WorkerSetup]) -> list[str]:
    """All that is wrong with these workers' names, ranks, sizes and device maps."""
    found = [
        f"{count} workers have the {what} {value!r}"
        for what in ("name", "rank")
        for value, count in Counter(getattr(member, what) for member in members).items()
        if count > 1
    ]
    by_name, first = {member.name: member for member in members}, members[0]
    for member in members:
        if member.world_size != first.world_size:
            found.append(
                f"{member.name} has world_size {member.world_size}, "
                f"but {first.name} has {first.world_size}"
            )
    return found or [line for member in members for line in device_problems(member, by_name)]


def device_problems(
    member: WorkerSetup, others: Mapping[str, WorkerSetup], is_complete: bool = True
) -> list[str]:
    """What is wrong with a worker's devices, and with its maps to `others`."""
    found = [
        f"{member.name} lists {device} in devices=, but has no such device"
        for device in set(member.listed_devices) - set(member.devices)
    ]
    for to in member.device_maps:
        if to in others:
            device_map = member.device_map(to)
            found += device_map.problems(member.name, member.devices, to, others[to].devices)
        elif is_complete:
            found.append(f"{member.name} has a device map for {to!r}, which is no worker's name")
    return found


def newcomer_problems(own: WorkerSetup, other: WorkerSetup) -> list[str]:
    """What is wrong between a running worker, `own`, and one that wants to join it."""
    found = [
        f"a running worker has the {what} {getattr(own, what)!r}"
        for what in ("name", "rank")
        if getattr(own, what) == getattr(other, what)
    ]
    return found or [
        *device_problems(own, {other.name: other}, is_complete=False),
        *device_problems(other, {own.name: own}, is_complete=False),
    ]
