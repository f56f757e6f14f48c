"""Gives each matrix to one rank, in rounds that keep the ranks equally busy and fit a cap.

No I/O.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from anyshard.geometry.box import Shape
from anyshard.geometry.sharding import Sharding

ITEMSIZE = 2  # matrices travel in bfloat16


class MatrixLayout(NamedTuple):
    """A matrix, or a stack of them that stays together."""

    shape: Shape
    sharding: Sharding

    @property
    def cost(self) -> int:
        """In proportion to the multiplications of one Newton-Schulz step."""
        short, long = sorted(self.shape[-2:])
        return math.prod(self.shape[:-2]) * short * short * (2 * long + short)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE

    @property
    def shard_bytes(self) -> int:
        """What an average rank holds of it."""
        sizes = self.sharding.mesh.shape
        return self.nbytes // math.prod(sizes[axis] for axis in self.sharding.order)


Round = dict[int, int]  # the owner's rank, by the index of the matrix


def assign_owners(matrices: Sequence[MatrixLayout], ranks: Sequence[int], room: int) -> list[Round]:
    """Hands out the costliest matrix first, each to the rank with the least to do in the round.

    In a round, a rank owns at most `room` bytes, and has at most as many in shards of all the
    round's matrices. Where one matrix is larger than that, its size is the limit.
    """
    rounds: list[Round] = []
    loads: list[tuple[int, int, int]] = []  # a heap of each rank's cost, owned bytes and rank
    shard_bytes = limit = 0
    for index in sorted(range(len(matrices)), key=lambda index: -matrices[index].cost):
        matrix = matrices[index]
        is_full = not rounds or shard_bytes + matrix.shard_bytes > limit
        if is_full or (loads[0][1] and loads[0][1] + matrix.nbytes > limit):
            rounds.append({})
            loads = [(0, 0, rank) for rank in sorted(ranks)]
            shard_bytes, limit = 0, max(room, matrix.nbytes)
        cost, owned_bytes, rank = loads[0]
        heapq.heapreplace(loads, (cost + matrix.cost, owned_bytes + matrix.nbytes, rank))
        rounds[-1][index] = rank
        shard_bytes += matrix.shard_bytes
    return rounds
