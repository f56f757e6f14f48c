"""Checks that quantised values still have their own scales after rules have rearranged both.

Whoever reads a quantised weight finds an element's scale by dividing its index by the block. Rules
move the values and the scales as two unrelated tensors, so that can break with no change of shape:
two parts of 3 rows in blocks of 4 join into 6 rows and 2 scales, and row 3 then falls under the
first part's scale.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import DROPPED, BoxMap
from anyshard.geometry.layout import row_major_strides
from anyshard.rules.transforms import SCALES, WHOLE, Transforms
from anyshard.rules.views import View

REMEDY = (
    "Rearrange the values and the scales alike, and only at the edges of blocks; or put Quantize "
    "after the rules that rearrange, and Dequantize before them"
)

_AT_LEAST_WHOLE = 0  # in a block: a stored weight has one scale along that dim, whatever its block
# How the key of a weight ends, and how the key of its scales ends instead.
_ENDINGS = (
    ("", "_scale_inv"),
    ("", "_scale"),
    ("", "_scales"),
    ("", ".scale"),
    ("weight", "scale_weight"),
    ("weight", "scale"),
    ("weight", "scales"),
    ("qweight", "scales"),
    ("_packed", "_scale"),
)


class Scaling(NamedTuple):
    """Where the scales of a source of quantised values are."""

    key: str  # of the scales
    shape: Shape  # of the scales
    grid: Shape  # that shape, with one dim for each of the values' dims
    block: Shape  # a size for each dim, or WHOLE, or _AT_LEAST_WHOLE


def problems(
    views: Mapping[str, View], sources: Mapping[str, Shape], transforms: Transforms
) -> Iterator[str]:
    """A line for each of `views` that has quantised values, and whose scales no longer fit them."""
    scalings = _stored_scalings(sources) | _made_scalings(transforms)
    if not scalings:
        return
    holders: dict[str, dict[str, list[str]]] = {each.key: {} for each in scalings.values()}
    for key, view in views.items():  # for each source of scales: the views of it, by their module
        for source in holders.keys() & view.sources:
            holders[source].setdefault(_module_of(key), []).append(key)
    for key, view in views.items():
        found = (holders[scalings[s].key] for s in view.sources if s in scalings)
        if not (by_module := next(filter(None, found), None)) or 0 in view.shape:
            continue
        names = by_module.get(_module_of(key)) or [n for some in by_module.values() for n in some]
        if not any(_fit(view, views[name], scalings) for name in names):
            yield (
                f"after the rules, some of the quantised values in {key!r} would be read with "
                f"another block's scale in {names[0]!r}. {REMEDY}"
            )


def fit_in_blocks(
    values: View, scales: View, block: Shape, sources: Mapping[str, Shape], transforms: Transforms
) -> bool:
    """Whether each value meets its own scale if they are multiplied in blocks of `block`."""
    made = (key for key in values.sources if key in transforms)
    scalings = _made_scalings({key: transforms[key] for key in made})
    stored = [each for each in values.box_maps if each[0] in sources]
    keys = [key for key in dict.fromkeys(scales.sources) if key in sources]
    own_keys = dict.fromkeys(key for key, _ in stored)
    if len(keys) == len(own_keys):  # then each source of values has a source of scales
        in_order = dict(zip(own_keys, keys, strict=True))
        for key, box_map in stored:
            scale_key = _scale_key(key, sources) or in_order[key]
            likely = [1 if dim == DROPPED else block[dim] for dim in box_map.dims]
            if scaling := _stored_scaling(sources[key], scale_key, sources[scale_key], likely):
                scalings[key] = scaling
    return _fit_by(block, values, scales, scalings)


def _module_of(key: str) -> str:
    return key.rpartition(".")[0]


def _made_scalings(transforms: Transforms) -> dict[str, Scaling]:
    return {
        key: Scaling(key + SCALES, each.grid, each.grid, each.given_block)
        for key, each in transforms.items()
        if each.kind == "quantize"
    }


def _stored_scalings(sources: Mapping[str, Shape]) -> dict[str, Scaling]:
    """The sources that their names show to be quantised already."""
    found = {}
    if any("scale" in key for key in sources):
        for key, shape in sources.items():
            scale_key = _scale_key(key, sources)
            if scale_key and (scaling := _stored_scaling(shape, scale_key, sources[scale_key])):
                found[key] = scaling
    return found


def _scale_key(key: str, sources: Mapping[str, Shape]) -> str | None:
    for ending, instead in _ENDINGS:
        if not key.endswith(ending) or (name := key.removesuffix(ending) + instead) not in sources:
            continue
        # Ordinary layers have a `scale` beside their `weight` too, but not one in blocks.
        if instead != "scale" or len(sources[name]) == len(sources[key]) > 1:
            return name
    return None


def _stored_scaling(
    shape: Shape, key: str, scales: Shape, likely: Sequence[int] = ()
) -> Scaling | None:
    """The blocks that the two shapes imply, if any. A `likely` block is taken where it fits."""
    if (grid := _with_dims(scales, len(shape))) is None:
        return None
    block = []
    for dim, (size, count) in enumerate(zip(shape, grid, strict=True)):
        if not 0 < count <= size:
            return None
        if count == 1:
            block.append(_AT_LEAST_WHOLE if len(scales) == len(shape) else WHOLE)
        elif likely and -(-size // likely[dim]) == count:
            block.append(likely[dim])
        elif -(-size // (step := _usual_step(size, count))) == count:
            block.append(step)
        else:
            return None
    return Scaling(key, tuple(scales), grid, tuple(block))


def _with_dims(shape: Shape, ndim: int) -> Shape | None:
    """`shape` with dims of size 1 added or dropped at its end."""
    return (*shape, *[1] * ndim)[:ndim] if math.prod(shape[ndim:]) == 1 else None


def _usual_step(size: int, count: int) -> int:
    """The block that cuts `size` into `count`: a power of two if one does, as kernels have it."""
    least = -(-size // max(count, 1))
    power = 1 << (least - 1).bit_length()
    return power if -(-size // power) == count else least


def _fit(values: View, scales: View, scalings: Mapping[str, Scaling]) -> bool:
    """Whether `scales` are those of `values`, in the blocks that its sources had."""
    parts = [(scalings[key], box_map) for key, box_map in values.box_maps if key in scalings]
    if all(set(scaling.block) <= {WHOLE} for scaling, _ in parts):
        # Engines keep one scale for each part of a fused matrix, whatever the parts' sizes.
        wanted = [each.key for each, _ in sorted(parts, key=lambda part: part[1].target)]
        found = [key for key, _ in sorted(scales.box_maps, key=lambda part: part[1].target)]
        found = [key for key in found if key.endswith(SCALES) or not key.startswith("\0")]
        return found in (wanted, list(dict.fromkeys(wanted)))
    given = [1] * len(values.shape)
    for scaling, box_map in parts:
        for step, dim in zip(scaling.block, box_map.dims, strict=True):
            if dim != DROPPED and (scaling is parts[0][0] or step > 0):
                given[dim] = step
    long = [dim for dim, count in enumerate(scales.shape) if count != 1]
    if len(long) == 1 and len(scales.shape) == len(given):
        count = scales.shape[long[0]]
        if count != values.shape[long[0]] and count in values.shape and given[long[0]] <= 0:
            scales = scales.refitted((count,)) or scales  # kernels take these either way round
    counts = _with_dims(scales.shape, len(given)) or (1,) * len(given)
    whole, in_parts = [], []
    for step, size, count in zip(given, values.shape, counts, strict=True):
        part = -(-size // max(count, 1)) if step == WHOLE else _usual_step(size, count)
        whole.append(step if step > 0 else size)
        in_parts.append(step if step > 0 else part)
    return any(_fit_by(tuple(block), values, scales, scalings) for block in (whole, in_parts))


def _fit_by(block: Shape, values: View, scales: View, scalings: Mapping[str, Scaling]) -> bool:
    """Whether each element's own scale is the one at its index divided by `block`."""
    grid = _blocks_of(Box.whole(values.shape), block).sizes
    fitted = scales if len(scales.shape) == len(grid) else scales.refitted(grid)
    if fitted is None or any(map(int.__lt__, fitted.shape, grid)):
        return False
    places: dict[str, list[BoxMap]] = {}
    for key, box_map in fitted.box_maps:
        places.setdefault(key, []).append(box_map)
    for key, box_map in values.box_maps:
        if (scaling := scalings.get(key)) is None or not box_map.source.numel:
            continue
        if (wanted := _scales_of(box_map, scaling, block)) is None:
            return False
        covered = 0
        for found in places.get(scaling.key, ()):
            if (shared := found.target.intersect(wanted.target)) is not None:
                if _positions(found, shared, scaling.shape) != _positions(
                    wanted, shared, scaling.grid
                ):
                    return False
                covered += shared.numel
        if covered != wanted.target.numel:
            return False
    return True


