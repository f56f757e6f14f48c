"""Host memory through which tensors of any strides and devices become plain bytes, and back."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from anyshard.geometry.box import Box, Shape
from anyshard.move.dtypes import as_bits
from anyshard.runtime import devices
from anyshard.runtime.memory import bytes_of, is_plain_memory

HOST_STAGING_BYTES = 2 << 20  # stays in the cache between its two copies
DEVICE_STAGING_BYTES = 32 << 20
_SLAB_BYTES, _MAX_SLAB_BYTES = 2 << 20, 128 << 20


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    as_bits(target).copy_(as_bits(source), non_blocking)


def typed(buffer: torch.Tensor, start: int, sizes: Shape, dtype: torch.dtype) -> torch.Tensor:
    """A view of a byte buffer from `start` on."""
    stop = start + Box.whole(sizes).numel * dtype.itemsize
    return buffer[start:stop].view(dtype).view(sizes)


def host_tensor(sizes: Shape, dtype: torch.dtype, partner: torch.device) -> torch.Tensor:
    """A CPU tensor for copies to and from `partner`. It is pinned if that is an accelerator."""
    pinned = devices.is_accelerator(partner) and partner.type != "mps"
    return torch.empty(sizes, dtype=dtype, device=devices.CPU, pin_memory=pinned)


class PinnedSlabs:
    """Pinned memory for many tensors' bytes, in allocations of one size.

    PyTorch rounds each pinned allocation up to a power of two, and keeps it for good. Given the
    bytes to expect in all, it takes larger slabs for more of them, which means fewer launches.
    """

    def __init__(self, expected: int = 0) -> None:
        self._size = min(max(1 << (expected // 64).bit_length(), _SLAB_BYTES), _MAX_SLAB_BYTES)
        self._room = torch.empty(0, dtype=torch.uint8, device=devices.CPU)  # of the last slab

    def start_download(self, view: torch.Tensor) -> list[torch.Tensor]:
        """Pieces that will hold the bytes of `view` in row-major order, when the stream is done."""
        dense = as_bits(view.detach()).resolve_conj().resolve_neg().contiguous()
        rest, pieces = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8), []
        while len(rest):
            if not len(self._room):
                self._room = host_tensor((self._size,), torch.uint8, view.device)
            count = min(len(rest), len(self._room))
            pieces.append(self._room[:count].copy_(rest[:count], non_blocking=True))
            self._room, rest = self._room[count:], rest[count:]
        return pieces


class HostBuffer:
    """A reusable host buffer of at most `cap` bytes."""

    def __init__(self, cap: int = DEVICE_STAGING_BYTES) -> None:
        self._cap = max(cap - cap % 16, 16)  # the widest element
        self._buffers: dict[bool, torch.Tensor] = {}

    def buffer(self, device: torch.device) -> torch.Tensor:
        if (far := devices.is_accelerator(device)) not in self._buffers:
            size = min(self._cap, DEVICE_STAGING_BYTES if far else HOST_STAGING_BYTES)
            self._buffers[far] = host_tensor((size,), torch.uint8, device)
        return self._buffers[far]

    def stream(self, view: torch.Tensor) -> Iterator[memoryview]:
        """The bytes of `view` in row-major order. Each piece lasts until the next is asked for."""
        if is_plain_memory(view):
            yield bytes_of(view)
            return
        buffer = self.buffer(view.device)
        for cell in Box.whole(view.shape).cut(len(buffer) // view.itemsize):
            copy(staged := typed(buffer, 0, cell.sizes, view.dtype), view[cell.slices])
            yield bytes_of(staged)
