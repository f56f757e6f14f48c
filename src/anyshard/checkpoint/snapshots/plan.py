"""`SnapshotPlan`: all about a snapshot that stays the same while the state keeps its shapes."""

from __future__ import annotations

import errno
import os
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import torch

from anyshard.checkpoint.buffers import compare_with_first
from anyshard.checkpoint.contents import Contents, StateToSave
from anyshard.checkpoint.objects import rank_step
from anyshard.checkpoint.save import reduced_shards
from anyshard.checkpoint.snapshots.hosts import Hosts
from anyshard.checkpoint.snapshots.placement import place
from anyshard.comm.call import Call
from anyshard.errors import CheckpointError
from anyshard.formats import buffer_records, manifest
from anyshard.formats.entries import BoxEntry, State, TensorEntry
from anyshard.formats.snapshots.layout import ALONE, FileKey, SnapshotLayout, aligned
from anyshard.formats.stored import key_of
from anyshard.geometry.box import Box
from anyshard.geometry.sharding import BoxSharding, Sharding
from anyshard.move.dtypes import dtype_name
from anyshard.move.shards import Shards


class PlacedBox(NamedTuple):
    """A box of this rank's state, and where its bytes go."""

    key: str
    is_own: bool  # whether the key is one of `PerRank` state
    piece: int | None  # its position among the rank's boxes; None if it is the whole local tensor
    box: Box
    dtype: torch.dtype
    file: FileKey
    start: int


def signature_of(walked: StateToSave) -> Hashable:
    """Equal for two states that one plan serves."""
    paths = tuple([leaf.path for leaf in walked.local.leaves.values()])
    return walked.local.signature(), walked.own.signature(), paths, walked.has_own_state


