"""Placements: what one mesh axis does to a tensor."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import as_int, as_sizes

REDUCTIONS = ("sum", "avg", "max", "min")
_PARTIAL_METHODS = ("_reduce_value", "_reduce_shard_value", "_partition_value")


class Placement:
    """The base of `Replicate`, `Shard`, `Flat` and `Partial`. Other subclasses are refused.

    A placement equals PyTorch's of the same meaning, and has the same hash.
    """

    def __eq__(self, other: object) -> bool:
        if type(other) is type(self):
            return vars(self) == vars(other)
        ours = equivalent(other)
        return NotImplemented if ours is None else self == ours

    def __hash__(self) -> int:
        if isinstance(self, Shard):
            return hash(self.dim)
        if isinstance(self, Partial):
            return 1 + hash(self.reduce_op)
        return hash(self.offsets) if isinstance(self, Flat) else -1

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


@dataclass(frozen=True, eq=False)
class Replicate(Placement):
    """Every rank along the axis holds the same values."""


@dataclass(frozen=True, eq=False)
class Partial(Placement):
    """The values are the sum, avg, max or min of what the ranks along the axis hold."""

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in REDUCTIONS:
            raise InvalidValueError(f"Partial takes one of {REDUCTIONS}, not {self.reduce_op!r}")

    def __repr__(self) -> str:
        return f"Partial({self.reduce_op!r})"

    def __getattr__(self, name: str) -> Any:
        """Has the methods of PyTorch's `Partial`, for a DTensor's `grad_placements=`."""
        pytorchs = sys.modules.get("torch.distributed.tensor")
        if pytorchs is None or name not in _PARTIAL_METHODS:
            raise AttributeError(f"Partial has no attribute {name!r}")
        return getattr(pytorchs.Partial(self.reduce_op), name)


@dataclass(frozen=True, eq=False)
class Shard(Placement):
    """One dim is split along the axis, by default into `torch.chunk`'s sizes.

    Args:
        sizes: each rank's length along the dim.
        multiple_of: cut only between blocks of this length, such as attention heads.
        sections: the lengths of fused parts, such as q, k and v. Each is split on its own, and a
            rank holds its share of each, joined along the dim.
    """

    dim: int
    sizes: Sequence[int] | None = field(default=None, kw_only=True)
    multiple_of: int = field(default=1, kw_only=True)
    sections: Sequence[int] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("dim", "multiple_of"):
            object.__setattr__(self, name, as_int(getattr(self, name), f"Shard's {name}"))
        for name in ("sizes", "sections"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_sizes(values, f"Shard's {name}"))
        if self.multiple_of < 1:
            raise InvalidValueError(f"{self}: multiple_of must be at least 1")
        if self.sizes is not None and self.sections is not None:
            raise InvalidValueError(f"{self}: give sizes or sections, not both")
        cuts = list(itertools.accumulate(self.sizes or ()))
        if any(cut % self.multiple_of and cut < cuts[-1] for cut in cuts):
            raise InvalidValueError(f"{self}: the sizes cut a block of {self.multiple_of}")

    def __repr__(self) -> str:
        options = {
            "sizes": None if self.sizes is None else list(self.sizes),
            "multiple_of": None if self.multiple_of == 1 else self.multiple_of,
            "sections": None if self.sections is None else list(self.sections),
        }
        given = "".join(f", {name}={value}" for name, value in options.items() if value is not None)
        return f"Shard({self.dim}{given})"


@dataclass(frozen=True, eq=False)
class Flat(Placement):
    """The flattened tensor is split into ranges: even ones, or ones that start at `offsets`."""

    offsets: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.offsets is None:
            return
        offsets = as_sizes(self.offsets, "Flat's offsets")
        object.__setattr__(self, "offsets", offsets)
        if offsets[:1] != (0,) or list(offsets) != sorted(offsets):
            raise InvalidValueError(f"{self}: the offsets must start at 0 and never decrease")

    def __repr__(self) -> str:
        return "Flat()" if self.offsets is None else f"Flat(offsets={list(self.offsets)})"


def equivalent(theirs: Any) -> Placement | None:
    """Our placement that means the same as one of PyTorch's, if there is one."""
    if not type(theirs).__module__.startswith("torch."):
        return None
    kind = type(theirs).__name__  # subclasses, such as partial norms, mean something else
    if kind == "Replicate":
        return Replicate()
    if kind == "Shard":
        return Shard(theirs.dim)
    if kind == "Partial" and theirs.reduce_op in REDUCTIONS:
        return Partial(theirs.reduce_op)
    return None


@lru_cache(maxsize=1024)
def even_cuts(length: int, count: int, multiple_of: int = 1) -> tuple[int, ...]:
    """The `count + 1` positions at which `torch.chunk` would cut `length`, in whole blocks."""
    step = -(-length // (count * multiple_of)) * multiple_of
    return tuple(min(i * step, length) for i in range(count + 1))
