"""Folders with one `torch.save` file of DTensors for each rank, as verl and many scripts write.

A DTensor's pickle says which ranks its mesh had, so one file tells where all of its boxes lie. The
other files are opened when they are needed, unless ranks hold different tensors, as the stages of
a pipeline do.
"""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import Any

from anyshard.errors import CheckpointError, MissingFileError
from anyshard.formats import huggingface, tree, weight_sets
from anyshard.formats.archive import Archive, leaves_of, note_file, parsing
from anyshard.formats.pickled_objects import MissingRanksError, PickledDTensor
from anyshard.formats.pickles import PickledTensor
from anyshard.formats.storage import storage_of
from anyshard.formats.stored import (
    DTYPES,
    Boxes,
    Extent,
    Path,
    Stored,
    StoredBox,
    StoredTensor,
    is_shape,
    key_of,
)
from anyshard.geometry import strided
from anyshard.geometry.box import Box
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import Partition, Piece, partition

_NAME = re.compile(
    r"(?P<before>.*?)(?:world_size_(?P<size>\d+)_)?rank[_-]?(?P<rank>\d{1,7})(?P<after>\D.*|)"
    r"\.(?:pt|pth|bin|ckpt)"
)
_NUMBERED = re.compile(r"(?P<before>\D*)(?P<rank>\d{1,7})(?P<after>\D*)\.(?:pt|pth|bin|ckpt)")
_COUNTERS = ("step", "steps", "global_step", "global_steps", "iteration", "last_epoch")
_RANDOM_STATE = re.compile(r"(?<![a-z])rng(?![a-z])")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # each rank has its own
_NAMESAKES = (
    "it is another tensor on other ranks, as when a pipeline's stages or groups of experts each "
    "count from 0, or the files are of different steps"
)
_NOTHING: tuple[Any, ...] = (None, {"dict": []})  # as encoded; it stands for another rank's state
_SAMPLE_BYTES = 4096  # that are compared of a DTensor's replicas, if they have no CRC


def open_folder(folder: str, names: Collection[str]) -> Stored | None:
    """Takes a folder of such files, or one of verl's steps, or its folder of steps."""
    stored = Stored(folder, "DTensors by rank")
    if not (families := _families(folder, names)):
        actor = actor_within(folder, names)
        return open_folder(actor, storage_of(actor).names(actor)) if actor else None
    is_one = len(families) == 1 and not any("world_size" in name for name in names)
    readers = [
        _Family(stored, () if is_one else (name,), files) for name, files in families.items()
    ]
    for family in readers:
        family.add()
    stored.check_ranks = lambda index, count: _check_ranks(readers, index, count)
    # A bare state dict of transformers has keys that begin with "model." too, but no such entry.
    if any(tensor.path[:1] == ("model",) and tensor.path[1:] for tensor in stored.tensors.values()):
        stored.weights_key = "model"
    if "huggingface" in names and huggingface.CONFIG not in names:
        stored.home = os.path.join(folder, "huggingface")
    return stored


def _check_ranks(families: list[_Family], index: int, count: int) -> list[str]:
    differing: set[str] = set()
    for family in families:
        for rank in range(index, len(family.files), count):
            family.check(rank)
            differing.update(family.differing_values(rank))
    return sorted(differing)


def actor_within(folder: str, names: Collection[str]) -> str | None:
    """verl keeps each role of a step in a folder of its own."""
    if (
        "actor" not in names
        or storage_of(folder).kind(actor := os.path.join(folder, "actor")) != "folder"
    ):
        return None
    if "critic" in names:
        raise weight_sets.several_sets(folder, ["actor", "critic"])
    return actor


