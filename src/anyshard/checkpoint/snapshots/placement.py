"""Which rank keeps which file of a snapshot. It does no I/O, and all ranks get the same answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyshard.checkpoint.snapshots.hosts import HostMap
from anyshard.formats.snapshots.layout import FileKey, SnapshotLayout


class Placement(NamedTuple):
    """One rank's part in a snapshot."""

    held: dict[FileKey, Sequence[int]]  # the files that its own state makes, and all their holders
    kept: list[FileKey]  # those of them that it writes to `local`. A host needs each just once
    fetched: dict[FileKey, int]  # the copies that it keeps for others, and the host of each
    on_host: list[FileKey]  # all that its host has
    file_count: int


def place(layout: SnapshotLayout, hosts: HostMap, rank: int, copies: int) -> Placement:
    """A file lies on each host that holds its boxes, and on further ones up to `copies`."""
    own, count = hosts.host_of[rank], 0
    held, kept, fetched, on_host = {}, [], {}, []
    for file, holders in layout.files():
        count += 1
        keepers: dict[int, int] = {}  # by host
        for holder in holders:
            keepers.setdefault(hosts.host_of[holder], holder)
        if rank in holders:
            held[file] = holders
        if keepers.get(own) == rank:
            kept.append(file)
        is_sent_here = own in hosts.further(list(keepers), copies)
        if is_sent_here and hosts.partner(file.rank, own) == rank:
            fetched[file] = hosts.host_of[file.rank]
        if is_sent_here or own in keepers:
            on_host.append(file)
    return Placement(held, kept, fetched, on_host, count)
