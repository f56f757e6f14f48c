"""`BoxMap`: a box of one tensor that is a box of another, maybe with its dims in another order."""

from __future__ import annotations

from typing import NamedTuple

from anyshard.geometry.box import Box, Shape


class BoxMap(NamedTuple):
    source: Box
    target: Box
    dims: Shape  # the target's dim for each of the source's. Any others have size 1 in `target`

    @staticmethod
    def whole(shape: Shape) -> BoxMap:
        return BoxMap(Box.whole(shape), Box.whole(shape), tuple(range(len(shape))))

    def to_target(self, box: Box) -> Box | None:
        """Where the mapped part of a box of the source goes, if it has one."""
        if (shared := box.intersect(self.source)) is None:
            return None
        offsets, sizes = list(self.target.offsets), list(self.target.sizes)
        for i, dim in enumerate(self.dims):
            offsets[dim] += shared.offsets[i] - self.source.offsets[i]
            sizes[dim] = shared.sizes[i]
        return Box(tuple(offsets), tuple(sizes))

    def to_source(self, box: Box) -> Box | None:
        """Where the mapped part of a box of the target comes from, if it has one."""
        if (shared := box.intersect(self.target)) is None:
            return None
        return Box(
            tuple(
                start + shared.offsets[dim] - self.target.offsets[dim]
                for start, dim in zip(self.source.offsets, self.dims, strict=True)
            ),
            tuple(shared.sizes[dim] for dim in self.dims),
        )
