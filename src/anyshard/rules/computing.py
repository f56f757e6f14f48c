"""The rules that make new values: padding, and quantising and its reverse."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.geometry.box import Box, Shape, as_int
from anyshard.rules.kinds import OnEachKey, Views, check_blanks, renamed
from anyshard.rules.scales import REMEDY, fit_in_blocks
from anyshard.rules.transforms import QUANTISED, SCALES, WHOLE, WIDE, Scope, Transform
from anyshard.rules.views import View


@dataclass(frozen=True)
class Pad(OnEachKey):
    """`Pad("*.embed.weight")` adds `value` after the last elements, up to the target's shape.

    With `size` or `multiple`, it pads `dim` (by default 0) to that size, or to a multiple of that.
    With `dim` alone, only that dim may grow.
    """

    dim: int | None = None
    size: int | None = None
    multiple: int | None = None
    value: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("dim", "size", "multiple"):
            if (number := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_int(number, f"Pad's {name}"))
        if self.multiple is not None and (self.size is not None or self.multiple < 1):
            raise InvalidValueError(f"{self}: give a size, or a multiple of at least 1")
        if not isinstance(self.value, int | float):
            raise InvalidTypeError(f"{self}: the value must be a number")

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        view = views[keys[0]]
        shape = self._padded(view, scope.wanted.get(keys[0], view.shape), scope.has_targets)
        if len(shape) != len(view.shape) or any(map(int.__lt__, shape, view.shape)):
            raise InvalidValueError(f"shape {view.shape} cannot grow to {shape}")
        for dim, size in enumerate(shape):
            if size > view.shape[dim]:
                rest = Box.whole(view.shape).with_range(dim, view.shape[dim], size).sizes
                filler = _constant(keys[0], rest, self.value, views[keys[0]], scope)
                view = View.joined([view, filler], dim)
        yield keys[0], view

    def _padded(self, view: View, wanted: Shape, has_targets: bool) -> Shape:
        size = self.size
        if self.multiple is not None:
            size = -(-view.shape[view.dim(self.dim or 0)] // self.multiple) * self.multiple
        if size is None and not has_targets:
            raise InvalidValueError(
                "there is no target to take a shape from; give size or multiple"
            )
        if size is None and (self.dim is None or len(wanted) != len(view.shape)):
            return tuple(wanted)
        dim = view.dim(self.dim or 0)
        return Box.whole(view.shape).with_range(dim, 0, wanted[dim] if size is None else size).sizes


def _constant(name: str, shape: Shape, value: float, like: View, scope: Scope) -> View:
    transform = Transform("constant", name, shape, (1,) * len(shape), (like,), value=value)
    return View.of(scope.add(transform), shape)


@dataclass(frozen=True)
class _Scaling(OnEachKey):
    scale: str
    block: Sequence[int | None] | None = None
    dtype: Any = None

    def __post_init__(self) -> None:
        check_blanks(self, self.source, [self.scale])
        if self.scale == self.source:
            raise InvalidValueError(f"{self}: the scales need a name of their own")
        if self.block is not None:
            if isinstance(self.block, str) or not isinstance(self.block, Sequence):
                raise InvalidTypeError(f"{self}: a block is a size for each dim, as in (128, 128)")
            block = tuple(WHOLE if n is None else as_int(n, "a block's size") for n in self.block)
            if not block or any(size < 1 and size != WHOLE for size in block):
                raise InvalidValueError(f"{self}: a block's sizes are positive, or -1 for all")
            object.__setattr__(self, "block", block)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
            if self.dtype not in (allowed := QUANTISED if isinstance(self, Quantize) else WIDE):
                raise InvalidValueError(f"{self}: dtype must be one of {', '.join(allowed)}")

    def _block(self, shape: Shape, scales: Shape | None) -> list[int]:
        """A size for each dim, or WHOLE. With no `block`, the shape of the scales decides."""
        if self.block is not None:
            if len(self.block) > len(shape):
                raise InvalidValueError(f"shape {shape} has fewer dims than the block")
            return [1] * (len(shape) - len(self.block)) + [size or WHOLE for size in self.block]
        if scales is None or math.prod(scales) == 1:
            return [WHOLE] * len(shape)
        padded = (*scales, *[1] * (len(shape) - len(scales)))
        pairs = list(zip(padded, shape, strict=False))
        if len(padded) > len(shape) or any(count not in (1, size) for count, size in pairs):
            raise InvalidValueError(
                f"scales of shape {scales} are not one for all of {shape}, nor one for each "
                "channel; give block"
            )
        return [1 if count == size else WHOLE for count, size in pairs]


def _sized(block: Sequence[int], shape: Shape) -> Shape:
    pairs = zip(block, shape, strict=True)
    return tuple(max(size if step == WHOLE else min(step, size), 1) for step, size in pairs)


@dataclass(frozen=True)
class Quantize(_Scaling):
    """`Quantize("*_proj.weight", scale="*_proj.weight_scale_inv", block=(128, 128))`

    Turns a weight into float8 or int8 values, and adds their scales under the name `scale`. A
    block's scale is its largest magnitude over the dtype's largest value, and the weight is values
    times scales. The dtype is the target's, or `dtype`.

    `block` sizes the last dims, with -1 for all of one: `(1, -1)` is a scale for each row. Without
    it there is one scale, or one for each row if the scales' target has that shape.
    """

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        view, name = views[keys[0]], renamed(keys[0], self.source, self.scale)
        block = self._block(view.shape, scope.wanted.get(name))
        sized = _sized(block, view.shape)
        transform = Transform("quantize", keys[0], view.shape, sized, (view,), self.dtype)
        key = scope.add(transform._replace(given_block=tuple(block)))
        scales = View.of(key + SCALES, transform.grid)
        if 0 in view.shape:  # all of an empty dim is still one block
            grid = (
                1 if step == WHOLE else n for step, n in zip(block, transform.grid, strict=True)
            )
            scales = _constant(name, tuple(grid), 0, scales, scope)
        yield keys[0], View.of(key, view.shape)
        yield name, (self.block is None and scales.refitted(())) or scales


@dataclass(frozen=True)
class Dequantize(_Scaling):
    """`Dequantize("*.weight", scale="*.weight_scale_inv", block=(128, 128))`

    Multiplies values by their scales, which it takes away. Tensors that have no scales are left as
    they are. The dtype is `dtype`, or the target's, or float32. `block` is as for `Quantize`.
    """

    def groups(self, views: Views) -> list[list[str]]:
        pairs = ([key, renamed(key, self.source, self.scale)] for (key,) in super().groups(views))
        return [pair for pair in pairs if pair[1] in views]

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        values, scales = views[keys[0]], views[keys[1]]
        block = _sized(self._block(values.shape, scales.shape), values.shape)
        transform = Transform("dequantize", keys[0], values.shape, block, (), self.dtype)
        if (fitted := scales if 0 in values.shape else scales.refitted(transform.grid)) is None:
            raise InvalidValueError(
                f"shape {values.shape} in blocks of {block} needs scales of shape "
                f"{transform.grid}, "
                f"but {keys[1]!r} has {scales.shape}"
            )
        if 0 not in values.shape and not fit_in_blocks(
            values, fitted, block, scope.sources, scope.transforms
        ):
            raise InvalidValueError(
                f"in blocks of {block}, some values would get another block's scale. {REMEDY}"
            )
        yield keys[0], View.of(scope.add(transform._replace(inputs=(values, fitted))), values.shape)
