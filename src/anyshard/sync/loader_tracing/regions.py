"""`Region`: the memory under a strided tensor, and which regions share bytes."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from anyshard.geometry import strided
from anyshard.geometry.box import Shape

_MOST_WORK = 100_000  # for one exact answer


class Region(NamedTuple):
    """The addresses that a strided tensor covers."""

    device: str
    start: int
    stop: int
    itemsize: int
    sizes: Shape
    strides: Shape  # in bytes

    @staticmethod
    def of(tensor: torch.Tensor) -> Region:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        modes = [(size, stride * tensor.itemsize) for size, stride in pairs if size != 1]
        sizes, strides = tuple(size for size, _ in modes), tuple(stride for _, stride in modes)
        start = tensor.data_ptr()
        stop = start + strided.span(tensor.shape, tensor.stride()) * tensor.itemsize
        return Region(str(tensor.device), start, stop, tensor.itemsize, sizes, strides)

    def _as_array(self) -> Any:
        """An array at the same addresses, which must never be read."""
        fields = {"shape": self.sizes, "strides": self.strides, "data": (self.start, True)}
        fields |= {"typestr": f"|V{self.itemsize}", "version": 3}  # type: ignore[dict-item]
        return np.asarray(SimpleNamespace(__array_interface__=fields))

    def may_meet(self, other: Region) -> bool:
        """False only if they surely share no byte."""
        with suppress(np.exceptions.TooHardError):
            return bool(np.shares_memory(self._as_array(), other._as_array(), _MOST_WORK))  # type: ignore[arg-type]
        return True


def meeting(regions: Iterable[Region]) -> dict[Region, list[Region]]:
    """For each region, the regions that may share bytes with it.

    That includes itself, unless empty.
    """
    found: dict[Region, list[Region]] = {region: [] for region in regions}
    for a, b in _near(sorted(region for region in found if region.stop > region.start)):
        if a is b:
            found[a].append(a)
        elif a.may_meet(b):
            found[a].append(b)
            found[b].append(a)
    return found


def counts_within(tensors: Iterable[torch.Tensor], regions: Iterable[Region]) -> Iterator[int]:
    """For each tensor, the elements of the distinct regions that start in its memory."""
    ordered = sorted(set(regions))
    for tensor in tensors:
        whole = Region.of(tensor)
        first, last = (bisect_left(ordered, (whole.device, at)) for at in (whole.start, whole.stop))
        yield sum(math.prod(region.sizes) for region in ordered[first:last])


def _near(ordered: list[Region]) -> Iterator[tuple[Region, Region]]:
    for number, a in enumerate(ordered):
        for index in range(number, len(ordered)):
            if (b := ordered[index]).device != a.device or b.start >= a.stop:
                break
            yield a, b
