"""`Transform`: a tensor that a rule computes. Views take boxes of it as they do of a source.

A transform's key starts with a null character, so no real key is one. Quantising makes two tensors:
the values have the transform's key, and the scales have that key with `SCALES` after it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import xxhash

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import BoxMap
from anyshard.rules.views import View

SCALES = " scales"
WHOLE = -1  # in a block: all of that dim
WIDE = ("float16", "bfloat16", "float32", "float64")
QUANTISED = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "int8")

_MAX_DEPTH = 8  # of transforms that need each other; the work can double with each


class Transform(NamedTuple):
    """How to compute a tensor from views of other tensors.

    | kind | inputs | result |
    | --- | --- | --- |
    | constant | what it pads | `value` everywhere |
    | quantize | a weight | values and scales |
    | dequantize | values and scales | a weight |
    | lora | a weight, two factors, and DoRA's magnitudes if any | weight + `value` * left @ right |
    """

    kind: Literal["constant", "quantize", "dequantize", "lora"]
    name: str  # of the tensor that the rule applied to
    shape: Shape
    block: Shape  # of the elements that share a scale; the last along each dim may be short
    inputs: tuple[View, ...]
    dtype: str | None = None  # of the result. `state.transforms.settle` decides what is left open
    value: float = 0
    scale_dtype: str = "float32"
    input_dtypes: tuple[str, ...] = ()
    owner: str = ""  # the key of the first transform that does the same to tied sources
    given_block: Shape = ()  # as Quantize has it: maybe WHOLE, or larger than the tensor

    @property
    def grid(self) -> Shape:
        """The shape of the scales."""
        return tuple(-(-size // step) for size, step in zip(self.shape, self.block, strict=True))

    def blocks_of(self, box: Box) -> Box:
        """The scales of a box of elements."""
        first = [at // step for at, step in zip(box.offsets, self.block, strict=True)]
        ends = zip(box.ends, self.block, first, strict=True)
        return Box(tuple(first), tuple(-(-end // step) - at for end, step, at in ends))

    def elements_of(self, blocks: Box) -> Box:
        """The elements under a box of scales."""
        first = [at * step for at, step in zip(blocks.offsets, self.block, strict=True)]
        ends = zip(blocks.ends, self.block, self.shape, first, strict=True)
        return Box(tuple(first), tuple(min(end * step, size) - at for end, step, size, at in ends))

    def cells(self, blocks: Box, limit: int) -> Iterator[Box]:
        """The elements of `blocks` as cells of at most `limit`: whole blocks, or parts of one."""
        if not blocks.numel:
            return
        for some in blocks.cut(max(limit // math.prod(self.block), 1)):
            yield from self.elements_of(some).cut(limit)

    def is_part_of_a_block(self, cell: Box) -> bool:
        return cell != self.elements_of(self.blocks_of(cell))

    def needs_peak(self, cell: Box) -> bool:
        """Whether the cell's scale depends on the largest magnitude in a block larger than it."""
        return self.kind == "quantize" and self.is_part_of_a_block(cell)

    def clip(self, cell: Box, result: str, box_map: BoxMap) -> BoxMap | None:
        """The part of `box_map` that a cell's values or scales supply, from the cell's corner.

        Of the cells within one block, only the first supplies the block's scale.
        """
        box = cell
        if is_scales(result):
            box = self.blocks_of(cell)
            if cell.offsets != self.elements_of(box).offsets:
                return None
        source, target = box.intersect(box_map.source), box_map.to_target(box)
        if source is None or target is None:
            return None
        return BoxMap(source.relative_to(box), target, box_map.dims)

    def input_boxes(self, cell: Box) -> list[Box]:
        """The box of each input that is needed to compute a cell."""
        if self.kind == "lora":
            row_dim, column_dim, rank = len(self.shape) - 2, len(self.shape) - 1, self.lora_rank
            left, right = cell.with_range(column_dim, 0, rank), cell.with_range(row_dim, 0, rank)
            return [cell, left, right, cell.with_range(column_dim, 0, 1)][: len(self.inputs)]
        return [] if self.kind == "constant" else [cell, self.blocks_of(cell)][: len(self.inputs)]

    def windows(self, cell: Box) -> list[View]:
        """Its `input_boxes`, as views."""
        pairs = zip(self.inputs, self.input_boxes(cell), strict=False)
        return [view.window(box) for view, box in pairs]

    @property
    def lora_rank(self) -> int:
        return self.inputs[1].shape[-1]

    @property
    def key(self) -> str:
        """The name by which views refer to its result. It is the same in any process."""
        return f"\0{xxhash.xxh3_128_hexdigest(ascii(self).encode())}"


Transforms = Mapping[str, Transform]


class Scope:
    """What a rule may know and add, besides the views."""

    def __init__(
        self,
        sources: Mapping[str, Shape],
        wanted: Mapping[str, Shape] | None,
        transforms: dict[str, Transform],
    ) -> None:
        self.sources, self.transforms = sources, transforms
        self.has_targets, self.wanted = wanted is not None, wanted or {}
        self.unstacked = 0  # the tensors that Unstack rules have made
        self._depths: dict[str, int] = {}

    def add(self, transform: Transform) -> str:
        """Registers a transform. Returns its key."""
        inputs = (transform_key(key) for view in transform.inputs for key in view.sources)
        depth = 1 + max((self._depths.get(key, 0) for key in inputs), default=0)
        if depth > _MAX_DEPTH:
            raise InvalidValueError(
                f"{_MAX_DEPTH} rules have padded, quantised or dequantised it already; use fewer"
            )
        key = transform.key
        self.transforms[key], self._depths[key] = transform, depth
        return key


def transform_key(key: str) -> str:
    return key.removesuffix(SCALES) if key.startswith("\0") else key


def is_scales(key: str) -> bool:
    return key != transform_key(key)


def is_computed(view: View) -> bool:
    return any(key.startswith("\0") for key, _ in view.box_maps)


def is_quantised(view: View, transforms: Transforms) -> bool:
    """Whether a view has values or scales that a rule has quantised."""
    found = (transforms.get(transform_key(key)) for key in view.sources)
    return any(transform is not None and transform.kind == "quantize" for transform in found)


def divided(view: View) -> tuple[View, View]:
    """Splits a view in two: the boxes that come straight from sources, and the computed ones."""
    computed = tuple(each for each in view.box_maps if each[0].startswith("\0"))
    if not computed:
        return view, View(view.shape, ())
    plain = tuple(each for each in view.box_maps if not each[0].startswith("\0"))
    return View(view.shape, plain), View(view.shape, computed)


def real_sources(view: View, transforms: Transforms) -> Iterator[str]:
    """The sources that a view is made or computed from."""
    for key in view.sources:
        if (transform := transforms.get(transform_key(key))) is None:
            yield key
        else:
            for each in transform.inputs:
                yield from real_sources(each, transforms)
