"""Finds the snapshots that a group's hosts have between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anyshard.checkpoint.snapshots.hosts import Hosts
from anyshard.comm.call import Call
from anyshard.errors import first_few
from anyshard.formats.snapshots.identity import Rollback
from anyshard.formats.snapshots.layout import FileKey
from anyshard.formats.snapshots.local_folder import SlotListing


class SnapshotId(NamedTuple):
    serial: int
    step: int
    slot: str


@dataclass
class FoundSnapshot:
    """A snapshot that was once whole, and the hosts that have its parts now."""

    id: SnapshotId
    file_count: int
    manifest_hosts: list[int] = field(default_factory=list)
    file_hosts: dict[FileKey, list[int]] = field(default_factory=dict)
    sizes: dict[FileKey, int] = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)  # to copies that are therefore not listed

    @property
    def fault(self) -> str:
        """Why it can't be loaded, or nothing if each file has a copy."""
        if (lacking := self.file_count - len(self.file_hosts)) <= 0:
            return ""
        fault = f"{lacking} of its {self.file_count} files are on none of this job's hosts"
        return f"{fault} ({first_few(self.damage, 2)})" if self.damage else fault


class Catalog(NamedTuple):
    snapshots: list[FoundSnapshot]  # the newest first, without those that were rolled back
    unreadable: list[str]  # what is wrong with slots of which no host has a sound manifest

    def whole_steps(self) -> list[int]:
        return sorted({each.id.step for each in self.snapshots if not each.fault})


def survey(call: Call, hosts: Hosts, rollbacks: Sequence[Rollback]) -> Catalog:
    """Collective. One rank of each host lists its folder."""

    def look() -> list[SlotListing]:
        folder = hosts.folder
        return list(map(folder.listing, folder.slots())) if hosts.is_leader else []

    listings = [
        (hosts.host_of[rank], listing)
        for said, ranks in call.step(look, list[SlotListing])
        for listing in said
        for rank in ranks
    ]
    found: dict[tuple[str, int], FoundSnapshot] = {}
    for host, (slot, heading, _, _) in listings:
        if heading is not None:
            blank = FoundSnapshot(
                SnapshotId(heading.serial, heading.step, slot), heading.file_count
            )
            found.setdefault((slot, heading.serial), blank).manifest_hosts.append(host)
    unreadable: list[str] = []
    for host, (slot, _, files, faults) in listings:
        for file, serial, size in files:
            if (snapshot := found.get((slot, serial))) is not None:
                snapshot.file_hosts.setdefault(file, []).append(host)
                snapshot.sizes[file] = size
        if faults:
            in_slot = [each for each in found.values() if each.id.slot == slot]
            for snapshot in in_slot:
                snapshot.damage += faults
            unreadable += [] if in_slot else faults
    current = [
        snapshot
        for snapshot in found.values()
        if not any(each.abandons(snapshot.id.serial, snapshot.id.step) for each in rollbacks)
    ]
    return Catalog(sorted(current, key=lambda each: each.id, reverse=True), unreadable)
