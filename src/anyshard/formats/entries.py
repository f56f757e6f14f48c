"""The records of our own format, which docs/checkpoint-format.md specifies."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

from anyshard.formats.safetensors import MAX_HEADER_BYTES
from anyshard.formats.stored import CHECKSUM_BYTES, MAX_DIMS, MAX_ELEMENTS, Extent
from anyshard.formats.values import MAX_DEPTH
from anyshard.geometry.box import Box

MAX_BLOCK_BYTES = 16 << 20
MAX_RANKS = 1 << 20

Count = Annotated[int, Meta(ge=0, le=MAX_ELEMENTS)]
Sizes = Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMS)]
Block = Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES)]
Steps = Annotated[tuple[str | int, ...], Meta(max_length=MAX_DEPTH)]
Rank = Annotated[int, Meta(ge=0, le=MAX_RANKS)]


class FileEntry(Struct, omit_defaults=True):
    """A data file, as the manifest lists it."""

    name: str
    size: Count
    header_size: Annotated[int, Meta(ge=0, le=MAX_HEADER_BYTES + 8)]
    header_checksum: str
    table_checksum: str = ""


class BoxEntry(Struct):
    """A box that is listed beside its tensor: in version 1, and in a rank's own state."""

    offsets: Sizes
    sizes: Sizes
    file: Count
    start: Count
    block: Block
    checksums: str


class TensorEntry(Struct, omit_defaults=True):
    """A tensor, as the manifest lists it."""

    path: Steps
    dtype: str
    shape: Sizes
    boxes: list[BoxEntry] = []
    tied_to: str | None = None
    sharding: Count | None = None
    first: Rank = 0
    stripes: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1


class ValueEntry(Struct):
    """A plain value and its path in the state."""

    path: Steps
    value: Any


class MeshEntry(Struct):
    """A mesh that saved tensors were sharded over."""

    shape: Annotated[tuple[Rank, ...], Meta(max_length=32)]
    files: list[Rank]


class ShardingEntry(Struct, omit_defaults=True):
    """A sharding that saved tensors had."""

    mesh: Count
    placements: list[tuple[str, dict[str, Any]]] = []
    order: list[Count] = []
    boxes: list[tuple[Rank, Sizes, Sizes]] | None = None


class State(Struct, omit_defaults=True):
    """Tensors, plain values and modules' versions."""

    tensors: list[TensorEntry]
    values: list[ValueEntry]
    versions: dict[str, Any] = {}


class Content(State, kw_only=True, omit_defaults=True):
    """All that a manifest lists."""

    files: list[FileEntry | None]
    meshes: list[MeshEntry] = []
    shardings: list[ShardingEntry] = []
    page: Annotated[int, Meta(ge=1)] = 1
    token: str = ""
    is_published: bool = False


class IndexEntry(Struct, array_like=True):
    """A box in the index of the file that holds it."""

    tensor: Count  # its position among the manifest's
    offsets: Sizes
    sizes: Sizes
    start: Count
    block: Block
    checksums: bytes


def extent_of(file: str, box: Box, dtype: str, start: int, block: int, checksums: bytes) -> Extent:
    extent = Extent.dense(file, start, box.sizes, dtype)
    if len(checksums) != -(-extent.nbytes // block) * CHECKSUM_BYTES:
        raise ValueError(f"the box {box} lacks a checksum for each block")
    return extent._replace(block=block, checksums=checksums)
