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
from contextlib import contextmanager

import torch

_HUGE_PAGE = 2 << 20
_LONGEST_PAUSE = 2.0
_pauses: list[float] = []  # when the collector's present pause began
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CDLL(None).madvise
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


class Segment:
    """Shared memory with no name: only a process that is handed `fd` can reach it.

    It is a memfd, so the size of /dev/shm doesn't limit it, and it goes with its last user.
    """

    def __init__(self, fd: int) -> None:
        """Maps a segment, and takes over its file descriptor."""
        self.fd = fd
        weakref.finalize(self, os.close, fd)
        memory = mmap.mmap(fd, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        memory.madvise(mmap.MADV_DONTFORK)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)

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
