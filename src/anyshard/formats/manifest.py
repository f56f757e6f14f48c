"""The manifest of our own format. docs/checkpoint-format.md specifies it."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from anyshard.errors import CheckpointError, InvalidValueError, NewerFormatError
from anyshard.formats import tree
from anyshard.formats.data_files import AssignedBoxes, Index, Paging
from anyshard.formats.entries import (
    Content,
    FileEntry,
    MeshEntry,
    ShardingEntry,
    State,
    TensorEntry,
    extent_of,
)
from anyshard.formats.storage import inside, read_whole
from anyshard.formats.stored import (
    DTYPES,
    Boxes,
    ListedBoxes,
    Stored,
    StoredBox,
    StoredFile,
    StoredTensor,
    is_shape,
    key_of,
)
from anyshard.formats.values import decode
from anyshard.formats.write_plan import WriteAssignment
from anyshard.geometry.box import Box
from anyshard.geometry.partition import partition
from anyshard.geometry.sharding import Sharding

T = TypeVar("T")

NAME = "anyshard.json"
FORMAT = "anyshard"
VERSION = 2
MAX_MANIFEST_BYTES = 1 << 30
MAX_SECTIONS = 1 << 16

_FILE_ENTRY_BYTES = 256  # at most


class Envelope(Struct):
    """The manifest's outer object: its format, its version and its checksummed content."""

    format: str
    version: int
    checksum: str = ""
    content: msgspec.Raw = msgspec.Raw(b"null")


class _FileListing(Struct):
    files: list[FileEntry | None]


