"""Files on a disk, or on anything that is mounted like one."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import re
import signal
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from anyshard.errors import CheckpointError
from anyshard.formats.storage.base import File, Storage, Write, naming
from anyshard.formats.stored import StoredFile

_HUB_BLOB = re.compile(r"/models--[^/]+/blobs/([0-9a-f]{64})$")
_MADV_POPULATE_READ = 22
_WRITEBACK_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
if _sync_file_range is not None:
    _sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


class DiskFile(File):
    """An open file on a disk."""

    def __init__(self, path: str) -> None:
        with naming(path):
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for ever
            self._status = os.fstat(self._fd)
            if not stat.S_ISREG(self._status.st_mode):
                self.close()
                raise CheckpointError(f"{path} is not a regular file")
            os.set_blocking(self._fd, True)
        super().__init__(path, StoredFile(self._status.st_size, self._status.st_mtime_ns))

    def close(self) -> None:
        os.close(self._fd)

    def read_into(self, start: int, out: memoryview) -> None:
        while out:
            try:
                count = os.preadv(self._fd, [out], start)
            except OSError:
                with naming(self.path):  # which would double the time of a small read
                    raise
            if not count:
                raise self.truncated(start)
            out, start = out[count:], start + count

    def identity(self) -> str:
        if blob := _HUB_BLOB.search(os.path.realpath(self.path)):  # named by its SHA-256
            return blob[1]
        status, system = self._status, os.fstatvfs(self._fd).f_fsid
        return repr((system, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    @contextmanager
    def mapped(self, start: int, stop: int) -> Iterator[memoryview | None]:
        """Some bytes of the file with no copy, or None if that would not be safe.

        Touching a mapped page that a truncation has removed kills the process. A lease makes
        whoever wants to write wait until the block ends.
        """
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored by default
            fcntl.fcntl(self._fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:  # it is another user's, is open for writing, or is on a network
            yield None
            return
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETOWN, 0)
            data, lead = None, start % mmap.ALLOCATIONGRANULARITY
            with suppress(OSError, ValueError):  # a plain read will say what is wrong
                pages = mmap.mmap(
                    self._fd, stop - start + lead, access=mmap.ACCESS_COPY, offset=start - lead
                )
                pages.madvise(_MADV_POPULATE_READ)
                data = memoryview(pages)[lead:]
            yield data
        finally:
            with suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)


class Disk(Storage):
    """A file system as a `Storage`."""

    def open(self, path: str, known: StoredFile | None = None) -> File:
        file = DiskFile(path)
        try:
            file.require(known or file.about, file.about)
        except BaseException:
            file.close()
            raise
        return file

    @contextmanager
    def create(self, path: str, size: int, cap: int) -> Iterator[Write]:
        with naming(path, "write"):
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        written = flushed = 0

        def write(data: memoryview) -> None:
            nonlocal written, flushed
            with naming(path, "write"):
                while data:
                    count = os.write(fd, data)
                    data, written = data[count:], written + count
            # Have the disk start on what is there, rather than on everything at the fsync.
            ready = written - written % _WRITEBACK_BYTES
            if _sync_file_range is not None and ready > flushed:
                _sync_file_range(fd, flushed, ready - flushed, _SYNC_FILE_RANGE_WRITE)
                flushed = ready

        try:
            try:
                yield write
                with naming(path, "write"):
                    os.fsync(fd)
            finally:
                with naming(path, "write"):
                    os.close(fd)
        except BaseException:
            self.remove([path])
            raise

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        with naming(path), suppress(FileNotFoundError, NotADirectoryError):
            return "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file"
        return None

    def names(self, folder: str) -> list[str]:
        with naming(folder), suppress(FileNotFoundError):
            return sorted(os.listdir(folder))
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for name in self.names(folder):
            with naming(path := os.path.join(folder, name)), suppress(FileNotFoundError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    found[name] = status.st_size
        return found

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(OSError):
                os.unlink(path)
