"""A checkpoint's data file: boxes of tensors, and then an index of them.

The index is cut into pages by tensor, so a reader of one box fetches a table and one page. Its
last page is the state of the writing rank alone.
"""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import msgspec
import xxhash

from anyshard.errors import CheckpointError, InvalidValueError
from anyshard.formats import safetensors
from anyshard.formats.entries import BoxEntry, FileEntry, IndexEntry, State, extent_of
from anyshard.formats.safetensors import Item
from anyshard.formats.storage import open_file
from anyshard.formats.stored import (
    CHECKSUM_BYTES,
    Boxes,
    Extent,
    StoredBox,
    StoredFile,
    key_of,
)
from anyshard.formats.write_plan import WriteAssignment
from anyshard.geometry.box import Box, Shape

INDEX = "__anyshard__"
MAX_INDEX_BYTES = 1 << 30

_ROW = struct.Struct("<I8s")  # of the table: a page's length and checksum
_MOST_READ_AHEAD = 64  # pages
_decode_page = msgspec.msgpack.Decoder(list[IndexEntry]).decode


class Part(NamedTuple):
    """A box that a file will hold."""

    key: str
    number: int | None  # of its tensor in the manifest; None if that is the rank's own
    shape: Shape  # of the tensor
    dtype: str
    box: Box

    @property
    def item(self) -> Item:
        """The part as a safetensors entry. A whole tensor is named by its key alone."""
        is_clear = self.key not in ("", safetensors.METADATA, INDEX) and self.key[-1] != "]"
        name = self.key if self.box.sizes == self.shape and is_clear else f"{self.key}{self.box}"
        return Item(name, self.dtype, self.box.sizes)


