"""Infers the dtypes of transforms, and computes their cells: boxes small enough to do at once.

Each result depends only on its own block, and only on exactly rounded operations, so it is the
same however a tensor is cut into cells, and on any device. A LoRA's product is the exception: the
order of its sums may change the last bit of a float32.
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
from anyshard.rules.transforms import (
    QUANTISED,
    SCALES,
    WIDE,
    Transform,
    Transforms,
    is_scales,
    transform_key,
)

_POWERS_OF_TWO = "float8_e8m0fnu"
_MOST_ELEMENTS = 4 << 20  # in a cell


class SourceSpec(NamedTuple):
    """What a view needs to know of a source."""

    owner: str
    shape: Shape
    dtype: str


def result_specs(transforms: Transforms) -> dict[str, SourceSpec]:
    """The tensors that settled transforms make."""
    found = {}
    for key, transform in transforms.items():
        found[key] = SourceSpec(transform.owner, transform.shape, transform.dtype or "float32")
        if transform.kind == "quantize":
            found[key + SCALES] = SourceSpec(
                transform.owner + SCALES, transform.grid, transform.scale_dtype
            )
    return found


def cell_limit(cap: int) -> int:
    """The most elements in a cell, such that its working memory takes a quarter of `cap`."""
    return max(min(cap // 64, _MOST_ELEMENTS), 1)


def infer_dtypes(
    transforms: Transforms, sources: Mapping[str, Any], uses: Iterable[tuple[View, Any]]
) -> dict[str, Transform]:
    """The transforms with their dtypes and owners, or an error if one can't give a right result.

    Args:
        sources: each with a `dtype` and an `owner`.
        uses: the views that are wanted, each with its target's dtype, or None if it has no target.
    """
    wanted: dict[str, set[str]] = {}
    if transforms:
        for view, dtype in uses:
            for key in view.sources:
                wanted.setdefault(key, set()).update([dtype_name(dtype)] if dtype else [])
    for key, transform in reversed(list(transforms.items())):
        if transform.kind != "constant" and (key in wanted or key + SCALES in wanted):
            wanted |= {s: wanted.get(s, set()) for view in transform.inputs for s in view.sources}
    settled: dict[str, Transform] = {}
    made: dict[str, Any] = dict(sources) if transforms else {}
    owners: dict[Hashable, str] = {}
    for key, transform in transforms.items():
        new = transform._replace(
            input_dtypes=tuple(_widest(view, made) for view in transform.inputs)
        )
        if key in wanted or key + SCALES in wanted:
            new = _SETTLERS[new.kind](new, wanted.get(key, set()), wanted.get(key + SCALES))
        origins = tuple(view.origin(made) for view in new.inputs)
        owner = owners.setdefault(new._replace(name="", inputs=origins), key)  # type: ignore[arg-type]
        settled[key] = new._replace(owner=owner)
        made |= result_specs({key: settled[key]})
    return settled


def _widest(view: View, sources: Mapping[str, Any]) -> str:
    dtypes = {dtype_name(sources[key].dtype) for key in view.sources}
    return dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"


def _settle_constant(transform: Transform, targets: set[str], _: set[str] | None) -> Transform:
    dtype = targets.pop() if len(targets) == 1 else transform.input_dtypes[0]
    kind, value = named_dtype(dtype), transform.value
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
            f"{transform.name!r} cannot be padded with {value}, which {dtype} doesn't have"
        )
    return transform._replace(dtype=dtype)


def _settle_quantize(
    transform: Transform, targets: set[str], of_scales: set[str] | None
) -> Transform:
    what = f"Quantize cannot apply to {transform.name!r}"
    if (dtype := transform.input_dtypes[0]) not in WIDE:
        raise InvalidTypeError(f"{what}, which is {dtype}; if it is quantised, Dequantize it first")
    chosen = {transform.dtype} | (targets - set(WIDE)) if transform.dtype else targets
    if len(chosen) != 1 or not chosen.issubset(QUANTISED):
        found = f"its target is {' and '.join(sorted(targets))}" if targets else "it has no target"
        raise InvalidTypeError(
            f"{what}: {found}. It needs one float8 or int8 dtype: the target's, or its own dtype="
        )
    if of_scales is None and 0 not in transform.shape:
        raise MismatchError(
            f"{what}: nothing takes its scales, without which the values mean nothing. See that "
            "scale= names their target, and that no Ignore rule drops them"
        )
    if len(of_scales := of_scales or {"float32"}) > 1 or of_scales - {*WIDE, _POWERS_OF_TWO}:
        raise InvalidTypeError(f"{what}: scales cannot be {' and '.join(sorted(of_scales))}")
    return transform._replace(dtype=chosen.pop(), scale_dtype=of_scales.pop())


def _settle_dequantize(transform: Transform, targets: set[str], _: set[str] | None) -> Transform:
    what, (values, scales) = (
        f"Dequantize cannot apply to {transform.name!r}",
        transform.input_dtypes,
    )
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
    own = targets.pop() if len(targets) == 1 else dtype_name(_working(*transform.input_dtypes))
    return transform._replace(dtype=transform.dtype or own)


_SETTLERS = {
    "constant": _settle_constant,
    "quantize": _settle_quantize,
    "dequantize": _settle_dequantize,
    "lora": lambda transform, *_: transform,
}


def _working(*dtypes: str) -> torch.dtype:
    return torch.float64 if "float64" in dtypes else torch.float32


def blocks_under(transforms: Transforms, key: str, box: Box) -> Box:
    """The blocks that make a box of a transform's values or scales."""
    return box if is_scales(key) else transforms[transform_key(key)].blocks_of(box)


