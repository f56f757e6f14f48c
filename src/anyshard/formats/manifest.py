"""The manifest of our own format. docs/checkpoint-format.md specifies it."""

from __future__ import annotations

import itertools
import os
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec import Meta, Struct

from anyshard.errors import CheckpointError, InvalidValueError
from anyshard.formats import tree
from anyshard.formats.files import CHECKSUM_BYTES, inside, read_whole
from anyshard.formats.safetensors import MAX_HEADER_BYTES
from anyshard.formats.stored import (
    DTYPES,
    MAX_DIMS,
    MAX_ELEMENTS,
    Extent,
    Stored,
    StoredBox,
    StoredFile,
    StoredTensor,
    key_of,
)
from anyshard.formats.values import MAX_DEPTH, decode
from anyshard.geometry.box import Box

NAME = "anyshard.json"
FORMAT = "anyshard"
VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30
MAX_BLOCK_BYTES = 16 << 20

_Count = Annotated[int, Meta(ge=0, le=MAX_ELEMENTS)]
_Sizes = Annotated[tuple[_Count, ...], Meta(max_length=MAX_DIMS)]
_Path = Annotated[tuple[str | int, ...], Meta(max_length=MAX_DEPTH)]


class FileEntry(Struct):
    name: str
    size: _Count
    header_size: Annotated[int, Meta(ge=0, le=MAX_HEADER_BYTES + 8)]
    header_checksum: str

    @staticmethod
    def of(path: str, file: StoredFile) -> FileEntry:
        assert file.header is not None
        return FileEntry(os.path.basename(path), file.size, *file.header)


class BoxEntry(Struct):
    offsets: _Sizes
    sizes: _Sizes
    file: _Count
    start: _Count
    block: Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
    checksums: str

    @staticmethod
    def of(box: Box, file: int, extent: Extent) -> BoxEntry:
        return BoxEntry(*box, file, extent.start, extent.block, extent.checksums.hex())


class TensorEntry(Struct, omit_defaults=True):
    path: _Path
    dtype: str
    shape: _Sizes
    boxes: list[BoxEntry] = []
    tied_to: str | None = None


class ValueEntry(Struct):
    path: _Path
    value: Any


class Content(Struct):
    files: list[FileEntry]
    tensors: list[TensorEntry]
    values: list[ValueEntry]


class Envelope(Struct):
    format: str
    version: int
    checksum: str = ""
    content: msgspec.Raw = msgspec.Raw(b"null")


def encode(content: Content) -> bytes:
    text = msgspec.json.encode(content)
    data = msgspec.json.encode(Envelope(FORMAT, VERSION, _checksum(text), msgspec.Raw(text)))
    if len(data) >= MAX_MANIFEST_BYTES:
        raise InvalidValueError(
            f"the manifest would take {len(data)} bytes, and the limit is {MAX_MANIFEST_BYTES}; "
            "save large plain values as tensors"
        )
    return data + b"\n"


def _checksum(text: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(text)


def read_content(folder: str) -> tuple[Content, str]:
    """A folder's manifest, and its checksum. Only the types and that checksum are checked."""
    file = os.path.join(folder, NAME)
    data = read_whole(file, MAX_MANIFEST_BYTES)
    try:
        envelope = msgspec.json.decode(data, type=Envelope)
        if envelope.format != FORMAT:
            raise ValueError(f"its format is {envelope.format!r}")
        if envelope.version != VERSION:
            raise CheckpointError(
                f"{file} has format version {envelope.version}, and this release reads version "
                f"{VERSION}; upgrade anyshard"
            )
        if _checksum(msgspec.json.format(envelope.content, indent=-1)) != envelope.checksum:
            raise ValueError("it fails its checksum")
        return msgspec.json.decode(envelope.content, type=Content), envelope.checksum
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is corrupt: {error}") from None


def read(folder: str) -> Stored:
    """Reads and checks the manifest, and touches no other file."""
    content, checksum = read_content(folder)
    stored, file = Stored(folder, FORMAT, checksum=checksum), os.path.join(folder, NAME)
    for entry in content.files:
        header = entry.header_size, entry.header_checksum
        stored.files[inside(folder, entry.name, file)] = StoredFile(entry.size, header=header)
    try:
        if len(stored.files) < len(content.files):
            raise ValueError("it lists a file twice")
        files = list(stored.files)
        for tensor in content.tensors:
            stored.add(key_of(tensor.path), _tensor(tensor, stored, files), file)
        _check_places(stored)
        stored.values = [(entry.path, entry.value) for entry in content.values]
        for _, encoded in tree.plain_leaves(tree.of_stored(stored)):
            decode(encoded)
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, SyntaxError) as error:
        raise CheckpointError(f"{file} is corrupt: {error}") from None
    return stored


def _tensor(entry: TensorEntry, stored: Stored, files: list[str]) -> StoredTensor:
    key = key_of(entry.path)
    if entry.dtype not in DTYPES:
        raise ValueError(f"{key!r} has the unknown dtype {entry.dtype!r}")
    if entry.tied_to is not None:
        owner = stored.tensors.get(entry.tied_to)
        if owner is None or (owner.shape, owner.dtype) != (entry.shape, entry.dtype):
            raise ValueError(f"{key!r} is tied to {entry.tied_to!r}, which is no tensor like it")
        return owner._replace(path=entry.path)
    boxes = []
    for box in entry.boxes:
        if box.file >= len(files):
            raise ValueError(f"{key!r} is in file number {box.file}, which is not listed")
        file, start, nbytes, strides, *_ = Extent.dense(
            files[box.file], box.start, box.sizes, entry.dtype
        )
        checksums = bytes.fromhex(box.checksums)
        if len(checksums) != -(-nbytes // box.block) * CHECKSUM_BYTES:
            raise ValueError(f"{key!r} lacks a checksum for each block")
        extent = Extent(file, start, nbytes, strides, box.block, checksums)
        boxes.append(StoredBox(Box(box.offsets, box.sizes), extent))
    return StoredTensor(entry.path, entry.shape, entry.dtype, boxes, key)


def _check_places(stored: Stored) -> None:
    """No byte counts twice, so the tensors are no larger than the files."""
    places = [(file, entry.size, entry.size, "") for file, entry in stored.files.items()]
    places += [
        (extent.file, extent.start, extent.start + extent.nbytes, key)
        for key, tensor in stored.tensors.items()
        if tensor.owner == key
        for extent in (box.extent for box in tensor.boxes)
    ]
    for before, (file, start, stop, key) in itertools.pairwise([("", 0, 0, ""), *sorted(places)]):
        if stop > stored.files[file].size or (before[0] == file and before[2] > start):
            name = key or before[3]
            raise ValueError(f"{name!r} overlaps another tensor, or the end of {file}")
