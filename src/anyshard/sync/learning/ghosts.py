"""`Ghost`: a weight with no values, which knows what boxes of published tensors it stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.errors import UnsupportedError
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import pick
from anyshard.rules import View
from anyshard.runtime import (
    operator_private,
)
from anyshard.state.tracing import UntraceableError, boxes_under

_VIEWS = {
    *("alias", "detach", "expand", "permute", "select", "slice", "squeeze", "t", "transpose"),
    *("split", "split_with_sizes", "unbind", "unsafe_split", "unsqueeze"),
}
_MOST_BOXES = 1024  # of one copy, beyond which the whole tensor is cheaper


class Origin(NamedTuple):
    """Elements that lie in `whole` as those of `window` do in its storage."""

    whole: View
    window: torch.Tensor
    keys: frozenset[str]
    dtypes: tuple[torch.dtype, ...]  # the published one, and those of any casts since

    def boxes(self, shape: Shape) -> View:
        return boxes_under(self.whole, self.window, shape)

    def survives(self, target: torch.dtype) -> bool:
        """Whether its casts and then one to `target` give what that one alone would."""
        exact = self.dtypes[0]
        for dtype in self.dtypes[1:]:
            if dtype == target:
                exact = dtype
            elif dtype != exact and not _holds(dtype, exact):
                return False
        return True


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    is_real = wide in (torch.float32, torch.float64) and narrow.is_floating_point
    return is_real and wide.itemsize > narrow.itemsize


class Ghost(torch.Tensor):
    origin: Origin
    shown: torch.Tensor  # on the meta device, with the strides that a real tensor would have here
    on_stray_use: Callable[[], None]

    __torch_function__ = operator_private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in operator_private.tree_leaves((args, kwargs)):
            if isinstance(each, Ghost):
                each.on_stray_use()
        raise UnsupportedError(
            "this tensor has no values: pull(loader=...) passed it to the loader, only to learn "
            "where its boxes go"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a stand-in for {sorted(self.origin.keys)} of shape {tuple(self.shape)}>"


Maker = Callable[[Origin, torch.Tensor, torch.device], Ghost]


def follow(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], make: Maker) -> Any:
    """The result of an operator that only rearranges or casts ghosts. Others are untraceable."""
    first, *rest = args
    if name == "cat":
        return _joined(
            first, func([_shown(each) for each in first], *rest, **kwargs), rest, kwargs, make
        )
    if not isinstance(first, Ghost):
        raise UntraceableError(name)
    origin = first.origin
    if name in _VIEWS:
        windows, shown = (func(each, *rest, **kwargs) for each in (origin.window, first.shown))
        if isinstance(shown, torch.Tensor):
            return make(origin._replace(window=windows), shown, first.device)
        pairs = zip(windows, shown, strict=True)
        return [make(origin._replace(window=a), b, first.device) for a, b in pairs]
    if name in ("view", "_unsafe_view") and not isinstance(rest[0], torch.dtype):
        shown = func(first.shown, *rest)
        return make(_reshaped(origin, tuple(shown.shape)), shown, first.device)
    if name in ("clone", "_to_copy"):
        device = torch.empty(0, device=kwargs.get("device") or first.device).device
        options = {key: kwargs[key] for key in kwargs.keys() & {"dtype", "memory_format"}}
        if device.type != "meta" and kwargs.get("layout") in (None, torch.strided):
            shown = func(first.shown, **options)
            return make(origin._replace(dtypes=(*origin.dtypes, shown.dtype)), shown, device)
    raise UntraceableError(name)


def _shown(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Ghost):
        raise UntraceableError("a join with other values")
    return tensor.shown


def _reshaped(origin: Origin, shape: Shape) -> Origin:
    try:
        return origin._replace(window=origin.window.view(shape))
    except RuntimeError:  # the loader has reshaped a copy
        return origin._replace(whole=origin.boxes(shape), window=torch.empty(shape, device="meta"))


def _joined(
    ghosts: Sequence[Ghost],
    shown: torch.Tensor,
    rest: list[Any],
    kwargs: dict[str, Any],
    make: Maker,
) -> Ghost:
    origins = [ghost.origin for ghost in ghosts]
    if len({origin.dtypes for origin in origins}) > 1 or any(g.ndim != shown.ndim for g in ghosts):
        raise UntraceableError("a join of unlike tensors")
    views = [ghost.origin.boxes(tuple(ghost.shape)) for ghost in ghosts]
    whole = View.joined(views, rest[0] if rest else kwargs.get("dim", 0))
    keys = frozenset().union(*(origin.keys for origin in origins))
    window = torch.empty(shown.shape, device="meta")
    return make(Origin(whole, window, keys, origins[0].dtypes), shown, ghosts[0].device)


class Placement(NamedTuple):
    """A box of a published tensor, and the memory that it is copied to."""

    key: str
    box: Box
    place: torch.Tensor


def placements(target: torch.Tensor, ghost: Ghost) -> list[Placement]:
    """What `target.copy_(ghost)` does, or an UntraceableError."""
    origin = ghost.origin
    if target.numel() != ghost.numel() or not origin.survives(target.dtype):
        raise UntraceableError("a broadcast, or a cast that loses bits")
    shape = tuple(target.shape)
    if torch.broadcast_shapes(shape, ghost.shape) != shape:
        raise UntraceableError("a copy that would fail")
    is_all = origin.window.is_contiguous() and ghost.numel() == Box.whole(origin.whole.shape).numel
    if is_all and target.is_contiguous():
        target, shape = target.view(origin.whole.shape), origin.whole.shape
    box_maps = origin.boxes(shape).box_maps
    if len(box_maps) > _MOST_BOXES:
        raise UntraceableError("too many boxes")
    found = []
    for key, (source, landing, dims) in (each for each in box_maps if each[1].source.numel):
        place = target[landing.slices].detach()
        found.append(
            Placement(key, source, place.as_strided(source.sizes, pick(place.stride(), dims, 1)))
        )
    return found
