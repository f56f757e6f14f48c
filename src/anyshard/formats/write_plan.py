"""Which rank's file has which box of a tensor, described by a few numbers at any size of job."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from anyshard.geometry.box import Box, Shape
from anyshard.geometry.partition import Partition, partition
from anyshard.geometry.sharding import BoxSharding, Sharding

_MOST_REMEMBERED = 64  # ranks of a mesh whose answers are kept
_STRIPE_BYTES = 1 << 20
_WRITERS_OF_SMALL = 8  # every loading rank wants all replicated tensors, and so opens their files


class WriteAssignment(NamedTuple):
    """Who writes a tensor.

    Each box is cut into `stripes`, which its replicas take from `first` on.
    """

    sharding: Sharding
    first: int = 0
    stripes: int = 1

    def touching(self, shape: Shape, region: Box) -> Iterable[tuple[Box, int]]:
        """The written boxes that meet `region`, each with the rank that writes it."""
        is_small = self.sharding.mesh.size() <= _MOST_REMEMBERED
        return _remembered(self, shape, region) if is_small else self._touching(shape, region)

    def _touching(self, shape: Shape, region: Box) -> Iterator[tuple[Box, int]]:
        found = partition(self.sharding, shape)
        for place, _ in itertools.groupby(found.touching(region, {}), lambda pair: pair[0]):
            holders = _holders(found, place)
            if isinstance(self.sharding, BoxSharding):
                held = [self.sharding.tiling.boxes[place[0]]]
            else:
                held = [piece.box for piece in found.holding(holders[0]).pieces]
            for box in held:
                for turn, stripe in enumerate(box.stripes(self.stripes), self.first):
                    if stripe.intersect(region):
                        yield stripe, holders[turn % len(holders)]

    def written_by(self, rank: int, shape: Shape, held: Box) -> list[Box]:
        """The stripes that a rank writes of a box that it holds."""
        if self.sharding.placements and not _replica_axes(self.sharding):
            return [held]
        return [box for box, writer in self.touching(shape, held) if writer == rank]


@lru_cache(maxsize=256)  # a model's layers repeat
def _remembered(assignment: WriteAssignment, shape: Shape, region: Box) -> list[tuple[Box, int]]:
    return list(assignment._touching(shape, region))


@lru_cache(maxsize=256)
def _replica_axes(sharding: Sharding) -> tuple[int, ...]:
    return tuple(axis for axis, each in enumerate(sharding.placements) if each.is_replicate())


@lru_cache(maxsize=4096)
def _holders(found: Partition, place: Shape) -> list[int]:
    return list(found.holders(place, _replica_axes(found.sharding)))


def _replicas(sharding: Sharding) -> tuple[Hashable, int]:
    """What shardings with the same sets of replicas have in common, and how many are in a set."""
    if isinstance(sharding, BoxSharding):
        return sharding.digest, max(map(len, sharding.holders.values()), default=1)
    axes = _replica_axes(sharding)
    return (sharding.mesh.digest, axes), math.prod(sharding.mesh.shape[axis] for axis in axes)


def assign_writers(tensors: Mapping[str, tuple[Sharding, int]]) -> dict[str, WriteAssignment]:
    """Divides tensors of these shardings and bytes among their replicas.

    A box is cut only if it is too large for the replicas to get about equal bytes otherwise.
    """
    kinds = {sharding: _replicas(sharding) for sharding in {s for s, _ in tensors.values()}}
    alike: dict[tuple[Hashable, int], dict[str, int]] = {}
    for key, (sharding, nbytes) in tensors.items():
        count = kinds[sharding][1]
        alike.setdefault(kinds[sharding], {})[key] = nbytes * count // sharding.mesh.size()
    assignments = {}
    for (_, count), held in alike.items():
        large, loads = max(sum(held.values()) // (4 * count), _STRIPE_BYTES), [0] * count
        for key, nbytes in sorted(held.items(), key=lambda item: -item[1]):
            stripes = min(count, -(-nbytes // _STRIPE_BYTES)) if nbytes > large else 1
            first = loads.index(
                min(loads if nbytes >= _STRIPE_BYTES else loads[:_WRITERS_OF_SMALL])
            )
            for turn in range(first, first + stripes):
                loads[turn % count] += nbytes // stripes
            assignments[key] = WriteAssignment(tensors[key][0], first, stripes)
    return assignments
