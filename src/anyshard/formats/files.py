"""Reads the bytes of a checkpoint's files, and checks them. Every error names the file."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import xxhash
from zlib_ng import zlib_ng

from anyshard.errors import OUT_OF_FILES, CheckpointError, NewerFormatError
from anyshard.formats.storage import is_url, open_file
from anyshard.formats.storage.base import File
from anyshard.formats.storage.read_ahead import REQUESTS, ReadAhead, Span
from anyshard.formats.stored import CHECKSUM_BYTES, Extent, Record, Stored, UnreadableError

STEP_BYTES = 1 << 20  # read or written at a time, so that hashing finds them in the cache
AHEAD_BYTES = 72 << 20
_OPEN_FILES = 64
_PADDING_BYTES = 4096  # of a zip record that nobody wants, which are read for the sake of its CRC


@dataclass
class _Runs:
    """The stretches of a zip record that have been read."""

    unread: int  # bytes
    by_stop: dict[int, tuple[int, int]] = field(default_factory=dict)  # each one's start and CRC


class Files:
    """The open files of a checkpoint. Not collective.

    Args:
        cap: on the bytes that are fetched ahead from an object store.
    """

    def __init__(self, stored: Stored, cap: int = AHEAD_BYTES) -> None:
        self._expected, self._cap, self.is_remote = stored.files, cap, is_url(stored.location)
        self._opener = stored.opener or (lambda file: open_file(file, stored.files[file]))
        self._open: dict[str, File] = {}
        self._ahead: ReadAhead | None = None
        self._edge: tuple[tuple[str, int], memoryview] | None = None  # the last block read in part
        self._partly_read: dict[tuple[str, Record], _Runs] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def open(self, file: str) -> File:
        if file not in self._open:
            if len(self._open) >= _OPEN_FILES:
                self._open.pop(next(iter(self._open))).close()
            self._open[file] = self._opener(file)
        return self._open[file]

    def check(self, files: Iterable[str], header_bytes: float = float("inf")) -> None:
        """Raises if a file is missing or has the wrong size. It checks so many bytes of headers.

        A load needs no header of ours, which is there for other programs.
        """
        headers: dict[str, tuple[int, str] | None] = {}
        for file in files:
            header = self._expected[file].header
            header_bytes -= header[0] if header else 0
            headers[file] = header if header_bytes >= 0 else None
        with ThreadPoolExecutor(REQUESTS, "anyshard-read") as pool:
            list((pool.map if self.is_remote else map)(self._check, headers, headers.values()))

    def _check(self, path: str, header: tuple[int, str] | None) -> None:
        with open_file(path) as file:
            file.require(self._expected[path], file.about)
            if header and xxhash.xxh3_64_hexdigest(file.read(0, header[0])) != header[1]:
                raise CheckpointError(f"{path} is corrupt: its header fails its checksum")

    @contextmanager
    def expecting(self, spans: Iterable[Span]) -> Iterator[None]:
        """For a block that reads these bytes in the order of their files and positions."""
        if not self.is_remote:
            yield
            return
        self._ahead = ReadAhead(self._fetch, spans, self._cap)
        try:
            yield
        finally:
            self._ahead.close()
            self._ahead = None

    def _fetch(self, span: Span) -> memoryview:
        with open_file(span.file, self._expected[span.file]) as file:
            return file.read(span.start, span.stop - span.start)

    def _fill(self, file: str, start: int, out: memoryview) -> None:
        if self._ahead is None:
            self.open(file).read_into(start, out)
        else:
            self._ahead.read_into(file, start, out)

    def read(self, extent: Extent, position: int, out: memoryview) -> None:
        """Fills `out` with the extent's bytes from `position` on."""
        block, stop = extent.block, position + len(out)
        if not block and (len(out) <= STEP_BYTES or extent.record is None):
            self._fill(extent.file, extent.start + position, out)
            self._follow(extent, extent.start + position, out)
            return
        while position < stop:
            rest, skipped = out[position - stop :], position % (block or 1)
            count = min(len(rest), max(STEP_BYTES, block))
            if not block:
                self.read(extent, position, rest[:count])
            elif not skipped and (count >= block or stop == extent.nbytes):
                if position + count < extent.nbytes:
                    count -= count % block
                self._fill(extent.file, extent.start + position, rest[:count])
                check_blocks(extent, position, rest[:count])
            else:
                edge = self._whole_block(extent, position - skipped)[skipped:]
                count = min(len(rest), len(edge))
                rest[:count] = edge[:count]
            position += count

    def _whole_block(self, extent: Extent, position: int) -> memoryview:
        place = extent.file, extent.start + position
        if self._edge is None or self._edge[0] != place:
            data = memoryview(bytearray(min(extent.block, extent.nbytes - position)))
            self._fill(*place, data)
            check_blocks(extent, position, data)
            self._edge = place, data
        return self._edge[1]

    def _follow(self, extent: Extent, start: int, data: memoryview) -> None:
        """Checks a zip record's CRC once nearly all of it has been read, in whatever order."""
        if (record := extent.record) is None or not record.crc:
            return
        if len(data) == record.nbytes:
            check_crc(extent.file, record, zlib_ng.crc32(data))
            return
        runs = self._partly_read.setdefault((extent.file, record), _Runs(record.nbytes))
        if runs.unread > 0:
            first, crc = runs.by_stop.pop(start, (start, 0))
            runs.by_stop[start + len(data)] = first, zlib_ng.crc32(data, crc)
            runs.unread -= len(data)
            if runs.unread <= _PADDING_BYTES:
                runs.unread = 0
                check_crc(extent.file, record, self._whole_crc(extent.file, record, runs))

    def _whole_crc(self, file: str, record: Record, runs: _Runs) -> int:
        """Reads what lies between the runs."""
        at, crc, end = record.start, 0, record.start + record.nbytes
        known = sorted((first, stop, part) for stop, (first, part) in runs.by_stop.items())
        for first, stop, part in [*known, (end, end, 0)]:
            if first >= at:
                for gap in range(at, first, STEP_BYTES):
                    crc = zlib_ng.crc32(
                        self.open(file).read(gap, min(first - gap, STEP_BYTES)), crc
                    )
                at, crc = stop, zlib_ng.crc32_combine(crc, part, stop - first)
        return crc

    def scan(self, extent: Extent) -> Iterator[memoryview]:
        """All that the extent's checksums cover. Each piece lasts until the next is asked for."""
        if extent.record is not None:
            extent = extent._replace(start=extent.record.start, nbytes=extent.record.nbytes)
        step = max(STEP_BYTES, extent.block)
        buffer = memoryview(bytearray(min(step - step % (extent.block or 1), extent.nbytes) or 1))
        with self.expecting([span_of(extent, 0, extent.nbytes)]):
            for position in range(0, extent.nbytes, len(buffer)):
                self.read(extent, position, out := buffer[: extent.nbytes - position])
                yield out


