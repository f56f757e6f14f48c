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
from anyshard.rules.recipes import Recipes, divided, is_scales, recipe_key
from anyshard.runtime import devices, memory
from anyshard.state.recipes import blocks_under, cell_limit, compute, forms, peak_of, settle

_MOST_ELEMENTS = 1 << 19  # in a cell, which then stays in the cache


class _Tensors(dict[str, StoredTensor]):
    """Lists the tensors in the files, and also looks up those that recipes make."""

    def __init__(self, tensors: Mapping[str, StoredTensor], recipes: Recipes) -> None:
        super().__init__(tensors)
        self._forms = forms(recipes)

    def __missing__(self, key: str) -> StoredTensor:
        owner, shape, dtype = self._forms[key]
        return StoredTensor((key,), shape, dtype, ListedBoxes([]), owner)


def with_recipes(stored: Stored, recipes: Recipes, uses: Iterable[tuple[View, Any]]) -> Stored:
    """The checkpoint as views of these recipes see it. `uses` is as for `settle`."""
    if not recipes:
        return stored
    settled = settle(recipes, stored.tensors, uses)
    return replace(stored, tensors=_Tensors(stored.tensors, settled), recipes=settled)


class Computer:
    """`read(view, out)` fills the boxes of `out` that `view` takes from stored tensors."""

    def __init__(
        self, recipes: Recipes, read: Callable[[View, torch.Tensor], None], cap: int
    ) -> None:
        self._recipes, self._read = recipes, read
        self._limit = min(cell_limit(cap), _MOST_ELEMENTS)
        self._peaks: dict[tuple[str, Shape], float] = {}

    def fill(self, view: View, out: torch.Tensor) -> None:
        """Fills the boxes of `out` that `view` takes from recipes."""
        for result, box_map in divided(view)[1].box_maps:
            if not box_map.source.numel:
                continue
            recipe = self._recipes[key := recipe_key(result)]
            blocks = blocks_under(self._recipes, result, box_map.source)
            for cell in recipe.cells(blocks, self._limit):
                if (clipped := recipe.clip(cell, result, box_map)) is None:
                    continue
                values, scales = self._cell(key, cell)
                made = scales if is_scales(result) else values
                assert made is not None
                source, place = made[clipped.source.slices], out[clipped.target.slices]
                place = place.as_strided(source.shape, pick(place.stride(), box_map.dims, 1))
                host_staging.copy(place, source)

    def _cell(self, key: str, cell: Box) -> tuple[torch.Tensor, torch.Tensor | None]:
        recipe, peak = self._recipes[key], None
        if recipe.needs_peak(cell):
            block = recipe.blocks_of(cell)
            if (key, block.offsets) not in self._peaks:
                parts = (self._inputs(key, part)[0] for part in recipe.cells(block, self._limit))
                self._peaks[key, block.offsets] = max(map(peak_of, parts))
            peak = self._peaks[key, block.offsets]
        made = compute(recipe, cell.sizes, self._inputs(key, cell), devices.CPU, peak)
        made.check(recipe)
        return made

    def _inputs(self, key: str, cell: Box) -> list[torch.Tensor]:
        recipe, inputs = self._recipes[key], []
        for window, dtype in zip(recipe.windows(cell), recipe.input_dtypes, strict=False):
            inputs.append(out := memory.empty(window.shape, named_dtype(dtype), devices.CPU))
            self._read(divided(window)[0], out)
            self.fill(window, out)
        return inputs
