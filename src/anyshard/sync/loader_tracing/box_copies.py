"""The boxes that a traced `copy_` moves from published tensors into an engine's memory."""

from __future__ import annotations

from typing import NamedTuple

import torch

from anyshard.geometry.box import Box
from anyshard.geometry.box_map import pick
from anyshard.state.strided_views import UntraceableError
from anyshard.state.tracing import TracedTensor

_MOST_BOXES = 1024  # of one copy, beyond which the whole tensor is cheaper


class BoxCopy(NamedTuple):
    """A box of a published tensor, and the memory that it is copied to."""

    key: str
    box: Box
    place: torch.Tensor


def copies_of(target: torch.Tensor, traced: TracedTensor) -> list[BoxCopy]:
    """What `target.copy_(traced)` does, or an UntraceableError."""
    origin = traced.origin
    if target.numel() != traced.numel() or not origin.survives(target.dtype):
        raise UntraceableError("a broadcast, or a cast that loses bits")
    shape = tuple(target.shape)
    if torch.broadcast_shapes(shape, traced.shape) != shape:
        raise UntraceableError("a copy that would fail")
    is_all = origin.window.is_contiguous() and traced.numel() == Box.whole(origin.whole.shape).numel
    if is_all and target.is_contiguous():
        target, shape = target.view(origin.whole.shape), origin.whole.shape
    box_maps = origin.boxes(shape).box_maps
    if len(box_maps) > _MOST_BOXES:
        raise UntraceableError("too many boxes")
    found = []
    for key, (source, landing, dims) in (each for each in box_maps if each[1].source.numel):
        place = target[landing.slices].detach()
        found.append(
            BoxCopy(key, source, place.as_strided(source.sizes, pick(place.stride(), dims, 1)))
        )
    return found
