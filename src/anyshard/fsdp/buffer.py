"""`UnitBuffer`: the memory of a unit's unsharded parameters."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch

from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.move.buckets import FinishGather, TensorSpec, WholeTensors
from anyshard.move.checksums import queued_checksum
from anyshard.runtime import devices, memory, operator_private, tensor_private

_ALIGNMENT = 256  # bytes, of a large tensor in a buffer, as matrix kernels like it


class BufferLayout(NamedTuple):
    """Where each of a unit's tensors lies in its buffer."""

    places: list[tuple[torch.dtype, int, Shape, Shape]]  # each tensor's arguments for `view`
    starts: list[int]  # in bytes
    size: int  # a multiple of the widest element

    @staticmethod
    def of(specs: Sequence[TensorSpec], shards: int) -> BufferLayout:
        """The layout of these tensors, which `shards` ranks split."""
        starts, size = [], 0
        for spec in specs:
            nbytes = spec.padded_numel * spec.dtype.itemsize
            alignment = _ALIGNMENT if nbytes > 16 * _ALIGNMENT else 16
            size += -size % alignment
            starts.append(size)
            size += nbytes
        places = [
            (spec.dtype, start // spec.dtype.itemsize, spec.shape, row_major_strides(spec.shape))
            for spec, start in zip(specs, starts, strict=True)
        ]
        size += -size % math.lcm(16, shards)  # so that post-forward shares are equal
        return BufferLayout(places, starts, size)


class ExtendedGather(NamedTuple):
    """What one gather's all-gather extensions have asked for. See `extensions.py`."""

    layout: BufferLayout
    owners: list[int]  # for each tensor of the layout, the index of its entry
    metadata: dict[int, Any]  # by the entry, for `fsdp_post_all_gather`


class SpareBuffers:
    """Host buffers that were released during this pass, kept so that later gathers can reuse them.

    That is twice as fast as filling new pages. An accelerator's allocator does the same by itself.
    """

    def __init__(self) -> None:
        self._spares: deque[torch.Tensor] = deque(maxlen=2)

    def offer(self, buffer: UnitBuffer) -> None:
        """Keeps a released buffer.

        It is reused only if nothing else refers to its memory by then.
        """
        if buffer.bytes.is_cpu and buffer.extended is None:
            self._spares.append(buffer.bytes)

    def take(self, nbytes: int) -> torch.Tensor | None:
        """A spare of this size, if there is one. Frees those passed over, to keep the peak low."""
        while True:
            try:
                spare = self._spares.pop()
            except IndexError:  # testing first would race with a background gather
                return None
            if spare.numel() == nbytes and memory.is_unreferenced(spare):
                return spare

    def clear(self) -> None:
        self._spares.clear()


def _memory_for(nbytes: int, device: torch.device, spares: SpareBuffers | None) -> torch.Tensor:
    """A spare, or else new bytes. With no `spares` it is empty, and is to be resized later."""
    if spares is not None and (spare := spares.take(nbytes)) is not None:
        return spare
    with operator_private.inference_mode(False):
        if spares is None:
            return torch.empty(0, dtype=torch.uint8, device=device)
        return memory.outside_the_heap(nbytes, device)


class UnitBuffer:
    """One allocation that holds several tensors. `starts` has each one's offset in bytes.

    On an accelerator it takes its memory only when that is needed, which lowers the peak. With no
    `layout`, it gets one from `extend`.
    """

    def __init__(
        self, layout: BufferLayout | None, device: torch.device, spares: SpareBuffers
    ) -> None:
        self._is_allocated = layout is not None and not devices.is_accelerator(device)
        layout = layout or BufferLayout([], [], 0)
        self._layout, self.starts = layout, layout.starts
        self.extended: ExtendedGather | None = None
        self.sources: Sequence[torch.Tensor] = ()  # this rank's shards, if known before the gather
        self.finish_gather: FinishGather | None = None  # of a gather that has been launched
        self._tensors: list[torch.Tensor] | None = None
        self._typed: dict[torch.dtype, torch.Tensor] = {}  # views of all of it
        self.bytes = _memory_for(layout.size, device, spares if self._is_allocated else None)
        self.storage = self.bytes.untyped_storage()

    def extend(self, extended: ExtendedGather) -> None:
        self.extended, self._layout, self.starts = extended, extended.layout, extended.layout.starts

    def allocated(self) -> torch.Tensor:
        """The buffer's bytes, with memory allocated if it had been freed.

        The storage object is the same.
        """
        if not self._is_allocated:
            self.bytes.resize_(self._layout.size)
            self._is_allocated = True
        return self.bytes

    @property
    def tensors(self) -> list[torch.Tensor]:
        if self._tensors is None:
            with operator_private.inference_mode(False):
                self.allocated()
                self._tensors = list(starmap(self.view, self._layout.places))
        return self._tensors

    def wait(self) -> None:
        """Waits for the gather, so that the current stream may read the tensors."""
        finish, self.finish_gather, self.sources = self.finish_gather, None, ()
        if finish is not None:
            finish(WholeTensors(self.bytes, self.starts, self.tensors))

    def discard(self) -> None:
        """Frees what a gather that will not be waited for is using."""
        finish, self.finish_gather = self.finish_gather, None
        if finish is not None:
            finish(None)

    def view(
        self, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        """A tensor on this memory. Autograd treats it as a tensor of its own, not as a view."""
        if (typed := self._typed.get(dtype)) is None:
            typed = self._typed[dtype] = self.bytes.view(dtype)
        return tensor_private.get_data(typed).as_strided_(shape, strides, offset)

    def checksums(self) -> torch.Tensor:
        """A checksum of each tensor. The host does not wait for an accelerator."""
        with operator_private.outside_modes():
            return torch.stack([queued_checksum(tensor) for tensor in self.tensors])
