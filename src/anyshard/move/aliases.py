"""Finds tensors that share memory, which a move could otherwise overwrite before it reads them."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Hashable, Iterable, Mapping

import torch

from anyshard.errors import InvalidValueError
from anyshard.geometry.layout import Layout
from anyshard.move.shards import Shards
from anyshard.runtime import torch_private


def identity(shards: Shards) -> Hashable:
    """Equal for the very same elements, as with tied weights. Valid while the tensors live."""
    return tuple(
        (id(p.untyped_storage()), p.storage_offset(), p.shape, p.stride(), p.is_conj(), p.is_neg())
        for p in shards.parts
    )


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements are one place in memory, as in an expanded tensor."""
    if tensor.is_contiguous():
        return False
    modes = list(zip(tensor.shape, tensor.stride(), strict=True))
    return any(n > 1 and stride == 0 for n, stride in modes) or Layout.from_modes(modes).overlaps()


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The first address of a tensor, and the one after its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
    return start, start + (last + 1) * tensor.itemsize


def protect(
    sources: Mapping[str, Shards], targets: Iterable[Shards], budget: int
) -> dict[str, Shards]:
    """Copies of the sources that the targets reach into, or a refusal if those exceed `budget`."""
    written = sorted(_extent(part) for shards in targets for part in shards.parts if part.numel())
    starts = [start for start, _ in written]
    reach = [0, *itertools.accumulate((stop for _, stop in written), max)]
    keys = {
        key: None
        for key, shards in sources.items()
        for start, stop in map(_extent, shards.parts)
        if start < stop and reach[bisect.bisect_left(starts, stop)] > start
    }
    if (size := sum(part.nbytes for key in keys for part in sources[key].parts)) > budget:
        raise InvalidValueError(
            f"the source {next(iter(keys)) or 'tensor'!r} shares memory with a target. Such "
            f"sources take {size} bytes, too many to set aside in half of max_buffer_bytes: "
            "clone them, or raise it"
        )
    return {
        key: sources[key]._replace(parts=[part.detach().clone() for part in sources[key].parts])
        for key in keys
    }


class SourceWatch:
    """Notices if tensors are freed, moved or written to, as far as PyTorch keeps track of that."""

    def __init__(self, parts: Iterable[torch.Tensor]) -> None:
        self._states = [(part, part.data_ptr(), torch_private.version(part)) for part in parts]

    def check(self, targets: Iterable[torch.Tensor]) -> None:
        for part, address, version in self._states:
            is_changed = part.data_ptr() != address
            if not is_changed and torch_private.version(part) != version:
                # Views share one count, so a write to a target or a neighbour proves nothing.
                storage, targets = part.untyped_storage(), list(targets)
                is_target = any(target.untyped_storage() is storage for target in targets)
                is_changed = part.nbytes >= storage.nbytes() and not is_target
            if is_changed:
                raise InvalidValueError(
                    f"a source, whose local shape is {tuple(part.shape)}, was freed, moved or "
                    "written to while other ranks were reading it; leave it alone until the call "
                    "has ended"
                )
