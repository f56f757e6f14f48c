"""`UnitBuffer`: the memory of a unit's unsharded parameters."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from anyshard.fsdp import native
from anyshard.geometry.box import Shape
from anyshard.runtime import devices, memory, torch_private

# Host memory that was let go during this pass. Filling it again is twice as fast as filling new
# pages. An accelerator's allocator does the same by itself.
_spares: deque[torch.Tensor] = deque(maxlen=2)


class BufferLayout(NamedTuple):
    places: list[tuple[torch.dtype, int, Shape, Shape]]  # each tensor's arguments for `view`
    starts: list[int]  # in bytes
    size: int  # a multiple of the widest element


class UnitBuffer:
    """One allocation that holds several tensors. `starts` has each one's offset in bytes.

    On an accelerator it takes its memory only when that is needed, which lowers the peak.
    """

    def __init__(self, layout: BufferLayout, device: torch.device) -> None:
        self._layout, self.starts = layout, layout.starts
        self.landing: native.Landing | None = None  # of a gather that has been launched
        self._tensors: list[torch.Tensor] | None = None
        self._typed: dict[torch.dtype, torch.Tensor] = {}  # views of all of it
        self._is_allocated = not devices.is_accelerator(device)
        with torch_private.inference_mode(False):
            spare = _take_spare(layout.size, device) if self._is_allocated else None
            size = layout.size * self._is_allocated
            self.bytes = memory.outside_the_heap(size, device) if spare is None else spare
        self.storage = self.bytes.untyped_storage()

    def allocated(self) -> torch.Tensor:
        """`bytes`, with its memory. Its storage stays the same object."""
        if not self._is_allocated:
            self.bytes.resize_(self._layout.size)
            self._is_allocated = True
        return self.bytes

    @property
    def tensors(self) -> list[torch.Tensor]:
        if self._tensors is None:
            with torch_private.inference_mode(False):
                self.allocated()
                self._tensors = [self.view(*place) for place in self._layout.places]
        return self._tensors

    def wait(self) -> None:
        """After this, the current stream may read the tensors."""
        landing, self.landing = self.landing, None
        if landing is not None:
            landing(native.Target(self.bytes, self.starts, self.tensors))

    def discard(self) -> None:
        """Frees what a gather that will not be waited for is using."""
        landing, self.landing = self.landing, None
        if landing is not None:
            landing(None)

    def view(
        self, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        """A tensor on this memory. Autograd treats it as a tensor of its own, not as a view."""
        if (typed := self._typed.get(dtype)) is None:
            typed = self._typed[dtype] = self.bytes.view(dtype)
        return torch_private.get_data(typed.as_strided(shape, strides, offset))

    def sums(self) -> torch.Tensor:
        """For each tensor, the sum of its bits taken as integers. The host does not wait."""
        with torch_private.outside_modes():
            words, ends = self.bytes.view(torch.int64), [*self.starts[1:], self._layout.size]
            spans = zip(self.starts, ends, strict=True)
            return torch.stack([words[start // 8 : end // 8].sum() for start, end in spans])

    def recycle(self) -> None:
        """Offers the memory for reuse, which happens only if nothing refers to it by then."""
        if self.bytes.is_cpu:
            _spares.append(self.bytes)


def _take_spare(nbytes: int, device: torch.device) -> torch.Tensor | None:
    """A spare of this size, if there is one. Frees those passed over, to keep the peak low."""
    with suppress(IndexError):
        while True:
            spare = _spares.pop()
            if (spare.numel(), spare.device) == (nbytes, device) and torch_private.is_sole_user(
                spare
            ):
                return spare
    return None


def free_spares() -> None:
    _spares.clear()
