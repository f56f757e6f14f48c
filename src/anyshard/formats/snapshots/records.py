"""The two records of a snapshot: its manifest, and the seal that lies beside each data file.

A checkpoint's manifest lists every file's checksum, which takes a message from each rank. A
snapshot is taken at every step, so here each file carries its own checksums in its seal.
"""

from __future__ import annotations

from typing import Any, TypeVar

import msgspec
import xxhash
from msgspec import Struct

from anyshard.errors import CheckpointError, NewerFormatError
from anyshard.formats.entries import Block, Count, Rank, State
from anyshard.formats.stored import CHECKSUM_BYTES

T = TypeVar("T")

VERSION = 1
MAX_RECORD_BYTES = 1 << 30

_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 256 << 10, 4 << 20


class Heading(Struct):
    """The part of a manifest that says which snapshot it is."""

    step: Count
    serial: int  # higher for each later snapshot of a run, whatever its step
    file_count: Count


class Manifest(Heading):
    """What all the ranks saved together. A tensor's `sharding` is an index into `shardings`."""

    ranks: list[Rank]  # of the group that took it
    shardings: list[Any]
    state: State


class Seal(Struct):
    """Says that a data file has been written in full, and for which snapshot."""

    serial: int
    size: Count
    block: Block  # the bytes under each checksum
    checksums: bytes
    own: State | None = None  # the `PerRank` state of the rank that wrote the file


def seal_of(data: memoryview, serial: int) -> Seal:
    """Hashes a file's bytes. The blocks are large, since each one means a turn at the GIL."""
    block = min(max(1 << (len(data) // 512).bit_length(), _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
    blocks = (data[start : start + block] for start in range(0, len(data), block))
    return Seal(serial, len(data), block, b"".join(map(xxhash.xxh3_64_digest, blocks)))


def encode(record: Manifest | Seal) -> bytes:
    """A checksum of the rest, a byte with the version, and then the record as JSON."""
    body = bytes([VERSION]) + msgspec.json.encode(record)
    return xxhash.xxh3_64_digest(body) + body


def decode(data: bytes, kind: type[T], file: str) -> T:
    checksum, body = data[:CHECKSUM_BYTES], memoryview(data)[CHECKSUM_BYTES:]
    if not body or xxhash.xxh3_64_digest(body) != checksum:
        raise CheckpointError(f"{file} is corrupt: it fails its checksum")
    if body[0] > VERSION:
        raise NewerFormatError(
            f"{file} has snapshot version {body[0]}, and this release reads up to version "
            f"{VERSION}; upgrade anyshard"
        )
    try:
        return msgspec.json.decode(body[1:], type=kind)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is corrupt: {error}") from None