def _families(folder: str, names: Collection[str]) -> dict[str, list[str]]:
    """The files in the order of their ranks, by what their names begin with."""
    found: dict[str, dict[int, str]] = {}
    sizes: dict[str, set[int]] = {}
    matches = [match for name in names if (match := _NAME.fullmatch(name))]
    for match in matches or _numbered(folder, names):
        family = f"{match['before']}{match['after']}".strip("_-.") or "model"
        sizes.setdefault(family, set()).update(
            map(int, filter(None, [match.groupdict().get("size")]))
        )
        if found.setdefault(family, {}).setdefault(int(match["rank"]), match[0]) != match[0]:
            sizes[family].add(0)
        if len(sizes[family]) > 1 or 0 in sizes[family]:
            raise CheckpointError(f"{folder} has the files of two runs; keep those of one")
    families = {}
    for family, files in sorted(found.items(), key=lambda pair: (pair[0] != "model", pair[0])):
        size = max(*sizes[family], max(files) + 1, *map(len, found.values()))
        if len(files) < size:
            absent = next(rank for rank in range(size) if rank not in files)
            raise _missing(folder, absent, next(iter(files.values())))
        families[family] = [os.path.join(folder, files[rank]) for rank in range(size)]
    return families


def _numbered(folder: str, names: Collection[str]) -> list[re.Match[str]]:
    """Files whose numbers may be ranks or steps. They are ranks if they hold parts of DTensors."""
    matches = [match for name in sorted(names) if (match := _NUMBERED.fullmatch(name))]
    if not matches or not weight_sets.may_be_weights(folder, matches[0][0]):
        return []
    file = os.path.join(folder, matches[0][0])
    archive = Archive.of_file(file, Stored(file, ""))
    with parsing(file):
        leaves = [leaf for _, leaf in leaves_of(archive.value) if isinstance(leaf, PickledDTensor)]
    return matches if any(leaf.local.shape != leaf.shape for leaf in leaves) else []


def _missing(folder: str, rank: int, example: str) -> MissingFileError:
    return MissingFileError(
        f"{folder} lacks rank {rank}'s file, like {example}. If each host saved to its own disk, "
        "copy all of their files into one folder"
    )


class _RankFile:
    """One rank's file, with what it holds by path."""

    def __init__(self, stored: Stored, file: str, prefix: Path) -> None:
        self.file, self.archive = file, Archive.of_file(file, stored)
        with parsing(file):
            self.leaves = dict(leaves_of(self.archive.value, prefix))

    def content(self, leaf: PickledTensor | tree.Plain, most: int | None = None) -> Any:
        """Equal for equal leaves. Of a tensor that has no CRC, it reads the first `most` bytes."""
        if isinstance(leaf, tree.Plain):
            return leaf
        return leaf.shape, leaf.dtype, self.archive.crc_of(leaf, most)

    def counters(self) -> dict[Path, Any]:
        """The first of its counts of steps."""
        for path, leaf in self.leaves.items():
            if path and path[-1] in _COUNTERS and isinstance(leaf, tree.Plain | PickledTensor):
                return {path: self.content(leaf)}
        return {}


