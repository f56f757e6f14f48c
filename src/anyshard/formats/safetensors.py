"""Reads the headers of safetensors files, and writes such files as a stream.

The safetensors package wants whole tensors in memory, and doesn't say where their bytes lie.
"""

from __future__ import annotations

import ctypes
import math
import os
import struct
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from anyshard.errors import CheckpointError, InvalidValueError
from anyshard.formats.files import STEP_BYTES, describe, naming, open_file, remove
from anyshard.formats.stored import DTYPES, Extent, StoredFile, is_shape
from anyshard.geometry.box import Shape

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"

_LENGTH = struct.Struct("<Q")
_NAMES = {code: name for name, (_, code) in DTYPES.items() if code}
_MIN_BLOCK, _MAX_BLOCK = 64 << 10, 1 << 20
_WRITEBACK_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
if _sync_file_range is not None:
    _sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class Item(NamedTuple):
    """One tensor of a file."""

    name: str
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][0]


class Header(NamedTuple):
    file: StoredFile
    items: dict[Item, Extent]
    metadata: dict[str, str]


def read_header(file: str) -> Header:
    with open_file(file) as stream, naming(file):
        found, lead = describe(stream), stream.read(_LENGTH.size)
        (length,) = _LENGTH.unpack(lead.ljust(_LENGTH.size, b"\0"))
        if length > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"{file} is corrupt, or not a safetensors file: it claims a header of {length} "
                f"bytes, and the limit is {MAX_HEADER_BYTES}"
            )
        if (base := _LENGTH.size + length) > found.size:
            raise CheckpointError(f"{file} is truncated: it ends within its header")
        text = stream.read(length)
    try:
        raw = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(raw.pop(METADATA, b"null"), type=dict[str, str] | None)
        entries = {name: msgspec.json.decode(data, type=_HeaderEntry) for name, data in raw.items()}
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is corrupt: its header cannot be read ({error})") from None
    items = {_item(file, name, entry): entry.data_offsets for name, entry in entries.items()}
    end = 0
    for item, offsets in sorted(items.items(), key=lambda pair: pair[1]):
        if offsets != (end, end + item.nbytes):
            raise CheckpointError(
                f"{file} is corrupt: {item.name!r} should take bytes {end} to "
                f"{end + item.nbytes} of the data, but claims {offsets[0]} to {offsets[1]}"
            )
        end = offsets[1]
    if base + end != found.size:
        fault = "truncated" if found.size < base + end else "corrupt"
        raise CheckpointError(
            f"{file} is {fault}: it has {found.size} bytes, and should have {base + end}"
        )
    extents = {i: Extent.dense(file, base + at[0], i.shape, i.dtype) for i, at in items.items()}
    return Header(found, extents, metadata or {})


def _item(file: str, name: str, entry: _HeaderEntry) -> Item:
    if entry.dtype not in _NAMES:
        raise CheckpointError(f"{file}: {name!r} has the unsupported dtype {entry.dtype!r}")
    if not is_shape(entry.shape):
        raise CheckpointError(f"{file} is corrupt: {name!r} has the shape {entry.shape[:8]}")
    return Item(name, _NAMES[entry.dtype], entry.shape)


def widest_first(dtype: str) -> int:
    """A sort key for a file's items. In this order each is aligned with no padding."""
    return -DTYPES[dtype][0]


def _header(items: Iterable[Item]) -> bytes:
    entries: dict[str, object] = {METADATA: {"format": "pt"}}
    end = 0
    for item in items:
        itemsize, code = DTYPES[item.dtype]
        if item.name in entries:
            raise InvalidValueError(f"a safetensors file cannot take another {item.name!r}")
        shape = item.shape if code else (*item.shape, itemsize)
        entries[item.name] = _HeaderEntry(code or "U8", shape, (end, end + item.nbytes))
        end += item.nbytes
    text = msgspec.json.encode(entries)
    text += b" " * (-(_LENGTH.size + len(text)) % 64)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidValueError(f"{len(entries) - 1} tensors are too many for a safetensors file")
    return _LENGTH.pack(len(text)) + text


def block_bytes(nbytes: int) -> int:
    """About a 64th of a box, so that reading a part of it reads little else."""
    return min(max(1 << (nbytes // 128).bit_length(), _MIN_BLOCK), _MAX_BLOCK)


class Writer:
    """A new file, which takes the bytes of its items in order and in pieces of any size.

    Used as a context, it is on disk after a normal exit, and gone after an exception. Then
    `extents` has each item's place and checksums, and `file` describes the whole.
    """

    def __init__(self, path: str, items: Sequence[Item]) -> None:
        header = _header(items)
        self.path = path
        self.extents: list[Extent] = []
        self.file = StoredFile(
            len(header) + sum(item.nbytes for item in items),
            header=(len(header), xxhash.xxh3_64_hexdigest(header)),
        )
        self._header, self._waiting = header, deque(items)
        self._start = self._written = self._flushed = 0  # positions in the file
        self._done = 0  # bytes of the present item
        self._hash, self._checksums = xxhash.xxh3_64(), bytearray()
        self._small = bytearray()

    def __enter__(self) -> Writer:
        with naming(self.path, "write"):
            self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._small += self._header
        self._start = len(self._header)
        self._finish_items()
        return self

    def write(self, data: memoryview) -> None:
        while data:
            nbytes = self._waiting[0].nbytes
            block = block_bytes(nbytes)
            step, data = data[: (n := min(nbytes - self._done, STEP_BYTES))], data[n:]
            self._append(step)
            while step:
                part, step = step[: (n := block - self._done % block)], step[n:]
                self._hash.update(part)
                self._done += len(part)
                if self._done == nbytes or not self._done % block:
                    self._checksums += self._hash.digest()
                    self._hash.reset()
            self._finish_items()

    def _finish_items(self) -> None:
        while self._waiting and self._done == self._waiting[0].nbytes:
            item = self._waiting.popleft()
            extent = Extent.dense(self.path, self._start, item.shape, item.dtype)
            sums = bytes(self._checksums)
            self.extents.append(extent._replace(block=block_bytes(self._done), checksums=sums))
            self._start += self._done
            self._done, self._checksums = 0, bytearray()

    def _append(self, data: memoryview) -> None:
        is_small = len(data) < _MIN_BLOCK
        if is_small:
            self._small += data
        if not is_small or len(self._small) >= STEP_BYTES:
            self._put(memoryview(self._small))
            self._small = bytearray()
        if not is_small:
            self._put(data)

    def _put(self, data: memoryview) -> None:
        with naming(self.path, "write"):
            while data:
                count = os.write(self._fd, data)
                data, self._written = data[count:], self._written + count
        # Have the disk start on what is there, rather than on everything at the fsync.
        ready = self._written - self._written % _WRITEBACK_BYTES
        if _sync_file_range is not None and ready > self._flushed:
            _sync_file_range(self._fd, self._flushed, ready - self._flushed, _SYNC_FILE_RANGE_WRITE)
            self._flushed = ready

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_whole = False
        try:
            with naming(self.path, "write"):
                try:
                    if kind is None:
                        assert not self._waiting
                        self._put(memoryview(self._small))
                        os.fsync(self._fd)
                finally:
                    os.close(self._fd)
                is_whole = kind is None
        finally:
            if not is_whole:
                remove(self.path)
