"""A snapshot as a `Stored`, which the loader reads as it does any checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from anyshard.formats import manifest
from anyshard.formats.entries import State, TensorEntry
from anyshard.formats.snapshots.layout import FileKey, SnapshotLayout
from anyshard.formats.snapshots.records import Manifest
from anyshard.formats.stored import (
    Boxes,
    Extent,
    ListedBoxes,
    Stored,
    StoredBox,
    StoredFile,
)
from anyshard.formats.write_plan import WriteAssignment
from anyshard.geometry.box import Box
from anyshard.geometry.sharding import Sharding


@dataclass
class _LaidOutBoxes(Boxes):
    """The boxes of one tensor, worked out when they are asked for."""

    number: int
    tensor: TensorEntry
    sharding: Sharding
    family: int
    layout: SnapshotLayout

    def touching(self, region: Box) -> Iterator[StoredBox]:
        for box, first_holder in WriteAssignment(self.sharding).touching(self.tensor.shape, region):
            file = FileKey(self.family, first_holder)
            yield StoredBox(box, str(file), partial(self._extent, file, box))

    def _extent(self, file: FileKey, box: Box) -> Extent:
        start = self.layout.contents(file).starts[self.number, box]
        return Extent.dense(str(file), start, box.sizes, self.tensor.dtype)

    def __iter__(self) -> Iterator[StoredBox]:
        return self.touching(Box.whole(self.tensor.shape))


def as_stored(snapshot: Manifest, sizes: Mapping[FileKey, int], location: str) -> Stored:
    """What the ranks saved together. Its files are named by their keys, and it has no `opener`."""
    stored = Stored(location, manifest.FORMAT)
    stored.files = {str(file): StoredFile(size) for file, size in sizes.items()}
    with manifest.parsing(location):
        shardings = list(map(Sharding.from_data, snapshot.shardings))
        layout = SnapshotLayout(snapshot.state.tensors, shardings, snapshot.ranks)

        def boxes(number: int, tensor: TensorEntry) -> Boxes:
            if (index := tensor.sharding) is None:
                return ListedBoxes([])
            return _LaidOutBoxes(number, tensor, shardings[index], layout.families[index], layout)

        manifest.add_state(stored, snapshot.state, boxes, location)
    return stored


def add_own_state(stored: Stored, file: FileKey, state: State) -> None:
    """Adds a rank's `PerRank` state, from the seal of its file."""

    def boxes(number: int, tensor: TensorEntry) -> Boxes:
        return ListedBoxes(
            StoredBox.at(
                Box(box.offsets, box.sizes),
                Extent.dense(str(file), box.start, box.sizes, tensor.dtype),
            )
            for box in tensor.boxes
        )

    with manifest.parsing(stored.location):
        manifest.add_state(stored, state, boxes, stored.location)
