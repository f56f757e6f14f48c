"""Shared memory: segments of our own, and the files behind PyTorch's `share_memory_()`."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import weakref
from contextlib import suppress
from typing import Any

import torch

from anyshard import settings
from anyshard.runtime import (
    ipc_private,
    memory,
)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class _Mapping(ctypes.c_ubyte * (1 << 46)):  # type: ignore[misc]
    """Unlike Python's `mmap`, it keeps no descriptor open."""

    __slots__ = ("nbytes", "pid")
    nbytes: int
    pid: int

    def __del__(self, unmap: Any = _libc.munmap, getpid: Any = os.getpid) -> None:
        if getpid() == self.pid:  # a forked child does not have it
            unmap(self, self.nbytes)


def map_file(fd: int, is_writable: bool) -> torch.Tensor:
    """The bytes of a file in shared memory. They stay valid when `fd` is closed."""
    nbytes = os.fstat(fd).st_size
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if is_writable else 0)
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if is_writable else 0)
    if (address := _libc.mmap(None, nbytes, protection, flags, fd, 0)) == -1:
        raise OSError(code := ctypes.get_errno(), f"can't map shared memory: {os.strerror(code)}")
    mapping = _Mapping.from_address(address)
    mapping.nbytes, mapping.pid = nbytes, os.getpid()
    memory.madvise(address, nbytes, mmap.MADV_DONTFORK)
    with torch.inference_mode(False):
        return torch.frombuffer(mapping, dtype=torch.uint8, count=nbytes)


_segment_fds: dict[int, int] = {}  # by the id of the storage


def shared_fd(storage: torch.UntypedStorage) -> int | None:
    """The file behind a CPU storage in shared memory, ours or PyTorch's. The storage owns it."""
    return _segment_fds.get(id(storage)) or ipc_private.shared_fd(storage)


def shared_if_possible(nbytes: int) -> torch.Tensor:
    """New bytes that other ranks of this host can map, unless that is switched off or refused."""
    if nbytes and settings.transport() == "auto":
        with suppress(OSError, AttributeError):
            return Segment.create(nbytes).bytes
    return memory.empty((nbytes,), torch.uint8, torch.device("cpu"))


def _segment_finalizer(key: int) -> None:
    os.close(_segment_fds.pop(key))


class Segment:
    """Shared memory with no name: only a process that is handed `fd` can reach it.

    It is a memfd, so the size of /dev/shm doesn't limit it, and it goes with its last user.
    """

    def __init__(self, fd: int) -> None:
        """Maps a segment. Its descriptor is closed when the last view of `bytes` has gone."""
        try:
            self.fd, self.bytes = fd, map_file(fd, is_writable=True)
        except BaseException:
            os.close(fd)
            raise
        _segment_fds[key := id(storage := self.bytes.untyped_storage())] = fd
        weakref.finalize(storage, _segment_finalizer, key).atexit = False

    @staticmethod
    def create(nbytes: int) -> Segment:
        fd = os.memfd_create("anyshard", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.fchmod(fd, 0o600)
            os.posix_fallocate(fd, 0, nbytes)  # a shortage is an error here, not a SIGBUS later
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        except BaseException:
            os.close(fd)
            raise
        return Segment(fd)

    @staticmethod
    def available() -> bool:
        try:
            Segment.create(mmap.PAGESIZE)
        except (OSError, AttributeError):  # forbidden, or not Linux
            return False
        return True
