"""Opens a checkpoint's files, and reads and checks their bytes. Every error names the file."""

from __future__ import annotations

import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Self

import xxhash

from anyshard.errors import (
    OUT_OF_FILES,
    AnyshardError,
    CheckpointError,
    MissingFileError,
    explained,
)
from anyshard.formats.stored import Extent, Record, Stored, StoredFile

CHECKSUM_BYTES = 8
STEP_BYTES = 1 << 20  # read or written at a time, so that hashing finds them in the cache
_OPEN_FILES = 64


@contextmanager
def naming(file: str, action: str = "read") -> Iterator[None]:
    """Turns an OSError into a CheckpointError that names `file`."""
    try:
        yield
    except AnyshardError:
        raise
    except OSError as error:
        if isinstance(error, FileNotFoundError) and action == "read":
            failure: CheckpointError = MissingFileError(f"{file} is missing")
        else:
            failure = CheckpointError(f"cannot {action} {file}: {error.strerror or error}")
        failure.errno = error.errno
        raise explained(failure) from error


def open_file(file: str) -> BinaryIO:
    """Opens a regular file, unbuffered. A pipe or a device could keep us waiting for ever."""
    with naming(file):
        fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise CheckpointError(f"{file} is not a regular file")
        os.set_blocking(fd, True)
        return open(fd, "rb", buffering=0)


def describe(stream: BinaryIO) -> StoredFile:
    status = os.fstat(stream.fileno())
    return StoredFile(status.st_size, status.st_mtime_ns)


def read_whole(file: str, limit: int) -> bytes:
    with open_file(file) as stream, naming(file):
        if (size := describe(stream).size) > limit:
            raise CheckpointError(f"{file} has {size} bytes, and the limit is {limit}")
        return stream.read()


def remove(file: str) -> None:
    """Deletes a file if it can. What stays is cleared by a later save."""
    with suppress(OSError):
        os.unlink(file)


def inside(folder: str, name: object, listed_in: str) -> str:
    """The path of a file that another names, which must not lead out of the folder."""
    if not isinstance(name, str) or "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise CheckpointError(f"{listed_in} names {name!r}, which is not a file inside its folder")
    return os.path.join(folder, name)