def _scales_of(values: BoxMap, scaling: Scaling, block: Shape) -> BoxMap | None:
    """How the scales must move if the values move so. None if that would cut a block in two."""
    ends = zip(scaling.block, values.source.ends, strict=True)
    own_block = tuple(step if step > 0 else end for step, end in ends)
    source, target = _blocks_of(values.source, own_block), _blocks_of(values.target, block)
    for at, dim in enumerate(values.dims):
        if dim == DROPPED or source.sizes[at] == target.sizes[dim] == 1:
            continue
        shift = values.source.offsets[at] - values.target.offsets[dim]
        if own_block[at] != block[dim] or shift % block[dim]:
            return None
    return BoxMap(source, target, values.dims)


def _blocks_of(box: Box, block: Shape) -> Box:
    first = tuple(at // step for at, step in zip(box.offsets, block, strict=True))
    ends = zip(box.ends, block, first, strict=True)
    return Box(first, tuple(-(-end // step) - at for end, step, at in ends))


def _positions(box_map: BoxMap, target: Box, shape: Shape) -> tuple[int, dict[int, int]]:
    """Where a box of the target lies in its flattened source: the start, and a stride by dim."""
    source, strides = box_map.to_source(target), row_major_strides(shape)
    assert source is not None
    start = sum(at * stride for at, stride in zip(source.offsets, strides, strict=True))
    modes = zip(box_map.dims, source.sizes, strides, strict=True)
    return start, {dim: stride for dim, size, stride in modes if size > 1}
