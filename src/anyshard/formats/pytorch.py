"""Finds the tensors in `torch.save` files and in folders of torch.distributed.checkpoint (DCP)."""

from __future__ import annotations

import functools
import io
import math
import operator
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from anyshard.errors import CheckpointError
from anyshard.formats import pickles, tree
from anyshard.formats.files import check_crc
from anyshard.formats.storage import inside, is_url, open_file
from anyshard.formats.storage.base import File
from anyshard.formats.stored import (
    DTYPES,
    Extent,
    ListedBoxes,
    Path,
    Record,
    Stored,
    StoredBox,
    StoredTensor,
    UnreadableError,
    is_shape,
    key_of,
)
from anyshard.geometry.box import Box

DCP_METADATA = ".metadata"
ZIP_MAGIC, LEGACY_MAGIC = b"PK\3\4", (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


@contextmanager
def _parsing(file: str) -> Iterator[None]:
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


def _stream(file: File, start: int, size: int) -> io.BufferedReader[_FileSlice]:
    return io.BufferedReader(_FileSlice(file, start, size), 64 << 10 if is_url(file.path) else 2048)


class _Archive:
    """What one call of `torch.save` wrote, from `start` on in a file."""

    def __init__(self, file: str, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        with open_file(file) as raw, _parsing(file):
            stream = _stream(raw, start, size)
            is_zip = stream.peek(4).startswith(ZIP_MAGIC)
            self.value, self._records = self._zip(stream) if is_zip else self._legacy(stream)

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
            check_crc(self._file, record, zlib.crc32(data := stream.read(record.nbytes)))
            return data

        if "byteorder" in records and read("byteorder") != b"little":
            raise ValueError("it is big-endian")
        value, storages = pickles.load(io.BytesIO(read("data.pkl")))
        return value, {key: records[f"data/{key}"] for key in storages}

    def _legacy(self, stream: IO[bytes]) -> tuple[Any, dict[str, Record]]:
        """Reads the format from before zip files: five pickles, then the storages."""
        if LEGACY_MAGIC not in stream.read(32):
            raise ValueError("torch.save did not write it")
        stream.seek(0)
        *_, (value, storages), (keys, _) = (pickles.load(stream) for _ in range(5))
        records, start = {}, self._start + stream.tell()
        for key in keys:
            nbytes = storages[key].numel * DTYPES[storages[key].dtype][0]
            records[key] = Record(start + 8, nbytes, 0)
            start += 8 + nbytes
        return value, records

    def extent(self, tensor: pickles.PickledTensor) -> Extent:
        record, itemsize = self._records[tensor.storage.key], DTYPES[tensor.dtype][0]
        numbers = [tensor.offset, *tensor.strides]
        if not is_shape(tensor.shape) or not all(is_shape([number]) for number in numbers):
            raise ValueError(f"a tensor has the shape {tensor.shape[:8]}")
        last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True))
        start, nbytes = tensor.offset * itemsize, (last + 1) * itemsize
        if not math.prod(tensor.shape):
            start = nbytes = 0
        is_inside = self._start <= record.start <= self._start + self._size - record.nbytes
        if start + nbytes > record.nbytes or not is_inside:
            raise ValueError("a tensor reaches past the end of its data")
        return Extent(self._file, record.start + start, nbytes, tensor.strides, record=record)

    def add_to(self, stored: Stored, prefix: Path) -> None:
        owners: dict[pickles.PickledTensor, str] = {}
        with _parsing(self._file):
            for path, leaf in tree.walk(_with_foreign_entries(self.value), _is_special, prefix):
                if isinstance(leaf, tree.Plain):
                    stored.values.append((path, leaf.encoded))
                    continue
                key = key_of(path)
                if isinstance(leaf, pickles.BlockedObject):
                    stored.blocked[key] = leaf.refusal(self._file)
                    if pickles.is_tensor(leaf):
                        stored.blocked_tensors[key] = key_of(path[:-1])
                    continue
                for name in leaf.attached:
                    reason = f"it is a Python attribute of a tensor in {self._file}"
                    stored.blocked[key_of((*path, name))] = reason
                box = StoredBox.at(Box.whole(leaf.shape), self.extent(leaf))
                boxes = ListedBoxes([box] if box.box.numel else [])
                tensor = StoredTensor(
                    path, leaf.shape, leaf.dtype, boxes, owners.setdefault(leaf, key)
                )
                stored.add(key, tensor, self._file)
            stored.versions |= tree.versions(self.value, prefix)
        if "" in stored.blocked:
            raise UnreadableError(stored.blocked[""])


