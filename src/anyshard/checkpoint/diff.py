"""Compares two checkpoints of any formats and layouts, in one process, piece by piece."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard.checkpoint import output_tensors
from anyshard.checkpoint.computed import with_transforms
from anyshard.checkpoint.convert import stream
from anyshard.checkpoint.read import Reader
from anyshard.formats import buffer_records, tree
from anyshard.formats.safetensors import Item
from anyshard.formats.stored import Stored
from anyshard.move.dtypes import ACCUMULATORS, named_dtype
from anyshard.progress import Advance
from anyshard.rules import Rule, View
from anyshard.runtime import devices, memory

_STEP = 1 << 20  # elements


class Difference(NamedTuple):
    """One way in which two checkpoints differ."""

    key: str
    kind: str  # only_first, only_second, shape, dtype, elements or value
    detail: str
    elements: int | None = None  # how many differ
    largest: float | None = None  # the largest absolute difference


class Comparison:
    """Compares `first`, after the rules, with `second`.

    `tolerance` is (rtol, atol). With None, the dtypes and all the bits must be equal.
    """

    def __init__(
        self,
        first: Stored,
        second: Stored,
        rules: Sequence[Rule],
        tolerance: tuple[float, float] | None,
    ) -> None:
        self._tolerance = tolerance
        self._stored: list[Stored] = []
        self._views: list[dict[str, View]] = []
        self._items: list[dict[str, Item]] = []
        for whole, applied in ((first, rules), (second, ())):
            stored, _ = buffer_records.split(whole)
            if first.format == second.format and not rules:  # then ranks' own buffers count too
                stored = replace(stored, tensors=whole.tensors)
            views, items, transforms = output_tensors.output_items(stored.tensors, applied, None)
            self._stored.append(with_transforms(stored, transforms, ()))
            self._views.append(views)
            self._items.append({item.name: item for item in items})
        ours, theirs = self._items
        self.shared = [key for key in ours if key in theirs]
        self.nbytes = sum(ours[key].nbytes for key in self.shared)
        self._buffers = torch.empty(2, 16 * _STEP, dtype=torch.uint8, device=devices.CPU)

    def run(self, advance: Advance) -> list[Difference]:
        found = [*self._only_in(0, "only_first"), *self._only_in(1, "only_second")]
        with Reader(self._stored[0]) as first, Reader(self._stored[1]) as second:
            for key in self.shared:
                found += filter(None, [self._compare(key, (first, second), advance)])
        ours, theirs = map(tree.plain_values, self._stored)
        for key in ours | theirs:
            if key not in ours or key not in theirs:
                kind = "only_first" if key in ours else "only_second"
                found.append(Difference(key, kind, _text((ours | theirs)[key])))
            elif msgspec.json.encode(ours[key]) != msgspec.json.encode(theirs[key]):
                detail = f"{_text(ours[key])} against {_text(theirs[key])}"
                found.append(Difference(key, "value", detail))
        return found

    def _only_in(self, side: int, kind: str) -> list[Difference]:
        """The tensors that one side alone has, except tied names that safetensors leaves out."""
        tensors, views = self._stored[side].tensors, self._views[side]
        has_ties = self._stored[1 - side].format != "safetensors"
        compared = set() if has_ties else {views[key].origin(tensors) for key in self.shared}
        return [
            Difference(key, kind, f"{item.dtype} {list(item.shape)}")
            for key, item in self._items[side].items()
            if key not in self._items[1 - side] and views[key].origin(tensors) not in compared
        ]

    def _compare(self, key: str, readers: Sequence[Reader], advance: Advance) -> Difference | None:
        a, b = (items[key] for items in self._items)
        dtypes = named_dtype(a.dtype), named_dtype(b.dtype)
        is_numeric = all(dtype in ACCUMULATORS for dtype in dtypes)
        if a.shape != b.shape or (a.dtype != b.dtype and not is_numeric):
            advance(a.nbytes)
            detail = f"{a.dtype} {list(a.shape)} against {b.dtype} {list(b.shape)}"
            return Difference(key, "shape" if a.shape != b.shape else "dtype", detail)
        streams = [
            stream(readers[i], self._views[i][key], dtypes[i], self._buffers[i], _STEP)
            for i in (0, 1)
        ]
        count, largest = 0, 0.0
        for x, y in zip(*streams, strict=True):
            advance(x.nbytes)
            if x.dtype != y.dtype or not _same_bytes(x, y):
                more, gap = _measure(x.reshape(-1), y.reshape(-1), self._tolerance, is_numeric)
                count, largest = count + more, max(largest, gap)
        detail = f"{count} of {math.prod(a.shape)} elements differ, by up to {largest:.3g}"
        if a.dtype != b.dtype and self._tolerance is None:
            return Difference(
                key, "dtype", f"{a.dtype} against {b.dtype}; {detail}", count, largest
            )
        return Difference(key, "elements", detail, count, largest) if count else None


def _same_bytes(x: torch.Tensor, y: torch.Tensor) -> bool:
    return bytes(memory.bytes_of(x)) == bytes(memory.bytes_of(y))


def _measure(
    x: torch.Tensor, y: torch.Tensor, tolerance: tuple[float, float] | None, is_numeric: bool
) -> tuple[int, float]:
    """How many elements differ, and by how much at most. A NaN against a number is infinite."""
    wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
    is_rounded = is_numeric and (x.is_floating_point() or x.is_complex() or any(tolerance or ()))
    if x.dtype != y.dtype or (tolerance is not None and is_rounded):
        rtol, atol = tolerance or (0, 0)
        differs = ~torch.isclose(x.to(wide), y.to(wide), rtol, atol, equal_nan=True)
    else:
        raw_x, raw_y = (side.view(torch.uint8).view(len(side), -1) for side in (x, y))
        differs = (raw_x != raw_y).any(dim=1)
    if not is_numeric:
        return int(differs.sum()), math.inf
    gaps = (x.to(wide) - y.to(wide)).abs()[differs].nan_to_num(math.inf, math.inf)
    return len(gaps), float(gaps.max()) if len(gaps) else 0.0


def _text(encoded: Any) -> str:
    return f"{msgspec.json.encode(encoded).decode():.60}"