def span_of(extent: Extent, start: int, stop: int) -> Span:
    """What must be read for these bytes of an extent: the whole of their checksum blocks."""
    block = extent.block or 1
    start, stop = start - start % block, min(stop + -stop % block, extent.nbytes)
    return Span(extent.file, extent.start + start, extent.start + stop)


def check_blocks(extent: Extent, position: int, data: memoryview) -> None:
    """Checks whole blocks, which lie from `position` on in the extent."""
    for at in range(0, len(data), extent.block):
        index = (position + at) // extent.block * CHECKSUM_BYTES
        block = data[at : at + extent.block]
        if xxhash.xxh3_64_digest(block) != extent.checksums[index : index + CHECKSUM_BYTES]:
            first = extent.start + position + at
            raise CheckpointError(
                f"{extent.file} is corrupt: bytes {first} to {first + len(block)} fail their "
                "checksum"
            )


def check_crc(file: str, record: Record, found: int) -> None:
    if record.crc and found != record.crc:
        stop = record.start + record.nbytes
        raise CheckpointError(f"{file} is corrupt: bytes {record.start} to {stop} fail their CRC")


def verify(stored: Stored, advance: Callable[[int], object]) -> tuple[list[str], bool]:
    """Reads every byte of a checkpoint, against whatever checksums its format has.

    Returns the problems, and whether all of its tensors have checksums.
    """
    problems, has_checksums, broken, seen = [], True, set(), set()
    with Files(stored) as files:
        for file in stored.files:
            try:
                files.check([file])
            except CheckpointError as error:
                problems.append(as_damage(error))
                broken.add(file)
        for key, tensor in stored.tensors.items():
            for box in tensor.boxes:
                try:
                    if box.file in broken:
                        continue
                    extent = box.extent
                    has_checksums &= bool(extent.block or (extent.record and extent.record.crc))
                    if (place := (extent.file, (extent.record or extent).start)) not in seen:
                        seen.add(place)
                        for piece in files.scan(extent):
                            advance(len(piece))
                except CheckpointError as error:
                    problems.append(f"{as_damage(error)}, in {key!r}")
    return problems, has_checksums


def as_damage(error: CheckpointError) -> str:
    """Describes the error as damage to the checkpoint.

    Other errors, such as a lost link, are raised.
    """
    is_sound = isinstance(error, UnreadableError | NewerFormatError)
    if is_sound or error.errno in (*OUT_OF_FILES, errno.EACCES, errno.ECOMM):
        raise error
    return str(error)