class ComputedCell(NamedTuple):
    """What a transform makes of some elements."""

    values: torch.Tensor
    scales: torch.Tensor | None = None

    def check(self, transform: Transform) -> None:
        """Refuses what has no quantised form. On an accelerator, the host waits."""
        if self.scales is not None and not self.scales.double().isfinite().all():
            raise InvalidValueError(
                f"Quantize cannot apply to {transform.name!r}: it has an infinity or a NaN, or "
                f"values too large for scales of {transform.scale_dtype}"
            )


def peak_of(weight: torch.Tensor) -> float:
    """The largest magnitude in part of a block.

    A NaN counts as infinity, so that `max` keeps it.
    """
    peak = float(weight.abs().amax())
    return math.inf if math.isnan(peak) else peak


def compute(
    transform: Transform,
    sizes: Shape,
    inputs: Sequence[torch.Tensor],
    device: torch.device,
    peak: float | None = None,
) -> ComputedCell:
    """A cell, from its `windows`. To quantise a part of a block takes the `peak` of all of it."""
    if transform.dtype is None and transform.kind == "quantize":
        raise InvalidTypeError(
            f"Quantize cannot apply to {transform.name!r}: give the rule a dtype="
        )
    dtype = named_dtype(transform.dtype or "float32")
    if transform.kind == "constant":
        return ComputedCell(torch.full(sizes, transform.value, dtype=dtype, device=device))
    if transform.kind == "lora":
        return ComputedCell(_adapted(transform, inputs).to(dtype))
    blocks = _Blocks(sizes, transform.block)
    work = blocks.split(inputs[0], _working(*transform.input_dtypes))
    if transform.kind == "dequantize":
        work.mul_(inputs[1].to(work.dtype).view(blocks.of_scales))
        return ComputedCell(blocks.joined(work).to(dtype))
    top = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    peaks = blocks.peaks(work) if peak is None else work.new_full(blocks.of_scales, peak)
    # By a tensor, since accelerators divide by a number by multiplying with its reciprocal.
    scales = _rounded(peaks / torch.full_like(peaks, top), transform.scale_dtype)
    divisors = scales.to(work.dtype)
    work.div_(divisors.masked_fill(divisors == 0, math.inf)).clamp_(-top, top)
    values = blocks.joined(work if dtype.is_floating_point else work.round_()).to(dtype)
    return ComputedCell(values, scales.view(blocks.grid))


def _adapted(transform: Transform, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """A weight plus a LoRA's product, in float32 or wider. It may overwrite `inputs`."""
    working = _working(*transform.input_dtypes)
    weight, left, right, *magnitudes = (each.to(working) for each in inputs)
    add_product = weight.addmm_ if weight.ndim == 2 else weight.baddbmm_
    with torch.autocast(weight.device.type, enabled=False):
        add_product(left, right, alpha=transform.value)
    if magnitudes:
        weight.mul_(magnitudes[0] / torch.linalg.vector_norm(weight, dim=-1, keepdim=True))
    return weight


def _rounded(scales: torch.Tensor, dtype: str) -> torch.Tensor:
    """The scales in their dtype.

    Coarse dtypes round up, since a smaller scale would clip values.
    """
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
