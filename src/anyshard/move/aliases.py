"""Finds tensors that share memory, which a move could otherwise overwrite before it reads them."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Container, Hashable, Iterable, Mapping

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
    """Notices if sources are freed, moved or written to, as far as PyTorch keeps track of that.

    Each comes with the tensor whose parts it is, if known: an operator counts its write on that.
    """

    def __init__(self, sources: Iterable[tuple[torch.Tensor | None, Shards]]) -> None:
        self._sources = [(owner, shards, *_state(owner, shards)) for owner, shards in sources]

    def check(self, targets: Iterable[Shards], among: Container[int] | None = None) -> None:
        """Raises if one has changed. `among` has the `id` of each source that matters."""
        targets = list(targets)
        for owner, shards, addresses, versions in self._sources:
            now = _state(owner, shards)
            if now == (addresses, versions) or (among is not None and id(shards) not in among):
                continue
            if now[0] != addresses or not _shares_its_count(shards, targets):
                raise InvalidValueError(
                    f"a source, whose local shape is {tuple(shards.holding.shapes[0])}, was freed, "
                    "moved or written to while it was being read; leave it alone until the call "
                    "has ended"
                )


def _state(owner: torch.Tensor | None, shards: Shards) -> tuple[list[int], list[int]]:
    counted = shards.parts if owner is None else [owner, *shards.parts]
    return [part.data_ptr() for part in shards.parts], list(map(torch_private.version, counted))


def _shares_its_count(source: Shards, targets: list[Shards]) -> bool:
    """Whether a write to a target, or to another view of its memory, would raise its version."""
    written = {id(part.untyped_storage()) for shards in targets for part in shards.parts}
    return any(
        part.nbytes < (storage := part.untyped_storage()).nbytes() or id(storage) in written
        for part in source.parts
    )
