"""This process's host memory: new tensors that are quick to fill, and tensors as bytes."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from anyshard.geometry.layout import row_major_strides
from anyshard.runtime import (
    tensor_private,
)

_HUGE_PAGE = 2 << 20
_PARALLEL_BYTES = 256 << 10
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_MADV_POPULATE_WRITE = 23
madvise = ctypes.CDLL(None).madvise
madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, without the page faults that would take most of the time to fill it."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    prefer_huge_pages(tensor)
    return tensor


def outside_the_heap(nbytes: int, device: torch.device) -> torch.Tensor:
    """New bytes for a buffer that comes and goes. A large one on the host gets its own huge pages.

    In the heap it would make that grow and shrink, and each tensor that then landed on fresh pages
    would pay for their faults.
    """
    if device.type != "cpu" or nbytes < _HUGE_PAGE or _MADV_HUGEPAGE is None:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # a kernel without them
        pages.madvise(_MADV_HUGEPAGE, start, nbytes)
    return torch.frombuffer(pages, dtype=torch.uint8, offset=start, count=nbytes)


class Recycler:
    """Gives the memory of a large result to a later one of its size, once nothing refers to it.

    The kernel clears every new page, which takes half as long as the move that then fills it. Only
    a size that is asked for twice in a row is kept, and at most two results of it.
    """

    def __init__(self) -> None:
        self._nbytes = 0
        self._kept: list[torch.Tensor] = []

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, limit: int
    ) -> torch.Tensor:
        """As `empty`. It keeps no more than `limit` bytes."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < 2 * _HUGE_PAGE or device.type != "cpu":
            return empty(shape, dtype, device)
        is_repeated, self._nbytes = nbytes == self._nbytes, nbytes
        kept, self._kept = self._kept, []  # so that no other thread takes them
        if not is_repeated or nbytes > limit:
            return empty(shape, dtype, device)
        free = next((i for i, data in enumerate(kept) if _is_reusable(data, nbytes)), None)
        data = empty((nbytes,), torch.uint8, device) if free is None else kept.pop(free)
        tensor = torch.empty(0, dtype=dtype, device=device)
        tensor.set_(data.untyped_storage(), 0, shape, row_major_strides(shape))
        self._kept = [data, *kept][: min(limit // nbytes, 2)]
        return tensor


def is_unreferenced(tensor: torch.Tensor) -> bool:
    """Whether this tensor is the only way to its memory: no view has it, nor a storage object."""
    is_storage_held = sys.getrefcount(tensor.untyped_storage()) > _references_to_a_new_storage()
    return not is_storage_held and tensor_private.is_sole_user(tensor)


@cache
def _references_to_a_new_storage() -> int:
    tensor = torch.empty(1, device="cpu")
    return sys.getrefcount(tensor.untyped_storage())


def _is_reusable(data: torch.Tensor, nbytes: int) -> bool:
    if not is_unreferenced(data):
        return False
    storage = data.untyped_storage()
    return storage.nbytes() == nbytes and storage.resizable() and not storage.is_shared()


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Asks for huge pages under a new, contiguous tensor. The kernel is free to decline."""
    if _MADV_HUGEPAGE is not None and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        stop = tensor.data_ptr() + tensor.nbytes
        madvise(start, stop - start, _MADV_HUGEPAGE)
        # No huge page fits at the ends. One call maps their small pages faster than faults do.
        madvise(start, -start % _HUGE_PAGE, _MADV_POPULATE_WRITE)
        madvise(stop - stop % _HUGE_PAGE, stop % _HUGE_PAGE, _MADV_POPULATE_WRITE)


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


def array_at(address: int, shape: Sequence[int], dtype: Any, strides: Sequence[int]) -> Any:
    """A numpy array on host memory, which the caller must keep alive. The strides are in bytes."""
    return np.ndarray(shape, dtype, _Window.from_address(address), 0, strides)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's memory. `numpy()` would stop its storage from ever resizing."""
    if not (nbytes := tensor.nbytes):
        return memoryview(bytearray())
    window = _Window.from_address(tensor.data_ptr())
    window.owner = tensor
    return memoryview(window).cast("B")[:nbytes]
