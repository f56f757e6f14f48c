"""The background half of a snapshot: hash it, compare replicas, copy it, and write the manifest.

A rank talks to its neighbour among each set of replicas, and to the hosts whose copies it keeps.
The votes carry nothing that differs by rank, so none of this grows with the job.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

from anyshard.checkpoint.buffers import compare_with_first
from anyshard.checkpoint.contents import PlainValues
from anyshard.checkpoint.replicas import check_replicas
from anyshard.checkpoint.snapshots.capture import Downloads
from anyshard.checkpoint.snapshots.hosts import Hosts
from anyshard.checkpoint.snapshots.plan import PlacedBox, SnapshotPlan
from anyshard.checkpoint.snapshots.slots import Slot
from anyshard.comm import abort_state
from anyshard.comm.call import Call
from anyshard.comm.connections import Kind
from anyshard.errors import MismatchError
from anyshard.formats import buffer_records
from anyshard.formats.entries import State, TensorEntry, ValueEntry
from anyshard.formats.snapshots import records
from anyshard.formats.snapshots.layout import FileKey
from anyshard.formats.snapshots.local_folder import data_name, manifest_name, seal_name
from anyshard.formats.snapshots.records import Manifest, Seal
from anyshard.formats.stored import Path
from anyshard.geometry.partition import Piece, RankBoxes
from anyshard.move.shards import Shards
from anyshard.net.file_server import FileClient
from anyshard.runtime import devices

_ADVICE = "; wrap plain tensors that are meant to differ in anyshard.PerRank"


class Captured(NamedTuple):
    """A snapshot whose bytes are in its slot, or on their way there."""

    step: int
    serial: int
    plan: SnapshotPlan
    slot: Slot
    shared: PlainValues
    own: PlainValues
    downloads: Downloads | None


def complete(call: Call, hosts: Hosts, snapshot: Captured) -> bool:
    """Makes a snapshot whole.

    Returns False if a rank's copy was overtaken by a write. Collective.
    """
    plan, slot, folder = snapshot.plan, snapshot.slot, hosts.folder
    seals: dict[FileKey, Seal] = {}

    def hash_files() -> bool:
        is_sound = snapshot.downloads is None or snapshot.downloads.finish()
        abort_state.flag.check("a snapshot")
        slot.check_files()
        for file in plan.placement.held:
            seals[file] = records.seal_of(slot.bytes_of(file), snapshot.serial)
        return is_sound

    if not all(is_sound for is_sound, _ in call.step(hash_files, bool)):
        return False
    differs = _differs_from_neighbours(call, plan, seals)
    _check_by_tensor(call, snapshot, only_listed_boxes=True)
    buffer_values, own_buffers = _compare_buffers(call, snapshot)

    def write_seals() -> bool:
        own = _state([*plan.own_entries, *own_buffers], snapshot.own, [])
        seals[plan.own_file].own = own if own.tensors or own.values else None
        for file in plan.placement.kept:
            folder.write(seal_name(slot.name, file), records.encode(seals[file]))
        return differs

    if any(differs for differs, _ in call.step(write_seals, bool)):
        _check_by_tensor(call, snapshot, only_listed_boxes=False)
        raise MismatchError(f"replicas differ{_ADVICE}")
    with call.attempt(), FileClient() as client:
        for file, host in plan.placement.fetched.items():
            fetch_copy(hosts, client, host, slot.name, file, slot.bytes_of(file))
    if hosts.is_leader:
        state = _state(plan.entries, snapshot.shared, buffer_values)
        heading = snapshot.step, snapshot.serial, plan.placement.file_count
        manifest = Manifest(*heading, list(call.ranks), plan.shardings, state)
        folder.write(manifest_name(slot.name), records.encode(manifest))
    return True


def fetch_copy(
    hosts: Hosts, client: FileClient, host: int, slot: str, file: FileKey, out: memoryview
) -> None:
    """Fills this host's copy of a data file from `host`, and then seals it."""
    hosts.folder.remove(seal_name(slot, file))
    seal = hosts.read_record(client, host, seal_name(slot, file))
    hosts.fetch_into(client, host, data_name(slot, file), 0, out)
    hosts.folder.write(seal_name(slot, file), seal)


def _state(tensors: list[TensorEntry], plain: PlainValues, more: list[tuple[Path, Any]]) -> State:
    values = [(path, msgspec.Raw(text)) for path, text in plain.values]
    return State(tensors, [ValueEntry(*value) for value in (*values, *more)], plain.versions)


def _differs_from_neighbours(call: Call, plan: SnapshotPlan, seals: dict[FileKey, Seal]) -> bool:
    """Whether one of this rank's files is not as the next replica's. Collective."""
    rings = {file: holders for file, holders in plan.placement.held.items() if len(holders) > 1}
    digests = {file: xxhash.xxh3_64_digest(seals[file].checksums) for file in rings}
    for file, holders in rings.items():
        call.channel.send(holders[holders.index(call.rank) - 1], Kind.DATA, digests[file])
    differs = False
    for file, holders in rings.items():
        after = holders[(holders.index(call.rank) + 1) % len(holders)]
        differs |= call.channel.receive([after], Kind.DATA)[after] != digests[file]
    return differs


def _check_by_tensor(call: Call, snapshot: Captured, only_listed_boxes: bool) -> None:
    """Compares replicas as a save does, which names the tensors that differ. Collective.

    Shardings that list their boxes always need that, since their replicas share no file.
    """
    plan = snapshot.plan
    keys = plan.listed_keys if only_listed_boxes else plan.stored_keys
    if not keys:
        return
    boxes: dict[str, list[PlacedBox]] = {key: [] for key in keys}
    for box in plan.boxes:
        if not box.is_own and box.key in boxes and box.key not in plan.buffer_entries:
            boxes[box.key].append(box)
    tensors = {
        key: (plan.tensors[key].sharding.reduced(), _as_shards(snapshot.slot, some))
        for key, some in boxes.items()
    }
    try:
        check_replicas(call, tensors)
    except MismatchError as error:
        error.args = (f"{error}\nOr else{_ADVICE[1:]}",)
        raise


def _as_shards(slot: Slot, boxes: list[PlacedBox]) -> Shards | None:
    pieces = tuple(
        Piece(each.box, part, tuple(-at for at in each.box.offsets))
        for part, each in enumerate(boxes)
    )
    holding = RankBoxes(tuple(each.box.sizes for each in boxes), pieces)
    return Shards([slot.view(each) for each in boxes], holding) if boxes else None


def _compare_buffers(
    call: Call, snapshot: Captured
) -> tuple[list[tuple[Path, Any]], list[TensorEntry]]:
    """The records about buffers, and this rank's buffers that are not the first's. Collective."""
    plan, differing, here = snapshot.plan, list[str](), list[str]()
    if plan.has_buffers:
        views = dict.fromkeys(plan.buffer_keys, torch.empty(0, device=devices.CPU))
        for box in plan.boxes:
            if not box.is_own and box.key in views:
                views[box.key] = snapshot.slot.view(box)
        _, differing, here = compare_with_first(call, views)
    values = buffer_records.as_values(plan.unsaved_bits, differing, len(call.ranks))
    return values, [plan.buffer_entries[key] for key in here]
