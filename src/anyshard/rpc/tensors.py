"""Dense tensors as bytes, and back. Nothing here does I/O."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch

from anyshard.rpc.device_maps import CPU
from anyshard.rpc.wire import MalformedError, TensorSpec
from anyshard.runtime import memory

NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in NAMES.items()}
_ITEMSIZES = {
    name: dtype.itemsize for name, dtype in DTYPES.items() if not name.startswith(("qi", "qu"))
}
_META = torch.device("meta")


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, contiguous and on the CPU. A copy from a device follows its current stream."""
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.itemsize <= 2:  # some narrow dtypes have no copy kernel
        tensor = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor.contiguous().cpu()


def size_on_wire(specs: Sequence[TensorSpec], devices: Collection[str]) -> int:
    """How many bytes travel, having checked each dtype and that each device is one of `devices`."""
    total = 0
    for spec in specs:
        if spec.dtype not in _ITEMSIZES or spec.device not in devices:
            raise MalformedError(f"a tensor can't be {spec.dtype[:40]!r} on {spec.device[:40]!r}")
        if spec.device != "meta":
            total += math.prod(spec.shape) * _ITEMSIZES[spec.dtype]
    return total


def allocate(specs: Sequence[TensorSpec]) -> tuple[list[torch.Tensor], list[memoryview]]:
    """New tensors, on the CPU unless they are bound for meta, and the memory to fill in order."""
    tensors, views = [], []
    for spec in specs:
        is_meta = spec.device == "meta"
        # The size limit has bounded the shape of any other tensor.
        if (is_meta or 0 in spec.shape) and math.prod(filter(None, spec.shape)) >= 1 << 58:
            raise MalformedError(f"no tensor has the shape {spec.shape}")
        tensor = torch.empty(spec.shape, dtype=DTYPES[spec.dtype], device=_META if is_meta else CPU)
        tensors.append(tensor)
        if not is_meta:
            views.append(view := memory.bytes_of(tensor))
            if len(view) >= 1 << 22:
                memory.prefer_huge_pages(tensor)
    return tensors, views


def fill(views: Sequence[memoryview], data: memoryview) -> None:
    start = 0
    for view in views:
        view[:] = data[start : (start := start + len(view))]
