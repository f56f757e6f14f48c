"""Finds out which boxes go where in another library's function, by running it on stand-ins.

A `TracedTensor` has a shape and no values. Slicing, joining, reordering and casting are followed.
Anything else raises `UntraceableError`. An engine's weight loader and transformers' converters are
both traced this way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.geometry.box import Shape
from anyshard.rules import View
from anyshard.runtime import (
    devices,
    operator_private,
    tensor_private,
)
from anyshard.state.strided_views import UntraceableError, boxes_under

_VIEWS = {
    *("alias", "detach", "expand", "permute", "select", "slice", "squeeze", "t", "transpose"),
    *("split", "split_with_sizes", "unbind", "unsafe_split", "unsqueeze"),
}


OperatorHandler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


class Origin(NamedTuple):
    """Where a traced tensor's elements come from.

    `window` is a meta tensor whose storage stands for `whole`, so its offset and strides pick the
    elements.
    """

    whole: View
    window: torch.Tensor
    keys: frozenset[str]
    dtypes: tuple[torch.dtype, ...]  # the published one, and those of any casts since

    def boxes(self, shape: Shape) -> View:
        return boxes_under(self.whole, self.window, shape)

    def survives(self, target: torch.dtype) -> bool:
        """Whether its casts, then one to `target`, give the values of that last cast alone."""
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


class TracedTensor(torch.Tensor):
    """A tensor with no values, which knows the boxes of named tensors that it stands for."""

    origin: Origin
    shown: torch.Tensor  # on the meta device, with the strides that a real tensor would have here
    # Handles an operator that no dispatch mode has taken, given the operator and its arguments.
    on_operator: OperatorHandler

    __torch_function__ = operator_private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = operator_private.tree_leaves((args, kwargs))
        traced = next(leaf for leaf in leaves if isinstance(leaf, TracedTensor))
        return traced.on_operator(func, args, kwargs or {})

    @classmethod
    def create(
        cls, origin: Origin, shown: torch.Tensor, device: torch.device, on_operator: OperatorHandler
    ) -> TracedTensor:
        traced: TracedTensor = tensor_private.make_wrapper(
            cls,
            shown.shape,
            shown.stride(),
            shown.storage_offset(),
            dtype=shown.dtype,
            device=device,
        )
        traced.origin, traced.shown, traced.on_operator = origin, shown, on_operator
        return traced

    def boxes(self) -> View:
        """The boxes that it consists of, before a last cast to a float, which a move does."""
        is_cast_to_integers = self.dtype != self.origin.dtypes[0] and not self.is_floating_point()
        if is_cast_to_integers or not self.origin.survives(self.dtype):
            raise UntraceableError("a cast that loses bits")
        return self.origin.boxes(tuple(self.shape))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a stand-in for {sorted(self.origin.keys)} of shape {tuple(self.shape)}>"


TracedFactory = Callable[[Origin, torch.Tensor, torch.device], TracedTensor]


class _StandaloneTensor(TracedTensor):
    """A traced tensor under no mode, which must itself notice what passes no operator."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        raise UntraceableError("an assignment to data")


def trace(view: View, dtype: torch.dtype) -> TracedTensor:
    """A stand-in for `view`. Any operator on it that can't be followed raises UntraceableError."""
    shown = torch.empty(view.shape, dtype=dtype, device="meta")
    origin = Origin(view, shown, frozenset(view.sources), (dtype,))
    return _make_standalone(origin, shown, devices.CPU)


def _make_standalone(origin: Origin, shown: torch.Tensor, device: torch.device) -> TracedTensor:
    return _StandaloneTensor.create(origin, shown, device, _follow_standalone)


def _follow_standalone(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if operator_private.is_composite(func):
        return func.decompose(*args, **kwargs)
    return follow(func.overloadpacket.__name__, func, args, kwargs, _make_standalone)


def follow(
    name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], make: TracedFactory
) -> Any:
    """The result of an operator that only rearranges or casts traced tensors.

    Others are untraceable.
    """
    first, *rest = args
    if name in ("cat", "stack"):
        shown = func([_shown(tensor) for tensor in first], *rest, **kwargs)
        dim = rest[0] if rest else kwargs.get("dim", 0)
        return _joined(first, shown, dim, name == "stack", make)
    if not isinstance(first, TracedTensor):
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
    if not isinstance(tensor, TracedTensor):
        raise UntraceableError("a join with other values")
    return tensor.shown


def _reshaped(origin: Origin, shape: Shape) -> Origin:
    try:
        return origin._replace(window=origin.window.view(shape))
    except RuntimeError:  # the loader has reshaped a copy
        return origin._replace(whole=origin.boxes(shape), window=torch.empty(shape, device="meta"))


def _joined(
    traced_tensors: Sequence[TracedTensor],
    shown: torch.Tensor,
    dim: int,
    is_stack: bool,
    make: TracedFactory,
) -> TracedTensor:
    origins = [traced.origin for traced in traced_tensors]
    ndim = shown.ndim - 1 if is_stack else shown.ndim
    if len({origin.dtypes for origin in origins}) > 1 or any(
        g.ndim != ndim for g in traced_tensors
    ):
        raise UntraceableError("a join of unlike tensors")
    views = [traced.origin.boxes(tuple(traced.shape)) for traced in traced_tensors]
    if is_stack:
        views = [view.unsqueezed(dim) for view in views]
    whole = View.joined(views, dim)
    keys = frozenset().union(*(origin.keys for origin in origins))
    window = torch.empty(shown.shape, device="meta")
    return make(Origin(whole, window, keys, origins[0].dtypes), shown, traced_tensors[0].device)
