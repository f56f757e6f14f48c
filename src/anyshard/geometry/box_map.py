"""`BoxMap`: a box of one tensor that is a box of another, maybe with its dims in another order."""

from __future__ import annotations

from typing import NamedTuple

from anyshard.geometry.box import Box, Shape

DROPPED = -1  # a dim of size 1 that the target lacks


class BoxMap(NamedTuple):
    """Box `source` of one tensor is box `target` of another, with its dims ordered by `dims`."""

    source: Box
    target: Box
    dims: Shape  # the target's dim for each of the source's, or DROPPED. Any others have size 1

    @staticmethod
    def whole(shape: Shape) -> BoxMap:
        return BoxMap(Box.whole(shape), Box.whole(shape), tuple(range(len(shape))))

    def is_whole(self, shape: Shape) -> bool:
        """Whether it leaves a source of this shape as it is."""
        return self.source == self.target == Box.whole(shape) and self.dims == tuple(
            range(len(shape))
        )

    def to_target(self, box: Box) -> Box | None:
        """Where the mapped part of a box of the source goes, if it has one."""
        if (shared := box.intersect(self.source)) is None:
            return None
        offsets, sizes = list(self.target.offsets), list(self.target.sizes)
        for i, dim in enumerate(self.dims):
            if dim != DROPPED:
                offsets[dim] += shared.offsets[i] - self.source.offsets[i]
                sizes[dim] = shared.sizes[i]
        return Box(tuple(offsets), tuple(sizes))

    def to_source(self, box: Box) -> Box | None:
        """Where the mapped part of a box of the target comes from, if it has one."""
        if (shared := box.intersect(self.target)) is None:
            return None
        starts = pick(shared.relative_to(self.target).offsets, self.dims, 0)
        return Box(starts, pick(shared.sizes, self.dims, 1)).shifted(self.source.offsets)


def pick(values: Shape, dims: Shape, filler: int) -> Shape:
    """Reorders a value for each of the target's dims into one for each of the source's."""
    return tuple([filler if dim == DROPPED else values[dim] for dim in dims])
