"""Memory for whole parameters."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from anyshard.fsdp import private

_HUGE_PAGE = 2 << 20

# Host memory that was let go during this pass. Filling it again is twice as fast as filling new
# pages. An accelerator's allocator does the same by itself.
_spares: deque[torch.Tensor] = deque(maxlen=2)


class Buffer(NamedTuple):
    """All of a unit's whole parameters, side by side."""

    bytes: torch.Tensor
    tensors: list[torch.Tensor]

    @staticmethod
    def allocate(nbytes: int, device: torch.device) -> Buffer:
        while _spares:
            try:
                spare = _spares.pop()
            except IndexError:  # the background thread took it
                break
            if (len(spare), spare.device) == (nbytes, device) and private.is_sole_user(spare):
                return Buffer(spare, [])
            del spare
        return Buffer(_new_bytes(nbytes, device), [])

    def view(
        self, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int] = ()
    ) -> torch.Tensor:
        """A tensor on this memory, which autograd does not know for a view."""
        tensor = torch.empty(0, dtype=dtype, device=self.bytes.device)
        return tensor.set_(self.bytes.untyped_storage(), offset, shape, strides)

    def recycle(self) -> None:
        """Offers the memory for reuse, which happens only if nothing refers to it by then."""
        if self.bytes.is_cpu:
            _spares.append(self.bytes)


def _new_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Large host buffers get huge pages of their own.

    In the heap they would make it grow and shrink at every step, and each activation that then
    landed on fresh pages would pay for their faults.
    """
    if device.type != "cpu" or nbytes < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    start = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return torch.frombuffer(pages, dtype=torch.uint8, offset=start, count=nbytes)


def free_spares() -> None:
    _spares.clear()
