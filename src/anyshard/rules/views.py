"""`View`: a tensor that is made of boxes of source tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import BoxMap


class View(NamedTuple):
    """Its links cover it exactly once: each operation here keeps that true."""

    shape: Shape
    links: tuple[tuple[str, BoxMap], ...]  # each with the key of its source

    @staticmethod
    def of(key: str, shape: Shape) -> View:
        return View(shape, ((key, BoxMap.whole(shape)),))

    def dim(self, dim: int, extra: int = 0) -> int:
        ndim = len(self.shape) + extra
        if not -ndim <= dim < ndim:
            raise InvalidValueError(f"shape {self.shape} has no dim {dim}")
        return dim % ndim

    def _rearranged(self, move: Callable[[Shape, int], Shape], where: Callable[[int], int]) -> View:
        """`move(values, filler)` reorders per-dim values; `where` gives a dim's new number."""
        links = tuple(
            (key, BoxMap(source, Box(move(offsets, 0), move(sizes, 1)), tuple(map(where, dims))))
            for key, (source, (offsets, sizes), dims) in self.links
        )
        return View(move(self.shape, 1), links)

    def transposed(self, a: int, b: int) -> View:
        order = list(range(len(self.shape)))
        order[self.dim(a)], order[self.dim(b)] = self.dim(b), self.dim(a)
        return self._rearranged(lambda values, _: tuple(values[d] for d in order), order.index)

    def unsqueezed(self, dim: int) -> View:
        at = self.dim(dim, extra=1)
        return self._rearranged(lambda v, new: (*v[:at], new, *v[at:]), lambda d: d + (d >= at))

    def narrowed(self, dim: int, start: int, stop: int) -> View:
        kept = Box.whole(self.shape).with_range(self.dim(dim), start, stop)
        back = tuple(-offset for offset in kept.offsets)
        links = tuple(
            (key, BoxMap(source, target.shifted(back), link.dims))
            for key, link in self.links
            if (source := link.to_source(kept)) and (target := link.to_target(source))
        )
        return View(kept.sizes, links)

    @staticmethod
    def joined(views: Sequence[View], dim: int) -> View:
        at = views[0].dim(dim)
        if len({(len(v.shape), v.shape[:at], v.shape[at + 1 :]) for v in views}) > 1:
            shapes = ", ".join(dict.fromkeys(str(view.shape) for view in views))
            raise InvalidValueError(f"shapes {shapes} differ in more than dim {dim}")
        shift, links = [0] * len(views[0].shape), []
        for view in views:
            for key, link in view.links:
                links.append((key, link._replace(target=link.target.shifted(tuple(shift)))))
            shift[at] += view.shape[at]
        return View(Box.whole(views[0].shape).with_range(at, 0, shift[at]).sizes, tuple(links))