class _Family:
    """The files, one for each rank, that have one entry of the checkpoint."""

    def __init__(self, stored: Stored, prefix: Path, files: list[str]) -> None:
        self._stored, self._prefix, self.files = stored, prefix, files
        for file in files:
            note_file(stored, file)
        self.open = cache(lambda rank: _RankFile(stored, files[rank], prefix))
        self._sharded: dict[Path, tuple[Partition, str]] = {}  # with its dtype
        self._replicated: dict[Path, tuple[Any, int]] = {}  # its content, and who has it first
        self._counters: dict[Path, tuple[Any, int]] = {}  # likewise
        self._values: dict[Path, tree.Plain] = {}
        self._seen: set[Path] = set()
        self._are_alike = True  # whether all ranks hold the same tensors

    def add(self) -> None:
        self._add_from(0)
        sizes = [found.mesh.size() for found, _ in self._sharded.values()]
        if not sizes or min(sizes) == (count := len(self.files)):
            return
        # Only the last rank's file is looked at here, if it is like the first. `check` sees all.
        self._are_alike = max(sizes) == count and self.open(count - 1).leaves.keys() <= self._seen
        others = [count - 1] if self._are_alike else range(1, count)
        for rank in () if self._are_alike else others:
            self._add_from(rank)
        for path in list(self._sharded):
            if any(self._has_a_namesake(rank, path) for rank in others):
                del self._sharded[path], self._stored.tensors[key_of(path)]
                self._block(path, _NAMESAKES)

    def _has_a_namesake(self, rank: int, path: Path) -> bool:
        """Whether a rank outside a DTensor's mesh has one of that name which is no copy of it."""
        (found, _), own = self._sharded[path], self.open(rank)
        leaf = own.leaves.get(path)
        with parsing(own.file):
            if rank in found.mesh or not isinstance(leaf, PickledDTensor):
                return False
            if (place := leaf.coordinate) is None:
                return False
            peer = next((r for r in found.mesh.ranks if found.mesh.coordinate(r) == place), None)
            return peer is None or leaf.shape != found.shape or not self._is_copy(rank, peer, path)

    def _is_copy(self, rank: int, other: int, path: Path) -> bool:
        """Whether a rank's part of a DTensor is the same as `other`'s."""
        own = self.open(rank)
        theirs = self.open(other).content(self.local(other, path), _SAMPLE_BYTES)
        return bool(own.content(own.leaves[path].local, _SAMPLE_BYTES) == theirs)

    def _add_from(self, rank: int) -> None:
        own, stored = self.open(rank), self._stored
        owners: dict[Any, str] = {}
        meshes: dict[int, Mesh] = {}
        with parsing(own.file):
            self._counters = {p: (v, rank) for p, v in own.counters().items()} | self._counters
            self._compare_counters(len(self.files) - 1)
            for path, leaf in own.leaves.items():
                if path in self._seen or (
                    isinstance(leaf, PickledDTensor) and leaf.coordinate is None
                ):
                    continue
                self._seen.add(path)
                if isinstance(leaf, PickledDTensor):
                    self._add_sharded(own, path, leaf, meshes, owners)
                elif self._is_for_all(rank, path, leaf):
                    own.archive.add_leaf(stored, path, leaf, owners)
            stored.versions |= tree.versions(own.archive.value, self._prefix)

    def _add_sharded(
        self,
        own: _RankFile,
        path: Path,
        leaf: PickledDTensor,
        meshes: dict[int, Mesh],
        owners: dict[Any, str],
    ) -> None:
        key = key_of(path)
        if not leaf.is_summed:
            self._block(path, "it is a partial sum, or has a placement that anyshard doesn't know")
            return
        if not is_shape(leaf.shape):
            raise ValueError(f"{key!r} has a strange shape")
        try:
            sharding = leaf.sharding(len(self.files), meshes)
        except MissingRanksError:
            raise _missing(os.path.dirname(own.file), len(self.files), own.file) from None
        if max(sharding.mesh.ranks) >= len(self.files):
            raise _missing(os.path.dirname(own.file), len(self.files), own.file)
        self._sharded[path] = partition(sharding, leaf.shape), leaf.local.dtype
        boxes = _RankBoxes(self, path, self._sharded[path][0])
        # An empty part says nothing of which tensor it is a part of.
        owner = (
            owners.setdefault((leaf.local, leaf.shape), key) if 0 not in leaf.local.shape else key
        )
        self._stored.add(
            key, StoredTensor(path, leaf.shape, leaf.local.dtype, boxes, owner), own.file
        )

    def _is_for_all(self, rank: int, path: Path, leaf: Any) -> bool:
        """Whether what is no DTensor stands for all ranks'.

        Otherwise a tensor may be one's part of a whole, and a value one's place in the data.
        """
        is_value = isinstance(leaf, tree.Plain) and bool(path)
        if not (is_value or isinstance(leaf, PickledTensor)):
            return True
        if key_of(path).endswith(_STATISTICS):
            return True
        content, last = self.open(rank).content(leaf), self.open(len(self.files) - 1)
        theirs = last.leaves.get(path)
        if _RANDOM_STATE.search(key_of(path)):
            caveat = "the ranks' random states are not read"
            self._stored.caveats += [caveat] * (caveat not in self._stored.caveats)
        elif is_value:
            self._values[path] = leaf  # for `differing_values`
            return True
        elif isinstance(theirs, PickledTensor) and last.content(theirs) != content:
            self._block(path, "it is no DTensor, and differs between the ranks' files")
        else:
            self._replicated[path] = content, rank
            return True
        return False

    def _block(self, path: Path, reason: str) -> None:
        self._stored.blocked[key_of(path)] = reason
        self._stored.blocked_tensors[key_of(path)] = key_of(path[:-1])

    def _compare_counters(self, rank: int) -> None:
        own = self.open(rank)
        for path, value in own.counters().items():
            if (first := self._counters.get(path)) is not None and first[0] != value:
                raise self._differing(rank, first[1], path)

    def check(self, rank: int) -> None:
        """Raises unless this rank's file goes with the others."""
        own = self.open(rank)
        with parsing(own.file):
            self._compare_counters(rank)
            for path, (content, first) in self._replicated.items():
                if path in own.leaves and own.content(own.leaves[path]) != content:
                    raise self._differing(rank, first, path)
            for path, (found, _) in self._sharded.items():
                if rank in found.mesh and (pieces := found.holding(rank).pieces):
                    self.local(rank, path)  # which raises if it is another part
                    first = next(_holders(found, pieces[0].box))
                    if first != rank and not self._is_copy(rank, first, path):
                        raise self._differing(rank, first, path)
                elif self._has_a_namesake(rank, path):
                    raise CheckpointError(f"{own.file} has {key_of(path)!r}, but {_NAMESAKES}")
            more = own.leaves.keys() - self._seen if self._are_alike else ()
            if tensors := [path for path in more if not isinstance(own.leaves[path], tree.Plain)]:
                raise self._differing(rank, 0, min(tensors, key=key_of))

    def differing_values(self, rank: int) -> Iterator[str]:
        """The keys of the plain values that this rank's file has, and the first has otherwise."""
        leaves = self.open(rank).leaves
        for path, own in leaves.items():
            if not isinstance(own, tree.Plain):
                continue
            if path in self._values and own != self._values[path]:
                yield key_of(path)
            elif path not in self._seen and own.encoded not in _NOTHING:
                yield key_of(path)
                above = (path[:depth] for depth in range(1, len(path)))
                # The first has None there, or an empty dict.
                yield from (key_of(p) for p in above if p in self._values and p not in leaves)

    def _differing(self, rank: int, other: int, path: Path) -> CheckpointError:
        return CheckpointError(
            f"{self.files[rank]} and {self.files[other]} are of different steps or runs: they "
            f"disagree about {key_of(path)!r}. Copy all the files of one step again"
        )

    def local(self, rank: int, path: Path) -> PickledTensor:
        """A rank's part of a DTensor, if its file has the very part that the first one names."""
        (found, dtype), leaf = self._sharded[path], self.open(rank).leaves.get(path)
        wanted = found.shape, dtype, found.holding(rank).shapes[0], found.mesh.coordinate(rank)
        if not isinstance(leaf, PickledDTensor) or wanted != (
            leaf.shape,
            leaf.local.dtype,
            leaf.local.shape,
            leaf.coordinate,
        ):
            raise CheckpointError(
                f"{self.files[rank]} does not have rank {rank}'s part of {key_of(path)!r}. It may "
                "be another rank's file, or of another run"
            )
        local: PickledTensor = leaf.local
        return local

    def extent(self, rank: int, path: Path, piece: Piece) -> Extent:
        with parsing(self.files[rank]):
            local = self.local(rank, path)
            whole, itemsize = self.open(rank).archive.extent(local), DTYPES[local.dtype][0]
        skipped = sum(map(operator.mul, piece.box.shifted(piece.shift).offsets, whole.strides))
        nbytes = strided.span(piece.box.sizes, whole.strides) * itemsize
        return whole._replace(start=whole.start + skipped * itemsize, nbytes=nbytes)


def _holders(found: Partition, region: Box) -> Iterator[int]:
    """For each distinct part that meets `region`, the first of its replicas."""
    places = dict.fromkeys(place for place, _ in found.touching(region, {}))
    return (next(iter(found.holders(place))) for place in places)


class _RankBoxes(Boxes):
    def __init__(self, family: _Family, path: Path, found: Partition) -> None:
        self._family, self._path, self._partition = family, path, found

    def __iter__(self) -> Iterator[StoredBox]:
        return self.touching(Box.whole(self._partition.shape))

    def touching(self, region: Box) -> Iterator[StoredBox]:
        for rank in _holders(self._partition, region) if region.numel else ():
            for piece in self._partition.holding(rank).pieces:
                if piece.box.intersect(region):
                    locate = partial(self._family.extent, rank, self._path, piece)
                    yield StoredBox(piece.box, self._family.files[rank], locate)
