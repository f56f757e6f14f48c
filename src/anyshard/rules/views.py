"""`View`: a tensor that is made of boxes of source tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import DROPPED, BoxMap

_whole = lru_cache(maxsize=4096)(BoxMap.whole)


class View(NamedTuple):
    """A shape, and box maps from source tensors that cover it exactly once."""

    shape: Shape
    box_maps: tuple[tuple[str, BoxMap], ...]  # each with the key of its source

    @staticmethod
    def of(key: str, shape: Shape) -> View:
        """The view of all of the source `key`."""
        return View(shape, ((key, _whole(shape)),))

    @property
    def sources(self) -> list[str]:
        """The keys of the tensors that it is made of."""
        return [key for key, _ in self.box_maps]

    def origin(self, tensors: Mapping[str, Any]) -> Hashable:
        """A key that is equal for views of the same boxes of tied sources."""
        return tuple((tensors[key].owner, box_map) for key, box_map in self.box_maps)

    def dim(self, dim: int, extra: int = 0) -> int:
        """`dim` counted from the front, in a view with `extra` more dims."""
        ndim = len(self.shape) + extra
        if not -ndim <= dim < ndim:
            raise InvalidValueError(f"shape {self.shape} has no dim {dim}")
        return dim % ndim

    def _rearranged(self, move: Callable[[Shape, int], Shape], where: Callable[[int], int]) -> View:
        """`move(values, filler)` reorders per-dim values; `where` gives a dim's new number."""

        def moved(dims: Shape) -> Shape:
            return tuple(dim if dim == DROPPED else where(dim) for dim in dims)

        box_maps = tuple(
            (key, BoxMap(source, Box(move(offsets, 0), move(sizes, 1)), moved(dims)))
            for key, (source, (offsets, sizes), dims) in self.box_maps
        )
        return View(move(self.shape, 1), box_maps)

    def transposed(self, a: int, b: int) -> View:
        order = list(range(len(self.shape)))
        order[self.dim(a)], order[self.dim(b)] = self.dim(b), self.dim(a)
        return self.permuted(order)

    def permuted(self, order: Sequence[int]) -> View:
        return self._rearranged(lambda values, _: tuple(values[d] for d in order), order.index)

    def unsqueezed(self, dim: int) -> View:
        at = self.dim(dim, extra=1)
        return self._rearranged(lambda v, new: (*v[:at], new, *v[at:]), lambda d: d + (d >= at))

    def squeezed(self, dim: int) -> View:
        """This view without `dim`, which has size 1."""
        at = self.dim(dim)
        return self._rearranged(
            lambda v, _: (*v[:at], *v[at + 1 :]), lambda d: DROPPED if d == at else d - (d > at)
        )

    def refitted(self, shape: Shape) -> View | None:
        """With dims of size 1 added and dropped, if that can give it `shape`. None are moved."""
        if len(shape) == len(self.shape):
            return self if shape == self.shape else None
        if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
            return None
        view = self
        for dim in reversed(range(len(self.shape))):
            view = view.squeezed(dim) if self.shape[dim] == 1 else view
        for dim, size in enumerate(shape):
            view = view.unsqueezed(dim) if size == 1 else view
        return view

    def narrowed(self, dim: int, start: int, stop: int) -> View:
        return self.window(Box.whole(self.shape).with_range(self.dim(dim), start, stop))

    def window(self, kept: Box) -> View:
        """A box of this view, as a view of its own."""
        box_maps = tuple(
            (key, BoxMap(source, target.relative_to(kept), box_map.dims))
            for key, box_map in self.box_maps
            if (source := box_map.to_source(kept)) and (target := box_map.to_target(source))
        )
        return View(kept.sizes, box_maps)

    def substituted(self, definitions: Mapping[str, View]) -> View:
        """This view, with each source that has a definition replaced by what that is made of."""
        box_maps = []
        for key, outer in self.box_maps:
            if (definition := definitions.get(key)) is None:
                box_maps.append((key, outer))
                continue
            for source, inner in definition.window(outer.source).box_maps:
                target = outer.to_target(inner.target.shifted(outer.source.offsets))
                assert target is not None
                dims = tuple(dim if dim == DROPPED else outer.dims[dim] for dim in inner.dims)
                box_maps.append((source, BoxMap(inner.source, target, dims)))
        return View(self.shape, tuple(box_maps))

    @staticmethod
    def joined(views: Sequence[View], dim: int) -> View:
        at = views[0].dim(dim)
        if len({(len(v.shape), v.shape[:at], v.shape[at + 1 :]) for v in views}) > 1:
            shapes = ", ".join(dict.fromkeys(str(view.shape) for view in views))
            raise InvalidValueError(f"shapes {shapes} differ in more than dim {dim}")
        shift, box_maps = [0] * len(views[0].shape), []
        for view in views:
            for key, box_map in view.box_maps:
                box_maps.append(
                    (key, box_map._replace(target=box_map.target.shifted(tuple(shift))))
                )
            shift[at] += view.shape[at]
        return View(Box.whole(views[0].shape).with_range(at, 0, shift[at]).sizes, tuple(box_maps))
