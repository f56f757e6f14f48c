"""Memory for a unit's whole parameters."""

from __future__ import annotations

import math
import mmap
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch

from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.runtime import torch_private

_ALIGNMENT = 256  # of a tensor in a buffer, as matrix kernels like it
_HUGE_PAGE = 2 << 20

# Host memory that was let go during this pass. Filling it again is twice as fast as filling new
# pages. An accelerator's allocator does the same by itself.
_spares: deque[torch.Tensor] = deque(maxlen=2)


class Buffer:
    """Tensors side by side. `starts` has each one's offset in bytes."""

    def __init__(self, kinds: Sequence[tuple[Shape, torch.dtype]], device: torch.device) -> None:
        self.starts, size = [], 0
        for shape, dtype in kinds:
            self.starts.append(size)
            size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        with torch.inference_mode(False):
            spare = _take_spare(size, device)
            self.bytes = _new_bytes(size, device) if spare is None else spare
            self.tensors = [
                self.view(dtype, start // dtype.itemsize, shape, row_major_strides(shape))
                for (shape, dtype), start in zip(kinds, self.starts, strict=True)
            ]

    def view(
        self, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        """A tensor on this memory, which autograd does not know for a view."""
        tensor = self.bytes.new_empty(0, dtype=dtype)
        return tensor.set_(self.bytes.untyped_storage(), offset, shape, strides)

    def recycle(self) -> None:
        """Offers the memory for reuse, which happens only if nothing refers to it by then."""
        if self.bytes.is_cpu:
            _spares.append(self.bytes)


def _take_spare(nbytes: int, device: torch.device) -> torch.Tensor | None:
    """Frees the spares that don't fit, so that they never add to the peak."""
    with suppress(IndexError):
        while True:
            spare = _spares.pop()
            if (len(spare), spare.device) == (nbytes, device) and torch_private.is_sole_user(spare):
                return spare
    return None


def free_spares() -> None:
    _spares.clear()


def _new_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Large host buffers get huge pages of their own.

    In the heap they would make it grow and shrink at every step, and each activation that then
    landed on fresh pages would pay for their faults.
    """
    if device.type != "cpu" or nbytes < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # a kernel without them
        pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return torch.frombuffer(pages, dtype=torch.uint8, offset=start, count=nbytes)
