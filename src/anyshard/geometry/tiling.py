"""Many boxes at once: finding those in a region, their overlaps and their gaps."""

from collections.abc import Sequence

import numpy as np

from anyshard.geometry.box import Box


class Tiling:
    """Boxes of one tensor, none of them empty, that are meant to cover it exactly once."""

    def __init__(self, boxes: Sequence[Box], ndim: int) -> None:
        self.boxes = boxes
        self._starts = np.array([b.offsets for b in boxes], np.int64).reshape(len(boxes), ndim)
        self._stops = np.array([b.ends for b in boxes], np.int64).reshape(len(boxes), ndim)

    def touching(self, region: Box) -> list[int]:
        """The indices of the boxes that share elements with `region`."""
        hits = ((self._starts < region.ends) & (self._stops > region.offsets)).all(axis=1)
        return [int(index) for index in np.flatnonzero(hits)]

    def overlap(self) -> tuple[int, int] | None:
        """The indices of two boxes that share elements, if any do."""
        if len(self.boxes) < 2:
            return None
        if not self._starts.shape[1]:
            return 0, 1
        # Sweep along the dim with the most cuts, so that each box meets few others.
        dim = int(np.argmax([len(np.unique(column)) for column in self._starts.T]))
        order = np.argsort(self._starts[:, dim], kind="stable")
        starts, stops = self._starts[order], self._stops[order]
        for i, end in enumerate(np.searchsorted(starts[:, dim], stops[:, dim])):
            hits = ((starts[i + 1 : end] < stops[i]) & (stops[i + 1 : end] > starts[i])).all(axis=1)
            if hits.any():
                return int(order[i]), int(order[i + 1 + hits.argmax()])
        return None

    def gap(self, region: Box) -> Box | None:
        """A part of `region` that no box covers, if there is one. The boxes must not overlap."""
        if not self._is_short(region):
            return None
        while inside := self.touching(region):
            hole = self.boxes[inside[len(inside) // 2]].intersect(region)
            assert hole is not None
            region = next(rest for rest in region.minus(hole) if self._is_short(rest))
        return region

    def _is_short(self, region: Box) -> bool:
        sizes = np.minimum(self._stops, region.ends) - np.maximum(self._starts, region.offsets)
        return bool(sizes.clip(min=0).prod(axis=1).sum() < region.numel)
