"""`Recording`: what an object store has answered, so that nobody needs to ask it again.

Opening a hub-style folder reads the header of every shard. One rank does that, and the others open
the folder from its recording. They run the same code, so every format is covered.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Literal

import msgspec

from anyshard.formats.storage.base import File, Listing, Storage, Write
from anyshard.formats.stored import StoredFile

if TYPE_CHECKING:
    from anyshard.formats.storage.bucket import Bucket

_FIRST_BYTES = 128 << 10  # fetched at once, since most headers fit


class Recording(msgspec.Struct, array_like=True):
    """Listings by folder, and the bytes that were read of each file, by their start and count."""

    listings: dict[str, Listing] = {}
    reads: dict[str, dict[tuple[int, int], bytes]] = {}
    unlisted: dict[str, StoredFile] = {}  # the files that were opened, but are in no listing


class RecordedBucket(Storage):
    """Answers from a recording where it can. What it must ask the bucket, it adds."""

    def __init__(self, bucket: Bucket, recording: Recording, starts: dict[str, bytes]) -> None:
        """`starts` keeps the first bytes of files, which are more than others need to get."""
        self._bucket, self._recording, self._starts = bucket, recording, starts

    def listing(self, folder: str) -> Listing:
        if folder not in self._recording.listings:
            self._recording.listings[folder] = self._bucket.listing(folder)
        return self._recording.listings[folder]

    def _listed(self, path: str) -> StoredFile | None:
        folder, name = os.path.split(path)
        listing = self._recording.listings.get(folder)
        return None if listing is None else listing.files.get(name)

    def open(self, path: str, known: StoredFile | None = None) -> File:
        known = known or self._listed(path) or self._recording.unlisted.get(path)
        file = self._bucket.open(path, known)
        if known is None:
            self._recording.unlisted[path] = file.about
        return _RecordedFile(file, self._recording.reads.setdefault(path, {}), self._starts)

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        if self.names(path):
            return "folder"
        if path not in self._recording.unlisted and (kind := self._bucket.kind(path)) != "file":
            return kind
        self.open(path).close()
        if path.endswith(".json"):
            self.listing(os.path.dirname(path))  # for the shards of an index
        return "file"

    def exists(self, file: str) -> bool:
        if os.path.dirname(file) in self._recording.listings:
            return self._listed(file) is not None
        return self._bucket.exists(file)

    def names(self, folder: str) -> list[str]:
        return self.listing(folder).names()

    def sizes(self, folder: str) -> dict[str, int]:
        return self._bucket.sizes(folder)

    def create(self, path: str, size: int, cap: int) -> AbstractContextManager[Write]:
        return self._bucket.create(path, size, cap)

    def remove(self, paths: Iterable[str]) -> None:
        self._bucket.remove(paths)


class _RecordedFile(File):
    def __init__(
        self, file: File, reads: dict[tuple[int, int], bytes], starts: dict[str, bytes]
    ) -> None:
        super().__init__(file.path, file.about)
        self._file, self._reads, self._starts = file, reads, starts

    def close(self) -> None:
        self._file.close()

    def identity(self) -> str:
        return self._file.identity()

    def read(self, start: int, count: int) -> memoryview:
        if (start, count) not in self._reads:
            self._reads[start, count] = self._fetch(start, count)
        return memoryview(self._reads[start, count])

    def _fetch(self, start: int, count: int) -> bytes:
        first = min(_FIRST_BYTES, self.about.size)
        if start + count > first:
            return bytes(self._file.read(start, count))
        if self.path not in self._starts:
            self._starts[self.path] = bytes(self._file.read(0, first))
        return self._starts[self.path][start : start + count]

    def read_into(self, start: int, out: memoryview) -> None:
        out[:] = self.read(start, len(out))
