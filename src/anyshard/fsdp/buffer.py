"""`UnitBuffer`: the memory of a unit's unsharded parameters."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch

from anyshard.fsdp import native
from anyshard.geometry.box import Shape
from anyshard.runtime import devices, memory, torch_private

# Host memory that was let go during this pass. Filling it again is twice as fast as filling new
# pages. An accelerator's allocator does the same by itself.
_spares: deque[torch.Tensor] = deque(maxlen=2)


class BufferLayout(NamedTuple):
    forms: list[tuple[torch.dtype, Shape, Shape]]  # each tensor's dtype, shape and strides
    starts: list[int]  # in bytes
    size: int


class UnitBuffer:
    """One allocation that holds several tensors. `starts` has each one's offset in bytes.

    On an accelerator it takes its memory only when that is needed, which lowers the peak.
    """

    def __init__(self, layout: BufferLayout, device: torch.device) -> None:
        self._layout, self.starts = layout, layout.starts
        self.landing: native.Landing | None = None  # of a gather that has been launched
        with torch.inference_mode(False):
            if devices.is_accelerator(device):
                self.bytes = torch.empty(0, dtype=torch.uint8, device=device)
            else:
                spare = _take_spare(layout.size, device)
                self.bytes = (
                    memory.outside_the_heap(layout.size, device) if spare is None else spare
                )

    def allocated(self) -> torch.Tensor:
        """`bytes`, with its memory. Its storage stays the same object."""
        if len(self.bytes) < self._layout.size:
            self.bytes.resize_(self._layout.size)
        return self.bytes

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            self.allocated()
            return [
                self.view(dtype, start // dtype.itemsize, shape, strides)
                for (dtype, shape, strides), start in zip(
                    self._layout.forms, self.starts, strict=True
                )
            ]

    def wait(self) -> None:
        """After this, the current stream may read the tensors."""
        landing, self.landing = self.landing, None
        if landing is not None:
            tensors = self.tensors
            with torch.no_grad():
                landing(native.Target(self.bytes, self.starts, tensors))

    def discard(self) -> None:
        """Frees what a gather that will not be waited for is using."""
        landing, self.landing = self.landing, None
        if landing is not None:
            landing(None)

    def view(
        self, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        """A tensor on this memory. Autograd treats it as a tensor of its own, not as a view."""
        tensor = self.bytes.new_empty(0, dtype=dtype)
        return tensor.set_(self.bytes.untyped_storage(), offset, shape, strides)

    def recycle(self) -> None:
        """Offers the memory for reuse, which happens only if nothing refers to it by then."""
        if self.bytes.is_cpu:
            _spares.append(self.bytes)


def _take_spare(nbytes: int, device: torch.device) -> torch.Tensor | None:
    """A spare of this size, if there is one. Frees those passed over, to keep the peak low."""
    with suppress(IndexError):
        while True:
            spare = _spares.pop()
            if (len(spare), spare.device) == (nbytes, device) and torch_private.is_sole_user(spare):
                return spare
    return None


def free_spares() -> None:
    _spares.clear()
