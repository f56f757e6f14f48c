"""`Archive`: the tensors and plain values that one call of `torch.save` wrote."""

from __future__ import annotations

import functools
import io
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from zlib_ng import zlib_ng

from anyshard.errors import CheckpointError
from anyshard.formats import pickled_objects, pickles, tree
from anyshard.formats.files import STEP_BYTES, check_crc
from anyshard.formats.pickle_machine import DataObject
from anyshard.formats.pickled_objects import PickledDTensor
from anyshard.formats.storage import is_url, open_file
from anyshard.formats.storage.base import File
from anyshard.formats.stored import (
    DTYPES,
    Extent,
    OneBox,
    Path,
    Record,
    Stored,
    StoredFile,
    StoredTensor,
    UnreadableError,
    is_shape,
    key_of,
)
from anyshard.geometry import strided
from anyshard.geometry.box import Shape

ZIP_MAGIC, LEGACY_MAGIC = b"PK\3\4", (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


@contextmanager
def parsing(file: str) -> Iterator[None]:
    """Reports any error as damage to `file`, since archives and pickles raise every kind."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"[:300]
        raise CheckpointError(f"{file} is truncated or corrupt ({reason})") from None


class _FileSlice(io.RawIOBase):
    """Some bytes of a file, as a file."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("it is too short")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(self._size - self._at, 0)]
        self._file.read_into(self._start + self._at, room)
        self._at += len(room)
        return len(room)


def stream_of(file: File, start: int, size: int) -> io.BufferedReader[_FileSlice]:
    return io.BufferedReader(_FileSlice(file, start, size), 64 << 10 if is_url(file.path) else 2048)


class Archive:
    """What one call of `torch.save` wrote, from `start` on in a file."""

    def __init__(self, file: str, start: int, size: int, takes_namespaces: bool = False) -> None:
        self._file, self._start, self._size = file, start, size
        self._load = functools.partial(pickles.load, takes_namespaces=takes_namespaces)
        with open_file(file) as raw, parsing(file):
            stream = stream_of(raw, start, size)
            is_zip = stream.peek(4).startswith(ZIP_MAGIC)
            self.value, self._records = self._zip(stream) if is_zip else self._legacy(stream)

    @staticmethod
    def of_file(file: str, stored: Stored, takes_namespaces: bool = False) -> Archive:
        """All of a file, which it adds to those of `stored`."""
        return Archive(file, 0, note_file(stored, file).size, takes_namespaces)

    def _zip(self, stream: IO[bytes]) -> tuple[Any, dict[str, Record]]:
        records = {}
        for member in zipfile.ZipFile(stream).infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{member.filename} is compressed, which torch.save never does")
            stream.seek(member.header_offset + 26)
            start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
            name = member.filename.partition("/")[2]
            records[name] = Record(self._start + start, member.file_size, member.CRC)

        def read(name: str) -> bytes:
            if (record := records[name]).nbytes > pickles.MAX_PICKLE_BYTES:
                raise ValueError(f"{name} is above the limit of {pickles.MAX_PICKLE_BYTES} bytes")
            stream.seek(record.start - self._start)
            check_crc(self._file, record, zlib_ng.crc32(data := stream.read(record.nbytes)))
            return data

        if "byteorder" in records and read("byteorder") != b"little":
            raise ValueError("it is big-endian")
        value, storages = self._load(io.BytesIO(read("data.pkl")))
        return value, {key: records[f"data/{key}"] for key in storages}

    def _legacy(self, stream: IO[bytes]) -> tuple[Any, dict[str, Record]]:
        """Reads the format from before zip files: five pickles, then the storages."""
        if LEGACY_MAGIC not in stream.read(32):
            raise ValueError("torch.save did not write it")
        stream.seek(0)
        *_, (value, storages), (keys, _) = (self._load(stream) for _ in range(5))
        records, start = {}, self._start + stream.tell()
        for key in keys:
            nbytes = storages[key].numel * DTYPES[storages[key].dtype][0]
            records[key] = Record(start + 8, nbytes, 0)
            start += 8 + nbytes
        return value, records

    def extent(self, tensor: pickles.PickledTensor) -> Extent:
        record, itemsize = self._records[tensor.storage.key], DTYPES[tensor.dtype][0]
        start, nbytes = tensor.offset * itemsize, _span(tensor.shape, tensor.strides) * itemsize
        if start < 0:
            raise ValueError("a tensor starts before its data")
        start *= bool(nbytes)
        is_inside = self._start <= record.start <= self._start + self._size - record.nbytes
        if start + nbytes > record.nbytes or not is_inside:
            raise ValueError("a tensor reaches past the end of its data")
        return Extent(self._file, record.start + start, nbytes, tensor.strides, record=record)

    def bytes_of(self, tensor: pickles.PickledTensor, most: int = 64) -> bytes:
        """The first bytes of a tensor, such as all of a counter."""
        extent = self.extent(tensor)
        with open_file(self._file) as file:
            return bytes(file.read(extent.start, min(extent.nbytes, most)))

    def crc_of(self, tensor: pickles.PickledTensor, most: int | None = None) -> int:
        """The archive's own CRC of a tensor, or else that of its first `most` bytes, or of all."""
        extent, crc = self.extent(tensor), 0
        if extent.record and extent.record.crc and extent.record.nbytes == extent.nbytes:
            return extent.record.crc
        end = extent.start + min(extent.nbytes, most or extent.nbytes)
        with open_file(self._file) as file:
            for start in range(extent.start, end, STEP_BYTES):
                crc = zlib_ng.crc32(file.read(start, min(end - start, STEP_BYTES)), crc)
        return crc

    def add_to(self, stored: Stored, prefix: Path) -> None:
        self.add(stored, prefix, self.value)
        if "" in stored.blocked:
            raise UnreadableError(stored.blocked[""])

    def add(self, stored: Stored, prefix: Path, value: Any) -> None:
        """Adds a part of what the archive holds."""
        owners: dict[pickles.PickledTensor, str] = {}
        with parsing(self._file):
            for path, leaf in leaves_of(value, prefix):
                self.add_leaf(stored, path, leaf, owners)
            stored.versions |= tree.versions(value, prefix)

    def add_leaf(
        self, stored: Stored, path: Path, leaf: Any, owners: dict[pickles.PickledTensor, str]
    ) -> None:
        """`owners` has the key of each tensor that has been added, by which it finds ties."""
        if isinstance(leaf, tree.Plain):
            stored.values.append((path, leaf.encoded))
            return
        key = key_of(path)
        if isinstance(leaf, PickledDTensor) and leaf.local.shape == leaf.shape and leaf.is_summed:
            leaf = leaf.local
        if isinstance(leaf, pickles.BlockedObject):
            stored.blocked[key] = leaf.refusal(self._file)
            if pickles.is_tensor(leaf):
                stored.blocked_tensors[key] = key_of(path[:-1])
            return
        for name in leaf.attached:
            reason = f"it is a Python attribute of a tensor in {self._file}"
            stored.blocked[key_of((*path, name))] = reason
        boxes = OneBox(leaf.shape, self.extent(leaf))
        tensor = StoredTensor(path, leaf.shape, leaf.dtype, boxes, owners.setdefault(leaf, key))
        stored.add(key, tensor, self._file)


@functools.lru_cache(maxsize=256)
def _span(shape: Shape, strides: Shape) -> int:
    """The elements from a tensor's first to its last."""
    is_sound = is_shape(shape) and len(strides) == len(shape)
    if not is_sound or not all(is_shape([stride]) for stride in strides):
        raise ValueError(f"a tensor has the shape {shape[:8]}")
    return 0 if 0 in shape else strided.span(shape, strides)


def note_file(stored: Stored, file: str) -> StoredFile:
    """Adds a file to those of `stored`, unless it is there."""
    if file not in stored.files:
        with open_file(file) as opened:
            stored.files[file] = opened.about
    return stored.files[file]


def leaves_of(value: Any, prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The tensors, the blocked objects and the `Plain` values in what a pickle holds."""
    return tree.walk(_with_foreign_entries(value), _is_special, prefix)


def _with_foreign_entries(value: Any) -> Any:
    """`value`, where a container that would have a gap, or that no key can name, is blocked too."""
    if isinstance(value, pickles.PickledStorage):
        return pickles.BlockedObject("a bare storage")
    if isinstance(value, DataObject):
        return _with_foreign_entries(pickled_objects.as_value(value))
    if _has_an_object_as_key(value):
        return pickles.BlockedObject("a dict or a set with unusual keys")
    if not tree.holds(value, _is_odd, ()) and not isinstance(value, dict):
        return value
    if isinstance(value, dict):
        if all(type(key) in (str, int) for key in value):
            changed = {key: _with_foreign_entries(item) for key, item in value.items()}
            return value if all(changed[key] is value[key] for key in value) else changed
        is_plain = not tree.holds(value, lambda each: _is_odd(each) or _is_tensor(each), ())
        return value if is_plain else pickles.BlockedObject("a dict with unusual keys")
    if not isinstance(value, list | tuple):
        return value
    items = list(map(_with_foreign_entries, value))
    if tree.holds(items, _is_tensor, ()) or not tree.holds(items, _is_odd, ()):
        return type(value)(items)
    return next(leaf for _, leaf in tree.walk(items, _is_special) if _is_odd(leaf))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, pickles.PickledTensor | PickledDTensor)


def _is_odd(value: Any) -> bool:
    is_object = isinstance(value, pickles.BlockedObject | pickles.PickledStorage | DataObject)
    return is_object or _has_an_object_as_key(value)


def _has_an_object_as_key(value: Any) -> bool:
    """As a dict from NumPy's integers to labels has."""
    return isinstance(value, dict | set | frozenset) and any(
        type(key) is not str and tree.holds(key, _is_odd, ()) for key in value
    )


def _is_special(value: Any) -> bool:
    return isinstance(value, pickles.PickledTensor | pickles.BlockedObject)
