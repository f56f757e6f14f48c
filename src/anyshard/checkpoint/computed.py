"""Computes, on the rank that wants them, the boxes that rules make out of stored tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from anyshard.formats.stored import ListedBoxes, Stored, StoredTensor
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import pick
from anyshard.move import host_staging
from anyshard.move.dtypes import named_dtype
from anyshard.rules import View
from anyshard.rules.transforms import Transforms, divided, is_scales, transform_key
from anyshard.runtime import devices, memory
from anyshard.state.transforms import (
    blocks_under,
    cell_limit,
    compute,
    infer_dtypes,
    peak_of,
    result_specs,
)

_MOST_ELEMENTS = 1 << 19  # in a cell, which then stays in the cache


class _Tensors(dict[str, StoredTensor]):
    """Lists the tensors in the files, and also looks up those that transforms make."""

    def __init__(self, tensors: Mapping[str, StoredTensor], transforms: Transforms) -> None:
        super().__init__(tensors)
        self._forms = result_specs(transforms)

    def __missing__(self, key: str) -> StoredTensor:
        owner, shape, dtype = self._forms[key]
        return StoredTensor((key,), shape, dtype, ListedBoxes([]), owner)


def with_transforms(
    stored: Stored, transforms: Transforms, uses: Iterable[tuple[View, Any]]
) -> Stored:
    """The checkpoint as views of these transforms see it. `uses` is as for `infer_dtypes`."""
    if not transforms:
        return stored
    settled = infer_dtypes(transforms, stored.tensors, uses)
    return replace(stored, tensors=_Tensors(stored.tensors, settled), transforms=settled)


class Computer:
    """Computes boxes of transforms. `read(view, out)` must fill `out` from the stored tensors."""

    def __init__(
        self, transforms: Transforms, read: Callable[[View, torch.Tensor], None], cap: int
    ) -> None:
        self._transforms, self._read = transforms, read
        self._limit = min(cell_limit(cap), _MOST_ELEMENTS)
        self._peaks: dict[tuple[str, Shape], float] = {}

    def fill(self, view: View, out: torch.Tensor) -> None:
        """Fills the boxes of `out` that `view` takes from transforms."""
        for result, box_map in divided(view)[1].box_maps:
            if not box_map.source.numel:
                continue
            transform = self._transforms[key := transform_key(result)]
            blocks = blocks_under(self._transforms, result, box_map.source)
            for cell in transform.cells(blocks, self._limit):
                if (clipped := transform.clip(cell, result, box_map)) is None:
                    continue
                values, scales = self._cell(key, cell)
                made = scales if is_scales(result) else values
                assert made is not None
                source, place = made[clipped.source.slices], out[clipped.target.slices]
                place = place.as_strided(source.shape, pick(place.stride(), box_map.dims, 1))
                host_staging.copy(place, source)

    def _cell(self, key: str, cell: Box) -> tuple[torch.Tensor, torch.Tensor | None]:
        transform, peak = self._transforms[key], None
        if transform.needs_peak(cell):
            block = transform.blocks_of(cell)
            if (key, block.offsets) not in self._peaks:
                parts = (self._inputs(key, part)[0] for part in transform.cells(block, self._limit))
                self._peaks[key, block.offsets] = max(map(peak_of, parts))
            peak = self._peaks[key, block.offsets]
        made = compute(transform, cell.sizes, self._inputs(key, cell), devices.CPU, peak)
        made.check(transform)
        return made

    def _inputs(self, key: str, cell: Box) -> list[torch.Tensor]:
        transform, inputs = self._transforms[key], []
        for window, dtype in zip(transform.windows(cell), transform.input_dtypes, strict=False):
            inputs.append(out := memory.empty(window.shape, named_dtype(dtype), devices.CPU))
            self._read(divided(window)[0], out)
            self.fill(window, out)
        return inputs
