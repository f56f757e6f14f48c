"""Gives recipes their dtypes, and computes their cells.

Each result depends only on its own block, and only on exactly rounded operations, so it is the
same however a tensor is cut into cells, and on any device.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.errors import InvalidTypeError, InvalidValueError, MismatchError
from anyshard.geometry.box import Box, Shape
from anyshard.move.dtypes import dtype_name, named_dtype
from anyshard.rules import View
from anyshard.rules.recipes import QUANTISED, SCALES, WIDE, Recipe, Recipes, is_scales, recipe_key

_POWERS_OF_TWO = "float8_e8m0fnu"
_MOST_ELEMENTS = 4 << 20  # in a cell


class Form(NamedTuple):
    """What a view needs to know of a source."""

    owner: str
    shape: Shape
    dtype: str


def forms(recipes: Recipes) -> dict[str, Form]:
    """The tensors that settled recipes make."""
    found = {}
    for key, recipe in recipes.items():
        found[key] = Form(recipe.owner, recipe.shape, recipe.dtype or "float32")
        if recipe.kind == "quantize":
            found[key + SCALES] = Form(recipe.owner + SCALES, recipe.grid, recipe.scale_dtype)
    return found


def cell_limit(cap: int) -> int:
    """The most elements in a cell, such that its working memory takes a quarter of `cap`."""
    return max(min(cap // 64, _MOST_ELEMENTS), 1)


def settle(
    recipes: Recipes, sources: Mapping[str, Any], uses: Iterable[tuple[View, Any]]
) -> dict[str, Recipe]:
    """The recipes with their dtypes and owners, or an error if one can't give a right result.

    Args:
        sources: each with a `dtype` and an `owner`.
        uses: the views that are wanted, each with its target's dtype, or None if it has no target.
    """
    wanted: dict[str, set[str]] = {}
    for view, dtype in uses if recipes else ():
        for key in view.sources:
            wanted.setdefault(key, set()).update([dtype_name(dtype)] if dtype else [])
    for key, recipe in reversed(list(recipes.items())):
        if recipe.kind != "constant" and (key in wanted or key + SCALES in wanted):
            wanted |= {s: wanted.get(s, set()) for view in recipe.inputs for s in view.sources}
    settled: dict[str, Recipe] = {}
    made: dict[str, Any] = dict(sources) if recipes else {}
    owners: dict[Hashable, str] = {}
    for key, recipe in recipes.items():
        new = recipe._replace(input_dtypes=tuple(_widest(view, made) for view in recipe.inputs))
        if key in wanted or key + SCALES in wanted:
            new = _SETTLERS[new.kind](new, wanted.get(key, set()), wanted.get(key + SCALES))
        origins = tuple(view.origin(made) for view in new.inputs)
        owner = owners.setdefault(new._replace(name="", inputs=origins), key)  # type: ignore[arg-type]
        settled[key] = new._replace(owner=owner)
        made |= forms({key: settled[key]})
    return settled


def _widest(view: View, sources: Mapping[str, Any]) -> str:
    dtypes = {dtype_name(sources[key].dtype) for key in view.sources}
    return dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"


def _settle_constant(recipe: Recipe, targets: set[str], _: set[str] | None) -> Recipe:
    dtype = targets.pop() if len(targets) == 1 else recipe.input_dtypes[0]
    kind, value = named_dtype(dtype), recipe.value
    try:
        stored = torch.full((2,), value, dtype=kind, device="cpu")[0].item()
    except RuntimeError:
        stored = None
    is_rounded = kind.is_floating_point and stored is not None and abs(stored) < math.inf
    if (
        repr(stored) != repr(value)
        and stored != value
        and not (is_rounded and math.isfinite(value))
    ):
        raise InvalidValueError(
            f"{recipe.name!r} cannot be padded with {value}, which {dtype} doesn't have"
        )
    return recipe._replace(dtype=dtype)


def _settle_quantize(recipe: Recipe, targets: set[str], of_scales: set[str] | None) -> Recipe:
    what = f"Quantize cannot apply to {recipe.name!r}"
    if (dtype := recipe.input_dtypes[0]) not in WIDE:
        raise InvalidTypeError(f"{what}, which is {dtype}; if it is quantised, Dequantize it first")
    chosen = {recipe.dtype} | (targets - set(WIDE)) if recipe.dtype else targets
    if len(chosen) != 1 or not chosen.issubset(QUANTISED):
        found = f"its target is {' and '.join(sorted(targets))}" if targets else "it has no target"
        raise InvalidTypeError(
            f"{what}: {found}. It needs one float8 or int8 dtype: the target's, or its own dtype="
        )
    if of_scales is None and 0 not in recipe.shape:
        raise MismatchError(
            f"{what}: nothing takes its scales, without which the values mean nothing. See that "
            "scale= names their target, and that no Ignore rule drops them"
        )
    if len(of_scales := of_scales or {"float32"}) > 1 or of_scales - {*WIDE, _POWERS_OF_TWO}:
        raise InvalidTypeError(f"{what}: scales cannot be {' and '.join(sorted(of_scales))}")
    return recipe._replace(dtype=chosen.pop(), scale_dtype=of_scales.pop())


def _settle_dequantize(recipe: Recipe, targets: set[str], _: set[str] | None) -> Recipe:
    what, (values, scales) = f"Dequantize cannot apply to {recipe.name!r}", recipe.input_dtypes
    if values not in (*QUANTISED, *WIDE) or scales not in (
        *QUANTISED[:-1],
        *WIDE,
        _POWERS_OF_TWO,
    ):
        raise InvalidTypeError(
            f"{what}, which is {values} with scales of {scales}: it takes float8 or int8 values, "
            "and floating-point scales"
        )
    if narrow := targets - set(WIDE):
        raise InvalidTypeError(f"{what}: its target is {narrow.pop()}; Quantize it again for that")
    own = targets.pop() if len(targets) == 1 else dtype_name(_working(*recipe.input_dtypes))
    return recipe._replace(dtype=recipe.dtype or own)


_SETTLERS = {
    "constant": _settle_constant,
    "quantize": _settle_quantize,
    "dequantize": _settle_dequantize,
}


def _working(*dtypes: str) -> torch.dtype:
    return torch.float64 if "float64" in dtypes else torch.float32


def blocks_under(recipes: Recipes, key: str, box: Box) -> Box:
    """The blocks that make a box of a recipe's values or scales."""
    return box if is_scales(key) else recipes[recipe_key(key)].blocks_of(box)


