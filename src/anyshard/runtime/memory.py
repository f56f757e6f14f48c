"""Host memory: new tensors on huge pages, and segments that two processes can share."""

from __future__ import annotations

import ctypes
import fcntl
import gc
import mmap
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from anyshard.runtime import settings, torch_private

_HUGE_PAGE = 2 << 20
_PARALLEL_BYTES = 256 << 10
_LONGEST_PAUSE = 2.0
_pauses: list[float] = []  # when the collector's present pause began
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_madvise = _libc.madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, without the page faults that would take most of the time to fill it."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    prefer_huge_pages(tensor)
    return tensor


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Asks for huge pages under a new, contiguous tensor. The kernel is free to decline."""
    if _MADV_HUGEPAGE is not None and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        stop = tensor.data_ptr() + tensor.nbytes
        _madvise(start, stop - start, _MADV_HUGEPAGE)
        # No huge page fits at the ends. One call maps their small pages faster than faults do.
        _madvise(start, -start % _HUGE_PAGE, _MADV_POPULATE_WRITE)
        _madvise(stop - stop % _HUGE_PAGE, stop % _HUGE_PAGE, _MADV_POPULATE_WRITE)


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are the bytes at its address, in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def host_address(buffer: torch.Tensor | bytearray) -> int:
    """Where a contiguous buffer starts, or 0 if that is not in host memory."""
    if isinstance(buffer, bytearray):
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    return buffer.data_ptr() if buffer.is_cpu else 0


def move_bytes(target: int, source: int, nbytes: int) -> bool:
    """Copies between two addresses; or returns False, if `copy_` would use several threads."""
    if is_faster := nbytes < _PARALLEL_BYTES or torch.get_num_threads() == 1:
        ctypes.memmove(target, source, nbytes)
    return is_faster


class _Window(ctypes.c_ubyte * (1 << 46)):  # type: ignore[misc]
    __slots__ = ("owner",)
    owner: torch.Tensor


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's memory. `numpy()` would stop its storage from ever resizing."""
    if not (nbytes := tensor.nbytes):
        return memoryview(bytearray())
    window = _Window.from_address(tensor.data_ptr())
    window.owner = tensor
    return memoryview(window).cast("B")[:nbytes]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Holds off Python's cycle collector, until the end or `limit_pause`.

    Thousands of short-lived objects set off full collections, which can cost more than the move.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    _pauses.append(time.monotonic())
    try:
        yield
    finally:
        _pauses.clear()
        gc.enable()


def limit_pause() -> None:
    """For long waits: other threads may be making garbage meanwhile."""
    if any(time.monotonic() > start + _LONGEST_PAUSE for start in _pauses[:1]):
        _pauses.clear()
        gc.enable()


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
    protection = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE * is_writable
    if (address := _libc.mmap(None, nbytes, protection, flags, fd, 0)) == -1:
        raise OSError(code := ctypes.get_errno(), f"can't map shared memory: {os.strerror(code)}")
    mapping = _Mapping.from_address(address)
    mapping.nbytes, mapping.pid = nbytes, os.getpid()
    _madvise(address, nbytes, mmap.MADV_DONTFORK)
    with torch.inference_mode(False):
        return torch.frombuffer(mapping, dtype=torch.uint8, count=nbytes)


_segment_fds: dict[int, int] = {}  # by the id of the storage


def shared_fd(storage: torch.UntypedStorage) -> int | None:
    """The file behind a CPU storage in shared memory, ours or PyTorch's. The storage owns it."""
    return _segment_fds.get(id(storage)) or torch_private.shared_fd(storage)


def shared_if_possible(nbytes: int) -> torch.Tensor:
    """New bytes that other ranks of this host can map, unless that is switched off or refused."""
    if nbytes and settings.transport() == "auto":
        with suppress(OSError, AttributeError):
            return Segment.create(nbytes).bytes
    return empty((nbytes,), torch.uint8, torch.device("cpu"))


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
        weakref.finalize(storage, lambda: os.close(_segment_fds.pop(key))).atexit = False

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