class Paging(NamedTuple):
    """How a data file's index is divided into pages, so that a reader can fetch just a few."""

    tensors: int  # in the manifest
    page: int  # how many of them have their boxes on one page

    @property
    def pages(self) -> int:
        """The number of pages, including the last, which holds the rank's `PerRank` state."""
        return -(-self.tensors // self.page) + 1


class DataFile:
    """A file that is still to be written. Making it checks the limits.

    Args:
        parts: with the widest dtypes first.
        own: the rank's own state, whose tensors have no boxes yet.
    """

    def __init__(
        self, number: int, parts: Sequence[Part], paging: Paging, own: State | None
    ) -> None:
        self._number, self._parts, self._paging, self._own = number, parts, paging, own
        items = [part.item for part in parts]
        blanks = [
            bytes(-(-i.nbytes // safetensors.block_bytes(i.nbytes)) * CHECKSUM_BYTES) for i in items
        ]
        if (size := len(self._index(blanks))) > MAX_INDEX_BYTES:
            raise InvalidValueError(
                f"a rank's index would take {size} bytes, and the limit is {MAX_INDEX_BYTES}; "
                "save large plain values as tensors"
            )
        self._items = [*items, Item(INDEX, "uint8", (size,))]
        self._header = safetensors.header_of(self._items, alignment=64)

    def write(self, path: str, data: Iterable[memoryview], cap: int) -> FileEntry:
        """`data` is the bytes of all the parts, in pieces of any size."""
        with safetensors.writing(path, self._header, self._items, cap, True) as writer:
            for piece in data:
                writer.write(piece)
            writer.write(memoryview(index := self._index(writer.checksums)))
        return FileEntry(
            os.path.basename(path),
            len(self._header) + sum(item.nbytes for item in self._items),
            len(self._header),
            xxhash.xxh3_64_hexdigest(self._header),
            xxhash.xxh3_64_hexdigest(index[-self._paging.pages * _ROW.size :]),
        )

    def _index(self, checksums: Sequence[bytes]) -> bytes:
        shared: list[list[IndexEntry]] = [[] for _ in range(self._paging.pages - 1)]
        own: dict[str, list[BoxEntry]] = {}
        start = 0
        for part, sums in zip(self._parts, checksums, strict=True):
            block = safetensors.block_bytes(nbytes := part.item.nbytes)
            if part.number is None:
                entry = BoxEntry(*part.box, self._number, start, block, sums.hex())
                own.setdefault(part.key, []).append(entry)
            else:
                listed = IndexEntry(part.number, *part.box, start, block, sums)
                shared[part.number // self._paging.page].append(listed)
            start += nbytes
        if self._own:
            for tensor in self._own.tensors:
                tensor.boxes = own.get(key_of(tensor.path), [])
        pages = [msgspec.msgpack.encode(page) if page else b"" for page in shared]
        pages.append(msgspec.json.encode(self._own) if self._own else b"")
        table = (_ROW.pack(len(p) % (1 << 32), xxhash.xxh3_64_digest(p)) for p in pages)
        return b"".join([*pages, *table])


class Index:
    """The index of one file. It reads what is asked for, and keeps it."""

    def __init__(self, path: str, entry: FileEntry, paging: Paging) -> None:
        self.path, self._entry, self._paging = path, entry, paging
        self.data_start = entry.header_size
        self._starts: list[int] = []  # of the pages, and then of the table
        self._table = b""
        self._pages: dict[int, memoryview] = {}
        self._boxes: dict[tuple[int, Box], IndexEntry] = {}
        self._decoded: set[int] = set()

    def extent(self, number: int, box: Box, dtype: str) -> Extent:
        try:
            if (page := number // self._paging.page) not in self._decoded:
                entries = _decode_page(data) if (data := self._page(page)) else ()
                self._boxes |= {(e.tensor, Box(e.offsets, e.sizes)): e for e in entries}
                self._decoded.add(page)
            if (entry := self._boxes.get((number, box))) is None:
                raise ValueError(f"its index lacks the box {box} of tensor number {number}")
            start = self.data_start + entry.start
            extent = extent_of(self.path, box, dtype, start, entry.block, entry.checksums)
            if start + extent.nbytes > self._starts[0]:
                raise ValueError(f"the box {box} of tensor number {number} is past its data")
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{self.path} is corrupt: {error}") from None
        return extent

    def own_state(self) -> State | None:
        data = self._page(self._paging.pages - 1)
        return msgspec.json.decode(data, type=State) if data else None

    def _page(self, page: int) -> memoryview:
        if page not in self._pages:
            with open_file(self.path, StoredFile(self._entry.size)) as file:
                if not self._starts:
                    size = min(self._paging.pages * _ROW.size, self._entry.size)
                    self._take_table(bytes(file.read(self._entry.size - size, size)))
                # A reader that has had the pages before this one will want as many after it.
                run = next((n for n in range(1, page + 1) if page - n not in self._pages), page + 1)
                stop = max(min(page + min(run, _MOST_READ_AHEAD), self._paging.pages - 1), page + 1)
                first = self._starts[page]
                data = file.read(first, self._starts[stop] - first)
            for each in range(page, stop):
                self._pages[each] = data[
                    self._starts[each] - first : self._starts[each + 1] - first
                ]
        checksum = self._table[(page + 1) * _ROW.size - CHECKSUM_BYTES : (page + 1) * _ROW.size]
        if xxhash.xxh3_64_digest(self._pages[page]) != checksum:
            raise self._corrupt("fails its checksum")
        return self._pages[page]

    def _take_table(self, table: bytes) -> None:
        is_whole = len(table) == self._paging.pages * _ROW.size
        if not is_whole or xxhash.xxh3_64_hexdigest(table) != self._entry.table_checksum:
            raise self._corrupt("fails its checksum")
        lengths = [length for length, _ in _ROW.iter_unpack(table)]
        first = self._entry.size - len(table) - sum(lengths)
        if first < self.data_start or sum(lengths) > MAX_INDEX_BYTES:
            raise self._corrupt("is larger than it can be")
        self._table, self._starts = table, list(itertools.accumulate(lengths, initial=first))

    def _corrupt(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is corrupt: its index {fault}")


@dataclass
class AssignedBoxes(Boxes):
    """The boxes of a tensor in a manifest of version 2, worked out when they are asked for."""

    number: int
    shape: Shape
    dtype: str
    assignment: WriteAssignment
    indexes: Sequence[Index | None] = field(repr=False)  # by the number of the file
    manifest: str

    def touching(self, region: Box) -> Iterator[StoredBox]:
        for box, writer in self.assignment.touching(self.shape, region):
            if (index := self.indexes[writer]) is None:
                raise CheckpointError(f"{self.manifest} is corrupt: file {writer} is not listed")
            yield StoredBox(box, index.path, partial(index.extent, self.number, box, self.dtype))

    def __iter__(self) -> Iterator[StoredBox]:
        return self.touching(Box.whole(self.shape))

    def count(self) -> int:
        return _count(self.assignment._replace(first=0), self.shape)


@lru_cache(maxsize=1024)
def _count(assignment: WriteAssignment, shape: Shape) -> int:
    return sum(1 for _ in assignment.touching(shape, Box.whole(shape)))
