"""Reads the headers of safetensors files, and writes such files as a stream.

The safetensors package wants whole tensors in memory, and doesn't say where their bytes lie.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import xxhash

from anyshard.errors import CheckpointError, InvalidValueError
from anyshard.formats.storage import open_file, storage_of
from anyshard.formats.storage.base import Write
from anyshard.formats.stored import DTYPES, Extent, StoredFile, UnreadableError, is_shape
from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"
AS_IN_MEMORY = {"anyshard": "state_dict"}  # marks weights that are not laid out for the hub

_LENGTH = struct.Struct("<Q")
_NAMES = {code: name for name, (_, code) in DTYPES.items() if code}
_MIN_BLOCK, _MAX_BLOCK = 64 << 10, 1 << 20
_WRITE_BYTES = 2 << 20  # aligned writes of this size give the page cache huge pages
_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_ENTRY = msgspec.json.Decoder(_HeaderEntry)


class Item(NamedTuple):
    """One tensor of a file."""

    name: str
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][0]


class Header(NamedTuple):
    """What the header of a safetensors file says."""

    file: StoredFile
    items: dict[Item, Extent]
    metadata: dict[str, str]
    blocked: dict[str, str]  # the tensors of dtypes that PyTorch lacks
    is_published: bool


def read_header(file: str) -> Header:
    with open_file(file) as opened:
        found = opened.about
        length = int.from_bytes(opened.read(0, min(_LENGTH.size, found.size)), "little")
        if length > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"{file} is corrupt, or not a safetensors file: it claims a header of {length} "
                f"bytes, and the limit is {MAX_HEADER_BYTES}"
            )
        if (base := _LENGTH.size + length) > found.size:
            raise CheckpointError(f"{file} is truncated: it ends within its header")
        text = bytes(opened.read(_LENGTH.size, length))
    try:
        raw = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(raw.pop(METADATA, b"null"), type=dict[str, str] | None)
        entries = dict(zip(raw, map(_ENTRY.decode, raw.values()), strict=True))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is corrupt: its header cannot be read ({error})") from None
    items, blocked, end = {}, {}, 0
    forms: dict[tuple[str, Shape], tuple[int, Item | None, Shape]] = {}  # most tensors share theirs
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        if (form := forms.get((entry.dtype, entry.shape))) is None:
            nbytes, like = _nbytes(file, name, entry), _item(name, entry)
            form = nbytes, like, row_major_strides(like.shape if like else ())
            forms[entry.dtype, entry.shape] = form
        nbytes, like, strides = form
        stop = end + nbytes
        if entry.data_offsets != (end, stop):
            raise CheckpointError(
                f"{file} is corrupt: {name!r} should take bytes {end} to {stop} of the data, but "
                f"claims {entry.data_offsets[0]} to {entry.data_offsets[1]}"
            )
        if like is None:
            blocked[name] = f"{file} has it as {entry.dtype} {entry.shape}, which PyTorch lacks"
        else:
            items[Item(name, like.dtype, like.shape)] = Extent(file, base + end, nbytes, strides)
        end = stop
    if base + end != found.size:
        fault = "truncated" if found.size < base + end else "corrupt"
        raise CheckpointError(
            f"{file} is {fault}: it has {found.size} bytes, and should have {base + end}"
        )
    metadata = metadata or {}
    is_in_memory = AS_IN_MEMORY.items() <= metadata.items() or _is_early_export(text, list(items))
    return Header(found, items, metadata, blocked, not is_in_memory)


def _nbytes(file: str, name: str, entry: _HeaderEntry) -> int:
    if entry.dtype not in _NAMES and entry.dtype not in _BITS:
        raise UnreadableError(f"{file}: {name!r} has the unsupported dtype {entry.dtype!r}")
    bits = _BITS.get(entry.dtype) or 8 * DTYPES[_NAMES[entry.dtype]][0]
    if not is_shape(entry.shape) or math.prod(entry.shape) * bits % 8:
        raise CheckpointError(f"{file} is corrupt: {name!r} has the shape {entry.shape[:8]}")
    return math.prod(entry.shape) * bits // 8


def _item(name: str, entry: _HeaderEntry) -> Item | None:
    if entry.dtype not in _BITS:
        return Item(name, _NAMES[entry.dtype], entry.shape)
    if entry.dtype != "F4" or entry.shape[-1] % 2:
        return None
    return Item(name, _NAMES[entry.dtype], (*entry.shape[:-1], entry.shape[-1] // 2))


def _is_early_export(text: bytes, items: Sequence[Item]) -> bool:
    """Whether a release that had no `AS_IN_MEMORY` wrote it, and so wrote it as in memory.

    Those padded the header to 64 bytes and kept the model's order. The safetensors package pads to
    8 bytes, and sorts the tensors of each dtype by name.
    """
    if not text.startswith(b'{"__metadata__":{"format":"pt"}') or (_LENGTH.size + len(text)) % 64:
        return False
    is_unsorted = any(a.dtype == b.dtype and a.name > b.name for a, b in itertools.pairwise(items))
    return is_unsorted or text.endswith(b" " * 8)


def widest_first(dtype: str) -> int:
    """A sort key for a file's items. In this order each is aligned with no padding."""
    return -DTYPES[dtype][0]


