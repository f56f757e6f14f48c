"""Which file of a snapshot has which box, and where. Any rank can work that out from the manifest.

A rank has one file for what it alone holds, and one more for each set of replicas that it is in.
Replicas therefore make the very same file, and each of them counts as a copy.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from anyshard.formats.entries import TensorEntry
from anyshard.formats.stored import DTYPES
from anyshard.geometry.box import Box
from anyshard.geometry.partition import partition
from anyshard.geometry.sharding import Sharding

ALONE = 0  # the family of the boxes that have no replicas
_ALIGNMENT = 64


class FileKey(NamedTuple):
    """Names a data file."""

    family: int  # shardings with the same sets of replicas are one family
    rank: int  # the first of the ranks that hold its boxes

    def __str__(self) -> str:
        return f"{self.family}-{self.rank}"


class FileContents(NamedTuple):
    """The boxes in a data file. A rank's `PerRank` tensors may follow them."""

    starts: dict[tuple[int, Box], int]  # by the tensor's number in the manifest, and the box
    size: int


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


class SnapshotLayout:
    """The files of a snapshot that `ranks` take of these tensors."""

    def __init__(
        self, tensors: Sequence[TensorEntry], shardings: Sequence[Sharding], ranks: Sequence[int]
    ) -> None:
        self._tensors, self._shardings, self._ranks = tensors, shardings, ranks
        self._contents: dict[FileKey, FileContents] = {}
        self._examples: dict[int, Sharding] = {}  # one sharding of each family that has replicas
        self.families: list[int] = []  # of each sharding
        numbers: dict[Hashable, int] = {}
        for sharding in shardings:
            family = ALONE
            if axes := sharding.replica_axes:
                family = numbers.setdefault((sharding.mesh.digest, axes), len(numbers) + 1)
                self._examples[family] = sharding
            self.families.append(family)

    def files(self) -> Iterator[tuple[FileKey, Sequence[int]]]:
        """Each file, with the ranks that hold its boxes."""
        for rank in self._ranks:
            yield FileKey(ALONE, rank), (rank,)
        for family, sharding in self._examples.items():
            for replicas in sharding.mesh.slices(sharding.replica_axes):
                yield FileKey(family, replicas.ranks[0]), replicas.ranks

    def contents(self, file: FileKey) -> FileContents:
        if file not in self._contents:
            starts, size = {}, 0
            for number, tensor in enumerate(self._tensors):
                if tensor.sharding is None or self.families[tensor.sharding] != file.family:
                    continue
                if file.rank in (sharding := self._shardings[tensor.sharding]).mesh:
                    for piece in partition(sharding, tensor.shape).holding(file.rank).pieces:
                        starts[number, piece.box] = size
                        size += aligned(piece.box.numel * DTYPES[tensor.dtype][0])
            self._contents[file] = FileContents(starts, size)
        return self._contents[file]