class Files:
    """The open files of a checkpoint. Not collective."""

    def __init__(self, stored: Stored) -> None:
        self._expected = stored.files
        self._streams: dict[str, BinaryIO] = {}
        self._edge: tuple[tuple[str, int], memoryview] | None = None  # the last block read in part
        self._running = "", 0, 0  # a file, how far a record of it has been read, and its CRC

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._streams:
            self._streams.popitem()[1].close()

    def open(self, file: str) -> int:
        """Its descriptor, once its size and header are known to be right."""
        if file not in self._streams:
            if len(self._streams) >= _OPEN_FILES:
                self._streams.pop(next(iter(self._streams))).close()
            self._streams[file] = open_file(file)
            try:
                self._check(file, self._expected[file], describe(self._streams[file]))
            except BaseException:
                self._streams.pop(file).close()
                raise
        return self._streams[file].fileno()

    def _check(self, file: str, expected: StoredFile, found: StoredFile) -> None:
        if expected.modified not in (None, found.modified):
            raise CheckpointError(f"{file} changed while it was being read")
        if found.size != expected.size:
            fault = "truncated" if found.size < expected.size else "corrupt"
            raise CheckpointError(
                f"{file} is {fault}: it has {found.size} bytes, and should have {expected.size}"
            )
        if expected.header is not None:
            self._fill(file, 0, header := memoryview(bytearray(expected.header[0])))
            if xxhash.xxh3_64_hexdigest(header) != expected.header[1]:
                raise CheckpointError(f"{file} is corrupt: its header fails its checksum")

    def read(self, extent: Extent, position: int, out: memoryview) -> None:
        """Fills `out` with the extent's bytes from `position` on."""
        block, stop = extent.block, position + len(out)
        while position < stop:
            rest, skipped = out[position - stop :], position % (block or 1)
            count = min(len(rest), max(STEP_BYTES, block))
            if not block:
                self._fill(extent.file, extent.start + position, rest[:count])
                self._follow(extent, extent.start + position, rest[:count])
            elif not skipped and (count >= block or stop == extent.nbytes):
                if position + count < extent.nbytes:
                    count -= count % block
                self._blocks(extent, position, rest[:count])
            else:
                edge = self._whole_block(extent, position - skipped)[skipped:]
                count = min(len(rest), len(edge))
                rest[:count] = edge[:count]
            position += count

    def _whole_block(self, extent: Extent, position: int) -> memoryview:
        place = extent.file, extent.start + position
        if self._edge is None or self._edge[0] != place:
            data = memoryview(bytearray(min(extent.block, extent.nbytes - position)))
            self._blocks(extent, position, data)
            self._edge = place, data
        return self._edge[1]

    def _blocks(self, extent: Extent, position: int, out: memoryview) -> None:
        self._fill(extent.file, extent.start + position, out)
        for at in range(0, len(out), extent.block):
            index = (position + at) // extent.block * CHECKSUM_BYTES
            data = out[at : at + extent.block]
            if xxhash.xxh3_64_digest(data) != extent.checksums[index : index + CHECKSUM_BYTES]:
                first = extent.start + position + at
                raise CheckpointError(
                    f"{extent.file} is corrupt: bytes {first} to {first + len(data)} fail their "
                    "checksum"
                )

    def _follow(self, extent: Extent, start: int, data: memoryview) -> None:
        """A zip record has one CRC, which is checked if the record is read from end to end."""
        if (record := extent.record) is None or not record.crc:
            return
        if start == record.start:
            self._running = extent.file, start, 0
        if self._running[:2] == (extent.file, start):
            self._running = extent.file, start + len(data), zlib.crc32(data, self._running[2])
            if start + len(data) == record.start + record.nbytes:
                check_crc(extent.file, record, self._running[2])

    def _fill(self, file: str, start: int, out: memoryview) -> None:
        fd = self.open(file)
        with naming(file):
            while out:
                if not (count := os.preadv(fd, [out], start)):
                    raise CheckpointError(f"{file} is truncated: it ends before byte {start + 1}")
                out, start = out[count:], start + count

    def scan(self, extent: Extent) -> Iterator[int]:
        """Reads all that the extent's checksums cover, yielding the size of each step."""
        if extent.record is not None:
            extent = extent._replace(start=extent.record.start, nbytes=extent.record.nbytes)
        buffer = memoryview(bytearray(min(max(STEP_BYTES, extent.block), extent.nbytes) or 1))
        for position in range(0, extent.nbytes, len(buffer)):
            self.read(extent, position, out := buffer[: extent.nbytes - position])
            yield len(out)


def check_crc(file: str, record: Record, found: int) -> None:
    if record.crc and found != record.crc:
        stop = record.start + record.nbytes
        raise CheckpointError(f"{file} is corrupt: bytes {record.start} to {stop} fail their CRC")


def verify(stored: Stored, advance: Callable[[int], object]) -> tuple[list[str], bool]:
    """Reads every byte of a checkpoint, against whatever checksums its format has.

    Returns the faults, and whether every tensor has checksums. `advance` is told the bytes read.
    """
    problems, broken, has_checksums = [], set(), True
    seen: set[tuple[str, int]] = set()
    with Files(stored) as files:
        for file in stored.files:
            try:
                files.open(file)
            except CheckpointError as error:
                problems.append(as_damage(error))
                broken.add(file)
        for key, tensor in stored.tensors.items():
            for box in tensor.boxes:
                try:
                    extent = box.extent
                    has_checksums &= bool(extent.block or (extent.record and extent.record.crc))
                    place = extent.file, (extent.record or extent).start
                    if extent.file not in broken and place not in seen:
                        seen.add(place)
                        for count in files.scan(extent):
                            advance(count)
                except CheckpointError as error:
                    problems.append(f"{as_damage(error)}, in {key!r}")
    return problems, has_checksums


def as_damage(error: CheckpointError) -> str:
    """The error's text. A lack of file descriptors is no fault of the checkpoint, and is raised."""
    if error.errno in OUT_OF_FILES:
        raise error
    return str(error)