class Cell(NamedTuple):
    """What a recipe makes of some elements."""

    values: torch.Tensor
    scales: torch.Tensor | None = None

    def check(self, recipe: Recipe) -> None:
        """Refuses what has no quantised form. On an accelerator, the host waits."""
        if self.scales is not None and not self.scales.double().isfinite().all():
            raise InvalidValueError(
                f"Quantize cannot apply to {recipe.name!r}: it has an infinity or a NaN, or "
                f"values too large for scales of {recipe.scale_dtype}"
            )


def peak_of(weight: torch.Tensor) -> float:
    """The largest magnitude in a part of a block. Unlike a NaN, an infinity survives `max`."""
    peak = float(weight.abs().amax())
    return math.inf if math.isnan(peak) else peak


def compute(
    recipe: Recipe,
    sizes: Shape,
    inputs: Sequence[torch.Tensor],
    device: torch.device,
    peak: float | None = None,
) -> Cell:
    """A cell, from its `windows`. To quantise a part of a block takes the `peak` of all of it."""
    if recipe.dtype is None and recipe.kind == "quantize":
        raise InvalidTypeError(f"Quantize cannot apply to {recipe.name!r}: give the rule a dtype=")
    dtype = named_dtype(recipe.dtype or "float32")
    if recipe.kind == "constant":
        return Cell(torch.full(sizes, recipe.value, dtype=dtype, device=device))
    blocks = _Blocks(sizes, recipe.block)
    work = blocks.split(inputs[0], _working(*recipe.input_dtypes))
    if recipe.kind == "dequantize":
        work.mul_(inputs[1].to(work.dtype).view(blocks.of_scales))
        return Cell(blocks.joined(work).to(dtype))
    top = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    peaks = blocks.peaks(work) if peak is None else work.new_full(blocks.of_scales, peak)
    # By a tensor, since accelerators divide by a number by multiplying with its reciprocal.
    scales = _rounded(peaks / torch.full_like(peaks, top), recipe.scale_dtype)
    divisors = scales.to(work.dtype)
    work.div_(divisors.masked_fill(divisors == 0, math.inf)).clamp_(-top, top)
    values = blocks.joined(work if dtype.is_floating_point else work.round_()).to(dtype)
    return Cell(values, scales.view(blocks.grid))


def _rounded(scales: torch.Tensor, dtype: str) -> torch.Tensor:
    """Where the dtype's steps are coarse they are rounded up, or large values would be cut."""
    if dtype == "float16":
        step = torch.finfo(torch.float16).tiny / 1024
        scales = torch.where(scales < 1024 * step, (scales * (1 / step)).ceil() * step, scales)
    if dtype == _POWERS_OF_TWO:
        fraction, exponent = torch.frexp(scales)
        power = torch.ldexp(torch.ones_like(scales), exponent - (fraction == 0.5).int())
        scales = torch.where(scales.isfinite(), power, scales)
    return scales.to(named_dtype(dtype))


class _Blocks:
    """A cell with each dim split in two: which block, and where in it."""

    def __init__(self, sizes: Shape, block: Shape) -> None:
        steps = list(map(min, block, sizes))
        self.grid = tuple(-(-size // step) for size, step in zip(sizes, steps, strict=True))
        self.of_scales = tuple(size for count in self.grid for size in (count, 1))
        self._split = tuple(size for pair in zip(self.grid, steps, strict=True) for size in pair)
        self._padded = tuple(count * step for count, step in zip(self.grid, steps, strict=True))
        self._sizes = sizes

    def split(self, cell: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy, in which zeros fill the short blocks."""
        new = torch.empty if self._padded == self._sizes else torch.zeros
        padded = new(self._padded, dtype=dtype, device=cell.device)
        padded[Box.whole(self._sizes).slices].copy_(cell)
        return padded.view(self._split)

    def joined(self, work: torch.Tensor) -> torch.Tensor:
        return work.view(self._padded)[Box.whole(self._sizes).slices]

    def peaks(self, work: torch.Tensor) -> torch.Tensor:
        peaks = work.abs()
        for dim in reversed(range(1, work.ndim, 2)):
            peaks = peaks.amax(dim, keepdim=True)
        return peaks