class SnapshotPlan:
    """Making one checks the state as a save does, and is collective.

    Args:
        copies: on how many hosts each file is to lie.
        keep: how many snapshots there must be room for.
    """

    def __init__(
        self, call: Call, walked: StateToSave, hosts: Hosts, copies: int, keep: int
    ) -> None:
        self.signature, self.token = signature_of(walked), call.new_token()
        contents = walked.agree(call, {})
        self.tensors, self.entries = contents.tensors, contents.entries().tensors
        stored = {key: t for key, t in self.tensors.items() if t.owner == key and all(t.shape)}
        self.stored_keys = list(stored)
        self.listed_keys = [key for key, t in stored.items() if isinstance(t.sharding, BoxSharding)]
        self._partial = [key for key, t in stored.items() if t.sharding.is_partial]
        numbers: dict[Sharding, int] = {}
        for entry, (key, tensor) in zip(self.entries, self.tensors.items(), strict=True):
            if key in stored:
                entry.sharding = numbers.setdefault(tensor.sharding.reduced(), len(numbers))
        self.shardings = [sharding.to_data() for sharding in numbers]
        layout = SnapshotLayout(self.entries, list(numbers), call.ranks)
        self.placement = place(layout, hosts, call.rank, copies)
        self.own_file = FileKey(ALONE, call.rank)
        self.sizes = {file: layout.contents(file).size for file in self.placement.held}
        self.boxes: list[PlacedBox] = []
        self.own_entries: list[TensorEntry] = []
        self.buffer_entries: dict[str, TensorEntry] = {}  # of this rank's own values of buffers
        self.buffer_keys = list(walked.plain_buffers(call, contents))
        shards = self.shards_of(call, walked)
        with call.attempt():
            manifest.check_readable(msgspec.json.encode(contents.entries()), State)
            self._place_shared(layout, shards, call.rank)
            self._place_own(walked, walked.own_contents(call, contents), call)
        self.has_buffers = any(has for has, _ in call.gather(bool(self.buffer_keys), bool))
        bits, differing, _ = compare_with_first(call, walked.unsaved_buffers)
        unsaved = bits.keys() - self.tensors.keys() - set(differing)
        self.unsaved_bits = {key: bits[key] for key in bits if key in unsaved}
        self._learn_sizes(call)
        call.step(lambda: self._check_room(hosts, copies, keep) if hosts.is_leader else None)

    @property
    def has_partial_values(self) -> bool:
        return bool(self._partial)

    def shards_of(self, call: Call, walked: StateToSave) -> Mapping[str, Shards]:
        """This rank's shards, with partial values reduced. Collective, if there are such."""
        if not self._partial:
            return walked.local.shards
        shards = dict(walked.local.shards)
        for key in self._partial:
            reduced = reduced_shards(call, self.tensors[key], walked.local.tensors.get(key))
            if reduced is not None:
                shards[key] = reduced
        return shards

    def views(self, shared: Mapping[str, Shards], own: Mapping[str, Shards]) -> list[torch.Tensor]:
        """The elements of each of `boxes`."""
        found = []
        for key, is_own, piece, box, *_ in self.boxes:
            shards = own[key] if is_own else shared[key]
            if piece is None:
                found.append(shards.parts[0])
            else:
                _, part, shift = shards.holding.pieces[piece]
                found.append(shards.view((part, box.shifted(shift).offsets), box.sizes))
        return found

    def _place_shared(
        self, layout: SnapshotLayout, shards: Mapping[str, Shards], rank: int
    ) -> None:
        files = {file.family: file for file in self.placement.held}
        for number, (key, tensor) in enumerate(self.tensors.items()):
            index = self.entries[number].sharding
            if index is None or rank not in tensor.sharding.mesh:
                continue
            file = files[layout.families[index]]
            for piece, box in _pieces(shards[key]):
                start = layout.contents(file).starts[number, box]
                self.boxes.append(PlacedBox(key, False, piece, box, tensor.dtype, file, start))

    def _place_own(self, walked: StateToSave, own: Contents | None, call: Call) -> None:
        """Appends `PerRank` tensors to the rank's file, and its values of the first rank's buffers.

        Those are taken even while they are equal, since comparing would make the host wait.
        """
        self.own_entries = [] if own is None else own.entries().tensors
        for entry in self.own_entries:
            if entry.tied_to is None:
                key = key_of(entry.path)
                entry.boxes = self._append(key, True, walked.own.shards[key])
        for key in self.buffer_keys:
            if call.rank not in (tensor := self.tensors[key]).sharding.mesh:
                path = (*buffer_records.RANKS, rank_step(call.index), key)
                boxes = self._append(key, False, walked.local.shards[key])
                self.buffer_entries[key] = TensorEntry(
                    path, dtype_name(tensor.dtype), tensor.shape, boxes
                )

    def _append(self, key: str, is_own: bool, shards: Shards) -> list[BoxEntry]:
        entries, dtype = [], shards.parts[0].dtype
        for piece, box in _pieces(shards):
            start = self.sizes[self.own_file]
            self.sizes[self.own_file] += aligned(box.numel * dtype.itemsize)
            self.boxes.append(PlacedBox(key, is_own, piece, box, dtype, self.own_file, start))
            entries.append(BoxEntry(*box, file=0, start=start, block=1, checksums=""))
        return entries

    def _learn_sizes(self, call: Call) -> None:
        """Adds the sizes of the files that this rank's host keeps for other ranks."""
        own = {file.family: size for file, size in self.sizes.items()}
        by_rank = {rank: said for said, ranks in call.gather(own, dict[int, int]) for rank in ranks}
        self.sizes |= {file: by_rank[file.rank][file.family] for file in self.placement.on_host}

    def _check_room(self, hosts: Hosts, copies: int, keep: int) -> None:
        each = sum(self.sizes[file] for file in self.placement.on_host)
        room = hosts.folder.free_bytes() + hosts.folder.nbytes()  # older ones will make way
        if keep * each > room:
            error = CheckpointError(
                f"{os.path.dirname(hosts.folder.path)} has room for {room} bytes, but this host "
                f"needs {keep * each}: {keep} snapshots of {each} bytes, with copies={copies}. "
                "Enlarge it (for Docker's /dev/shm, with --shm-size), give local= another folder, "
                "or remove what crashed runs have left with `anyshard snapshots --clear`"
            )
            error.errno = errno.ENOSPC
            raise error


def _pieces(shards: Shards) -> Iterator[tuple[int | None, Box]]:
    pieces = shards.holding.pieces
    is_whole = len(pieces) == 1 and shards.holding.shapes == (pieces[0].box.sizes,)
    for number, piece in enumerate(pieces):
        yield None if is_whole else number, piece.box
