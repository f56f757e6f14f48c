"""Runs a tiny all-gather inside the vote that agrees on it.

A vote tells every rank what each of the others said. If that includes their shards, the move needs
no message of its own, and no connection to each of the other ranks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable

import torch

from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Flat, Shard
from anyshard.geometry.sharding import Sharding
from anyshard.runtime import memory

NAME = "the vote"
LARGEST_TENSOR = 16 << 10

Stretch = tuple[int, bytes]  # some of a tensor's bytes, after the position of the first


def start_of_shard(
    shape: Shape, itemsize: int, src: Sharding, dst: Sharding, cap: int, rank: int
) -> int | None:
    """The byte offset of this rank's shard in the tensor.

    None if the move is no tiny all-gather.
    """
    nbytes, source = math.prod(shape) * itemsize, partition(src, shape)
    if not (0 < nbytes <= min(LARGEST_TENSOR, cap // 64) and src.placements):
        return None
    is_in_stretches = all(
        isinstance(p, Flat) or (isinstance(p, Shard) and p.dim == 0 and p.sections is None)
        for p in source.placements
    )
    if not is_in_stretches or dst != src.replicated_on_its_mesh:
        return None
    corners = [piece.box.offsets for piece in source.holding(rank).pieces] or [(0,)]
    return sum(map(operator.mul, min(corners), row_major_strides(shape))) * itemsize


def stretch_of(shard: torch.Tensor, start: int) -> Stretch | None:
    """What this rank puts in its vote; or None, if its shard isn't one run of host memory."""
    is_plain = memory.is_plain_memory(shard) and shard.untyped_storage().nbytes() >= shard.nbytes
    return (start, bytes(memory.bytes_of(shard))) if is_plain else None


def fill(whole: torch.Tensor, stretches: Iterable[Stretch]) -> None:
    """Writes what the ranks have voted into a new, contiguous tensor."""
    target = memory.bytes_of(whole)
    for start, data in stretches:
        target[start : start + len(data)] = data