def _with_foreign_entries(value: Any) -> Any:
    """`value`, where a container that would have a gap, or that no key can name, is blocked too."""
    if isinstance(value, pickles.PickledStorage):
        return pickles.BlockedObject("a bare storage")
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
    if tree.holds(items, _is_tensor, ()):
        return type(value)(items)
    return next(leaf for _, leaf in tree.walk(items, _is_special) if _is_odd(leaf))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, pickles.PickledTensor)


def _is_odd(value: Any) -> bool:
    return isinstance(value, pickles.BlockedObject | pickles.PickledStorage)


def _is_special(value: Any) -> bool:
    return isinstance(value, pickles.PickledTensor | pickles.BlockedObject)


def read_file(file: str) -> Stored:
    is_published = os.path.basename(file).startswith("pytorch_model")
    stored = Stored(file, "torch.save", is_published=is_published)
    with open_file(file) as opened:
        stored.files[file] = opened.about
    _Archive(file, 0, stored.files[file].size).add_to(stored, ())
    return stored


def read_dcp(folder: str) -> Stored:
    stored, file = Stored(folder, "dcp"), os.path.join(folder, DCP_METADATA)
    with open_file(file) as raw, _parsing(file):
        top = pickles.load(_stream(raw, 0, raw.about.size), is_dcp=True)[0]
        if isinstance(top, pickles.BlockedObject):
            raise UnreadableError(top.refusal(file))
        metadata = top.state
        places = {
            (index.state["fqn"], pickles.sizes(index.state.get("offset") or ())): _place(
                info.state, stored, file
            )
            for index, info in metadata["storage_data"].items()
        }
        paths, lists = metadata.get("planner_data") or {}, set()
        for key, entry in metadata["state_dict_metadata"].items():
            path = tuple(paths.get(key, [key]))
            lists |= {path[:depth] for depth, step in enumerate(path) if isinstance(step, int)}
            if entry.name == "TensorStorageMetadata":
                stored.add(key_of(path), _dcp_tensor(key, path, entry.state, places), file)
            else:
                _Archive(*places[key, ()]).add_to(stored, path)
        stored.values += [(path, []) for path in sorted(lists, key=len)]
    return stored


def _place(info: dict[str, Any], stored: Stored, metadata: str) -> tuple[str, int, int]:
    file = inside(stored.location, info["relative_path"], metadata)
    if info.get("transform_descriptors"):
        raise UnreadableError(f"{file} was written through a DCP extension, such as compression")
    if file not in stored.files:
        with open_file(file) as opened:
            stored.files[file] = opened.about
    start, size = operator.index(info["offset"]), operator.index(info["length"])
    if min(start, size) < 0 or start + size > stored.files[file].size:
        raise CheckpointError(f"{file} is truncated: it ends before byte {start + size}")
    return file, start, size


def _dcp_tensor(
    key: str, path: Path, entry: dict[str, Any], places: dict[Any, tuple[str, int, int]]
) -> StoredTensor:
    properties = entry["properties"].state
    dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).data
    boxes = []
    for chunk in entry["chunks"]:
        box = Box(pickles.sizes(chunk.state["offsets"]), pickles.sizes(chunk.state["sizes"]))
        if 0 not in box.sizes:
            place = places[key, box.offsets]
            locate = functools.partial(_chunk_extent, place, box, dtype)
            boxes.append(StoredBox(box, place[0], functools.cache(locate)))
    if dtype not in DTYPES:
        raise ValueError(f"{key!r} has the dtype {dtype}")
    return StoredTensor(path, pickles.sizes(entry["size"]), dtype, ListedBoxes(boxes), key_of(path))


def _chunk_extent(place: tuple[str, int, int], box: Box, dtype: str) -> Extent:
    archive = _Archive(*place)
    with _parsing(place[0]):
        if (archive.value.shape, archive.value.dtype) != (box.sizes, dtype):
            raise ValueError(f"the chunk at byte {place[1]} is not what the metadata describes")
        return archive.extent(archive.value)
