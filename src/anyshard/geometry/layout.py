"""CuTe layouts: functions from an index to an offset, given as sizes and strides.

Modes are row-major, as a tensor's dims are: the last one changes fastest.

    (2,3):(1,2)     index   0 1 2 3 4 5
                    offset  0 2 4 1 3 5
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from anyshard.errors import InvalidValueError

IntArray = npt.NDArray[np.int64]


def row_major_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return _row_major_strides(tuple(sizes))


@lru_cache(maxsize=4096)
def _row_major_strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[i + 1 :]) for i in range(len(sizes)))


@dataclass(frozen=True)
class Layout:
    """Sizes and strides, which map an index to an offset. Each pair is a *mode*."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.strides):
            raise InvalidValueError(f"layout {self} needs one stride for each size")
        if any(size < 1 for size in self.sizes) or any(stride < 0 for stride in self.strides):
            raise InvalidValueError(f"layout {self} needs positive sizes and no negative stride")

    @staticmethod
    def from_modes(modes: Iterable[tuple[int, int]]) -> Layout:
        pairs = list(modes)
        return Layout(tuple(size for size, _ in pairs), tuple(stride for _, stride in pairs))

    @staticmethod
    def join(layouts: Iterable[Layout]) -> Layout:
        """The layouts' modes side by side, the first layout changing slowest."""
        return Layout.from_modes(mode for layout in layouts for mode in layout.modes)

    @staticmethod
    def fit(offsets: IntArray) -> Layout | None:
        """The layout that gives exactly these offsets, if there is one."""
        modes: list[tuple[int, int]] = []
        rest = offsets
        while len(rest) > 1:
            stride = int(rest[1])
            breaks = np.flatnonzero(rest != np.arange(len(rest)) * stride)
            size = int(breaks[0]) if len(breaks) else len(rest)
            if size < 2 or stride < 0:
                return None
            modes.insert(0, (size, stride))
            rest = rest[::size]
        layout = Layout.from_modes(modes)
        return layout if np.array_equal(layout.offsets(), offsets) else None

    @property
    def modes(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes, self.strides, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def __call__(self, index: int) -> int:
        offset = 0
        for size, stride in reversed(self.modes):
            index, digit = divmod(index, size)
            offset += digit * stride
        return offset

    def offsets(self) -> IntArray:
        """Every offset, in index order."""
        result = np.zeros(1, dtype=np.int64)
        for size, stride in self.modes:
            result = np.add.outer(result, np.arange(size, dtype=np.int64) * stride).ravel()
        return result

    def coalesce(self) -> Layout:
        """The same function with the fewest modes."""
        merged: list[tuple[int, int]] = []
        for size, stride in self.modes:
            if merged and merged[-1][1] == size * stride:
                merged[-1] = (merged[-1][0] * size, stride)
            elif size > 1:
                merged.append((size, stride))
        return Layout.from_modes(merged)

    def compose(self, inner: Layout) -> Layout | None:
        """The layout of `self(inner(i))`, or None where that function is no layout."""
        indices = inner.offsets()
        return Layout.fit(self.offsets()[indices]) if indices[-1] < self.size else None

    def complement(self, extent: int) -> Layout:
        """Where copies of this layout must start to tile `range(extent)` exactly."""
        gaps: list[tuple[int, int]] = []
        covered = 1
        for stride, size in [*sorted((d, n) for n, d in self.modes if n > 1), (extent, 1)]:
            if stride < covered or stride % covered:
                raise InvalidValueError(f"copies of layout {self} cannot tile {extent} offsets")
            gaps.insert(0, (stride // covered, covered))
            covered = stride * size
        return Layout.from_modes(gaps).coalesce()

    def overlaps(self) -> bool:
        """Whether two indices give one offset."""
        reach = 0
        for stride, size in sorted((d, n) for n, d in self.modes if n > 1):
            if stride <= reach:  # interleaved modes may still miss each other, as in (3,2):(2,3)
                return len(np.unique(self.offsets())) < self.size
            reach += stride * (size - 1)
        return False

    def __str__(self) -> str:
        return f"({','.join(map(str, self.sizes))}):({','.join(map(str, self.strides))})"