def header_of(items: Iterable[Item], metadata: Mapping[str, str] = {}, alignment: int = 8) -> bytes:
    entries: dict[str, object] = {METADATA: {"format": "pt", **metadata}}
    end = 0
    for item in items:
        itemsize, code = DTYPES[item.dtype]
        if item.name in entries:
            raise InvalidValueError(f"a safetensors file cannot take another {item.name!r}")
        shape = item.shape if code else (*item.shape, itemsize)
        if code == "F4":
            shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        entries[item.name] = _HeaderEntry(code or "U8", shape, (end, end + item.nbytes))
        end += item.nbytes
    text = msgspec.json.encode(entries)
    text += b" " * (-(_LENGTH.size + len(text)) % alignment)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidValueError(f"{len(entries) - 1} tensors are too many for a safetensors file")
    return _LENGTH.pack(len(text)) + text


def block_bytes(nbytes: int) -> int:
    """About a 64th of a box, so that reading a part of it reads little else."""
    return min(max(1 << (nbytes // 128).bit_length(), _MIN_BLOCK), _MAX_BLOCK)


@contextmanager
def writing(
    path: str, header: bytes, items: Sequence[Item], cap: int, with_checksums: bool = False
) -> Iterator[Writer]:
    """A new file, which is durable after a normal exit, and gone after an exception."""
    size = len(header) + sum(item.nbytes for item in items)
    with storage_of(path).create(path, size, cap) as write:
        writer = Writer(write, header, items if with_checksums else ())
        yield writer
        writer.flush()
        assert writer.written == size


class Writer:
    """Takes a file's data in pieces of any size. `checksums` has those of each finished item."""

    def __init__(self, write: Write, header: bytes, checked: Iterable[Item]) -> None:
        self.checksums: list[bytes] = []
        self._write, self._buffer = write, memoryview(bytearray(_WRITE_BYTES))
        self.written = self._filled = 0
        self._waiting: deque[int] = deque()
        self.write(memoryview(header))
        self._waiting += (item.nbytes for item in checked)
        self._done = 0  # bytes of the present item
        self._hash, self._digests = xxhash.xxh3_64(), bytearray()

    def write(self, data: memoryview) -> None:
        while data:
            room = _WRITE_BYTES - self._filled
            step, data = data[:room], data[room:]
            if len(step) == _WRITE_BYTES:
                self._write(step)
            else:
                self._buffer[self._filled : self._filled + len(step)] = step
                self._filled += len(step)
                if self._filled == _WRITE_BYTES:
                    self.flush()
            self.written += len(step)
            self._check(step)

    def flush(self) -> None:
        self._write(self._buffer[: self._filled])
        self._filled = 0

    def _check(self, data: memoryview) -> None:
        while data and self._waiting:
            nbytes = self._waiting[0]
            block = block_bytes(nbytes)
            count = min(len(data), nbytes - self._done, block - self._done % block)
            self._hash.update(data[:count])
            data, self._done = data[count:], self._done + count
            if self._done == nbytes or not self._done % block:
                self._digests += self._hash.digest()
                self._hash.reset()
            if self._done == nbytes:
                self.checksums.append(bytes(self._digests))
                self._waiting.popleft()
                self._done, self._digests = 0, bytearray()
