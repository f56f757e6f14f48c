"""Finds tensors that share memory, which a move could otherwise overwrite before it reads them."""

from __future__ import annotations

import bisect
import itertools
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from functools import cached_property

import torch

from anyshard.errors import InvalidValueError
from anyshard.geometry import strided
from anyshard.geometry.layout import Layout
from anyshard.move.shards import Shards
from anyshard.runtime import (
    tensor_private,
)


def identity(shards: Shards) -> Hashable:
    """A key that is equal for shards with the very same elements, such as tied weights.

    It is valid only while the tensors live.
    """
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
    return start, start + strided.span(tensor.shape, tensor.stride()) * tensor.itemsize


def protect(
    sources: Mapping[str, Shards], targets: Iterable[Shards], budget: int
) -> dict[str, Shards]:
    """Clones the sources that overlap a target. Raises if the clones would exceed `budget`."""
    written = sorted(_extent(part) for shards in targets for part in shards.parts if part.numel())
    starts = [start for start, _ in written]
    furthest = [0, *itertools.accumulate((stop for _, stop in written), max)]
    keys = {
        key: None
        for key, shards in sources.items()
        for start, stop in map(_extent, shards.parts)
        if start < stop and furthest[bisect.bisect_left(starts, stop)] > start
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

    Args:
        sources: each with the tensor whose parts it is, if known: operators count writes on that.
        written: the tensors that the move itself writes to.
        is_queued: whether the move runs in the background, after others that may fill its sources.
    """

    def __init__(
        self,
        sources: Iterable[tuple[torch.Tensor | None, Shards]],
        written: Callable[[], list[torch.Tensor]] = list,
        is_queued: bool = False,
    ) -> None:
        self._sources = [(owner, shards, _state(owner, shards)) for owner, shards in sources]
        self._written = written
        self._earlier = [watch._written for watch in _queued] if is_queued else []
        if is_queued:
            _queued.add(self)

    def renew(self) -> None:
        """Takes the sources as they are now, after a later move that may have written to them."""
        self._sources = [(o, shards, _state(o, shards)) for o, shards, _ in self._sources]

    def check(self, among: Container[int] | None = None) -> None:
        """Raises if a source has changed. `among` has the `id` of each one that matters."""
        for owner, shards, before in self._sources:
            if (now := _state(owner, shards)) == before or (
                among is not None and id(shards) not in among
            ):
                continue
            if now[0] != before[0] or not self._counts_other_writes(shards):
                raise InvalidValueError(
                    f"a source, whose local shape is {tuple(shards.holding.shapes[0])}, was freed, "
                    "moved or written to while it was being read; leave it alone until the call "
                    "has ended"
                )

    def _counts_other_writes(self, source: Shards) -> bool:
        """Whether the source shares its version counter with a tensor that may be written."""
        storages = [part.untyped_storage() for part in source.parts]
        if any(p.nbytes < s.nbytes() for p, s in zip(source.parts, storages, strict=True)):
            return True
        if any(id(storage) in self._filled_earlier for storage in storages):
            return True
        return id(source) in self._tied_to_targets

    @cached_property
    def _filled_earlier(self) -> set[int]:
        plain = (t for written in self._earlier for t in written() if t.data_ptr())
        return {id(tensor.untyped_storage()) for tensor in plain}

    @cached_property
    def _tied_to_targets(self) -> set[int]:
        before = [_state(owner, shards) for owner, shards, _ in self._sources]
        torch.autograd.graph.increment_version(self._written())
        pairs = zip(self._sources, before, strict=True)
        return {id(shards) for (owner, shards, _), old in pairs if _state(owner, shards) != old}


_queued: weakref.WeakSet[SourceWatch] = weakref.WeakSet()  # each goes when its move has ended


def _state(owner: torch.Tensor | None, shards: Shards) -> tuple[list[int], list[int]]:
    counted = shards.parts if owner is None else [owner, *shards.parts]
    return [part.data_ptr() for part in shards.parts], list(map(tensor_private.version, counted))