def new_content(
    state: State, assignments: Mapping[str, WriteAssignment], numbers: Mapping[int, int]
) -> Content:
    """A manifest whose files are still to be filled in, or an error if it is beyond the limits.

    Args:
        spreads: of the tensors that are neither tied nor empty.
        numbers: the number of each rank's file. A mesh may have others, which hold nothing.
    """
    numbers = dict(numbers)
    meshes: dict[str, tuple[int, MeshEntry]] = {}
    shardings: dict[Sharding, tuple[int, ShardingEntry]] = {}
    for tensor in state.tensors:
        if (assignment := assignments.get(key_of(tensor.path))) is None:
            continue
        if (sharding := assignment.sharding) not in shardings:
            if (mesh := sharding.mesh).digest not in meshes:
                files = [numbers.setdefault(rank, len(numbers)) for rank in mesh.ranks]
                meshes[mesh.digest] = len(meshes), MeshEntry(mesh.shape, files)
            entry = _sharding_entry(sharding, meshes[mesh.digest][0], numbers)
            shardings[sharding] = len(shardings), entry
        tensor.sharding, tensor.first, tensor.stripes = shardings[sharding][0], *assignment[1:]
    content = Content(
        *(state.tensors, state.values, state.versions),
        files=[None] * len(numbers),
        meshes=[entry for _, entry in meshes.values()],
        shardings=[entry for _, entry in shardings.values()],
        page=max(math.isqrt(len(state.tensors) // 3), 16),
    )
    size = len(text := msgspec.json.encode(content)) + len(numbers) * _FILE_ENTRY_BYTES
    if size >= MAX_MANIFEST_BYTES:
        raise InvalidValueError(
            f"the manifest would take {size} bytes, and the limit is {MAX_MANIFEST_BYTES}; "
            "save large plain values as tensors"
        )
    check_readable(text, Content)
    return content


def check_readable(text: bytes, kind: type[State]) -> None:
    try:
        for tensor in msgspec.json.decode(text, type=kind).tensors:
            if not is_shape(tensor.shape):
                raise ValueError(f"{key_of(tensor.path)!r} has the shape {tensor.shape}")
    except ValueError as error:
        raise InvalidValueError(f"the state is beyond the format's limits: {error}") from None


def _sharding_entry(sharding: Sharding, mesh: int, numbers: Mapping[int, int]) -> ShardingEntry:
    _, _, layout, *order = sharding.to_data()
    if not order:
        return ShardingEntry(mesh, boxes=[(numbers[rank], at, size) for rank, at, size in layout])
    _check_sections(sharding)
    return ShardingEntry(mesh, layout, order[0])


def _check_sections(sharding: Sharding) -> None:
    counts = (len(getattr(each, "sections", None) or [0]) for each in sharding.placements)
    if math.prod(counts) > MAX_SECTIONS or sharding.is_partial:
        raise InvalidValueError(f"a sharding is partial, or has over {MAX_SECTIONS} sections")


def paging(content: Content) -> Paging:
    return Paging(len(content.tensors), content.page)


def sizes(content: Content | _FileListing) -> dict[str, int]:
    return {entry.name: entry.size for entry in content.files if entry}


def encode(content: Content, token: str) -> bytes:
    """The manifest's bytes. The token makes them differ from those of any other save."""
    text = msgspec.json.encode(msgspec.structs.replace(content, token=token))
    checksum = xxhash.xxh3_64_hexdigest(text)
    return msgspec.json.encode(Envelope(FORMAT, VERSION, checksum, msgspec.Raw(text))) + b"\n"


@contextmanager
def parsing(file: str) -> Iterator[None]:
    """Turns the errors that bad data causes into one that says that `file` is corrupt."""
    try:
        yield
    except CheckpointError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        RecursionError,
        SyntaxError,
    ) as error:
        raise CheckpointError(f"{file} is corrupt: {error}") from None


def _read(folder: str, kind: type[T]) -> tuple[T, Envelope]:
    """A folder's manifest. Only the types and its checksum are checked."""
    data = read_whole(file := os.path.join(folder, NAME), MAX_MANIFEST_BYTES)
    with parsing(file):
        envelope = msgspec.json.decode(data, type=Envelope)
        if envelope.format != FORMAT:
            raise ValueError(f"its format is {envelope.format!r}")
        if envelope.version < 1:
            raise ValueError(f"its format version is {envelope.version}")
        if envelope.version > VERSION:
            raise NewerFormatError(
                f"{file} has format version {envelope.version}, and this release reads up to "
                f"version {VERSION}; upgrade anyshard"
            )
        text = msgspec.json.format(envelope.content, indent=-1)
        if xxhash.xxh3_64_hexdigest(text) != envelope.checksum:
            raise ValueError("it fails its checksum")
        return msgspec.json.decode(envelope.content, type=kind), envelope


def read_listing(folder: str) -> tuple[dict[str, int], str]:
    """The size of each file that a folder's manifest lists, and the manifest's checksum."""
    listing, envelope = _read(folder, _FileListing)
    return sizes(listing), envelope.checksum


def read_sizes(folder: str) -> dict[str, int]:
    """The files that a folder's manifest lists."""
    return read_listing(folder)[0]


def read(folder: str) -> Stored:
    """Reads and checks the manifest, and touches no other file."""
    content, envelope = _read(folder, Content)
    stored = Stored(folder, FORMAT, checksum=envelope.checksum, is_published=content.is_published)
    with parsing(os.path.join(folder, NAME)):
        _Reading(stored, content, envelope.version)
    return stored


class _Reading:
    """Fills a `Stored` from a manifest, and later from the files' last pages."""

    def __init__(self, stored: Stored, content: Content, version: int) -> None:
        self._stored, self._file = stored, os.path.join(stored.location, NAME)
        self._has_indexes = version > 1
        self._indexes: list[Index | None] = []
        for entry in content.files:
            self._indexes.append(self._index(entry, paging(content)) if entry else None)
        self._shardings = [self._sharding(entry, content.meshes) for entry in content.shardings]
        add_state(stored, content, self._boxes, self._file)
        self._check()
        has_own_states = self._has_indexes and tree.per_rank_counts(stored.values)
        self._unread = set(range(len(self._indexes)) if has_own_states else ())
        stored.add_own_states = self._add_own_states

    def _index(self, entry: FileEntry, pages: Paging) -> Index:
        path = inside(self._stored.location, entry.name, self._file)
        if path in self._stored.files:
            raise ValueError("it lists a file twice")
        header = entry.header_size, entry.header_checksum
        self._stored.files[path] = StoredFile(entry.size, header=header)
        return Index(path, entry, pages)

    def _sharding(self, entry: ShardingEntry, meshes: Sequence[MeshEntry]) -> Sharding:
        """A saved sharding, whose ranks are the numbers of the data files."""
        mesh = meshes[entry.mesh]
        if max(mesh.files, default=0) >= len(self._indexes):
            raise ValueError(f"a mesh has file number {max(mesh.files)}, which is not listed")
        layout: list[Any] = (
            [entry.placements, entry.order] if entry.boxes is None else [entry.boxes]
        )
        sharding = Sharding.from_data([np.reshape(mesh.files, mesh.shape), None, *layout])
        _check_sections(sharding)
        return sharding

    def _boxes(self, number: int, entry: TensorEntry) -> Boxes:
        if entry.sharding is not None and is_shape(entry.shape):
            partition(sharding := self._shardings[entry.sharding], entry.shape)
            assignment = WriteAssignment(sharding, entry.first, entry.stripes)
            if entry.stripes > sharding.mesh.size():
                raise ValueError(f"{key_of(entry.path)!r} has more stripes than files")
            return AssignedBoxes(
                number, entry.shape, entry.dtype, assignment, self._indexes, self._file
            )
        boxes = []
        for listed in entry.boxes:
            if listed.file >= len(self._indexes) or (index := self._indexes[listed.file]) is None:
                raise ValueError(f"a box is in file number {listed.file}, which is not listed")
            box, checksums = Box(listed.offsets, listed.sizes), bytes.fromhex(listed.checksums)
            start = listed.start + (index.data_start if self._has_indexes else 0)
            extent = extent_of(index.path, box, entry.dtype, start, listed.block, checksums)
            boxes.append(StoredBox.at(box, extent))
        return ListedBoxes(boxes)

    def _add_own_states(self, positions: Iterable[int] | None) -> None:
        chosen = sorted(self._unread if positions is None else self._unread & set(positions))
        for index in filter(None, map(self._indexes.__getitem__, chosen)):
            with parsing(index.path):
                if (state := index.own_state()) is not None:
                    add_state(self._stored, state, self._boxes, self._file)
        if chosen:
            self._unread -= set(chosen)
            with parsing(self._file):
                self._check()

    def _check(self) -> None:
        _check_places(self._stored)
        for _, encoded in tree.plain_leaves(tree.of_stored(self._stored)):
            decode(encoded)
        for encoded in self._stored.versions.values():
            dict(decode(encoded))


def add_state(
    stored: Stored, state: State, boxes_of: Callable[[int, TensorEntry], Boxes], file: str
) -> None:
    """Adds what `file` lists. `boxes_of` takes a tensor's position in the list, and its entry."""
    for number, entry in enumerate(state.tensors):
        key = key_of(entry.path)
        if entry.dtype not in DTYPES:
            raise ValueError(f"{key!r} has the unknown dtype {entry.dtype!r}")
        if entry.tied_to is None:
            boxes = boxes_of(number, entry)
            tensor = StoredTensor(entry.path, entry.shape, entry.dtype, boxes, key)
        else:
            owner = stored.tensors.get(entry.tied_to)
            if owner is None or (owner.shape, owner.dtype) != (entry.shape, entry.dtype):
                raise ValueError(f"{key!r} is tied to {entry.tied_to!r}, which is not like it")
            tensor = owner._replace(path=entry.path)
        stored.add(key, tensor, file)
    stored.values += [(entry.path, entry.value) for entry in state.values]
    stored.versions |= state.versions


def _check_places(stored: Stored) -> None:
    """Raises if the tensors are larger than the files, or if any listed byte is used twice."""
    places = [(file, entry.size, entry.size, "") for file, entry in stored.files.items()]
    places += [
        (extent.file, extent.start, extent.start + extent.nbytes, key)
        for key, tensor in stored.tensors.items()
        if tensor.owner == key and isinstance(tensor.boxes, ListedBoxes)
        for extent in (box.extent for box in tensor.boxes)
    ]
    for before, (file, start, stop, key) in itertools.pairwise([("", 0, 0, ""), *sorted(places)]):
        if stop > stored.files[file].size or (before[0] == file and before[2] > start):
            name = key or before[3]
            raise ValueError(f"{name!r} overlaps another tensor, or the end of {file}")
    if stored.nbytes > sum(file.size for file in stored.files.values()):
        raise ValueError("its tensors are larger than its files")
