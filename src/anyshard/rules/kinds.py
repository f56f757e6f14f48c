"""The rules that only rename and rearrange."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.geometry.box import as_int, as_sizes
from anyshard.rules.patterns import pattern
from anyshard.rules.transforms import Scope
from anyshard.rules.views import View

Views = Mapping[str, View]

MOST_UNSTACKED = 1 << 20  # tensors in all
_MOST_GROUPS = 1024


class Rule(ABC):
    """The base of all rules. A rule replaces groups of keys with new keys and views."""

    def to_data(self) -> dict[str, Any]:
        """This rule as a file spells it."""
        fields = dict(vars(self))
        return {type(self).__name__.lower(): fields.pop("source"), **fields}

    @abstractmethod
    def groups(self, views: Views) -> list[list[str]]:
        """The keys that this rule applies to, in the groups that it handles together."""

    @abstractmethod
    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        """The keys and views that replace one group of keys."""


@dataclass(frozen=True)
class OnEachKey(Rule):
    """A rule that handles each matching key by itself."""

    source: str

    def __post_init__(self) -> None:
        pattern(self.source)

    def groups(self, views: Views) -> list[list[str]]:
        return [[key] for key in views if pattern(self.source).match(key) is not None]


@dataclass(frozen=True)
class Ignore(OnEachKey):
    """Sources that match are dropped, and targets that match need no source."""

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        return iter(())


@dataclass(frozen=True)
class Rename(OnEachKey):
    """`Rename("transformer.*", "*")` gives each matching key a new name."""

    to: str

    def __post_init__(self) -> None:
        check_blanks(self, self.source, [self.to])

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        yield renamed(keys[0], self.source, self.to), views[keys[0]]


@dataclass(frozen=True)
class Transpose(OnEachKey):
    """Swaps two dims. It must match something: a square matrix would not show that it didn't."""

    dims: Sequence[int] = (-2, -1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.dims, Sequence) or len(self.dims) != 2:
            raise InvalidValueError(f"{self}: dims must be the two dims to swap")
        object.__setattr__(self, "dims", tuple(as_int(dim, "a dim") for dim in self.dims))

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        yield keys[0], views[keys[0]].transposed(*self.dims)


@dataclass(frozen=True)
class Split(OnEachKey):
    """`Split("*.qkv", ["*.q", "*.k", "*.v"])`

    The lengths along `dim` are `sizes`, or else those of the targets, or else equal. With
    `interleaved`, the dim has that many equal groups, and each has a share of every part in turn.
    """

    to: Sequence[str]
    dim: int = 0
    sizes: Sequence[int] | None = None
    interleaved: int = 1

    def __post_init__(self) -> None:
        _check_groups(self, self.interleaved)
        object.__setattr__(self, "to", _several(self, self.to))
        check_blanks(self, self.source, self.to, self.dim)
        if self.sizes is not None:
            object.__setattr__(self, "sizes", as_sizes(self.sizes, "Split's sizes"))
            if len(self.sizes) != len(self.to):
                raise InvalidValueError(f"{self}: give one size for each part")

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        view, names = views[keys[0]], [renamed(keys[0], self.source, to) for to in self.to]
        dim, wanted = view.dim(self.dim), scope.wanted
        sizes = self.sizes or [view.shape[dim] // len(names)] * len(names)
        known = [wanted[n][dim] for n in names if n in wanted and len(wanted[n]) == len(view.shape)]
        if self.sizes is None and len(known) == len(names) and sum(known) == view.shape[dim]:
            sizes = known
        if sum(sizes) != view.shape[dim]:
            raise InvalidValueError(
                f"parts of {list(sizes)} don't make {view.shape[dim]}: set sizes"
            )
        shares = _shares(sizes, self.interleaved)
        scope.unstacked += self.interleaved - 1
        starts = [group * sum(shares) for group in range(self.interleaved)]
        for name, stop, share in zip(names, itertools.accumulate(shares), shares, strict=True):
            parts = [view.narrowed(dim, at + stop - share, at + stop) for at in starts]
            yield name, View.joined(parts, dim)


@dataclass(frozen=True)
class Fuse(Rule):
    """`Fuse(["*.q", "*.k", "*.v"], "*.qkv")` joins them along `dim`. It undoes a `Split`."""

    source: Sequence[str]
    to: str
    dim: int = 0
    interleaved: int = 1

    def __post_init__(self) -> None:
        _check_groups(self, self.interleaved)
        object.__setattr__(self, "source", _several(self, self.source))
        for source in self.source:
            check_blanks(self, source, [*self.source, self.to], self.dim)

    def groups(self, views: Views) -> list[list[str]]:
        patterns = list(map(pattern, self.source))
        matches = (p.match(key) for key in views for p in patterns)
        found = (
            tuple(p.fill(values) for p in patterns) for values in matches if values is not None
        )
        return list(map(list, dict.fromkeys(found)))

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        if absent := [key for key in keys if key not in views]:
            raise InvalidValueError(f"there is no {absent[0]!r}")
        parts = [views[key] for key in keys]
        shares = _shares([part.shape[part.dim(self.dim)] for part in parts], self.interleaved)
        pieces = [
            part.narrowed(self.dim, group * share, (group + 1) * share)
            for group in range(self.interleaved)
            for part, share in zip(parts, shares, strict=True)
        ]
        yield renamed(keys[0], self.source[0], self.to), View.joined(pieces, self.dim)


@dataclass(frozen=True)
class Stack(Rule):
    """`Stack("*.experts.{e}.w", "*.experts.w")` stacks them along a new `dim`.

    The one blank that `to` lacks numbers them, from 0 and with no gaps.
    """

    source: str
    to: str
    dim: int = 0

    def __post_init__(self) -> None:
        check_blanks(self, self.source, [self.to], self.dim)
        if len(set(pattern(self.source).blanks) - set(pattern(self.to).blanks)) != 1:
            raise InvalidValueError(f"{self}: `to` must lack exactly one blank, the number")

    def groups(self, views: Views) -> list[list[str]]:
        source, to = pattern(self.source), pattern(self.to)
        found: dict[str, list[str]] = {}
        for key in views:
            if (values := source.match(key)) is not None and self._number(key) is not None:
                found.setdefault(to.fill(values), []).append(key)
        return list(found.values())

    def _number(self, key: str) -> int | None:
        values = pattern(self.source).match(key) or {}
        (text,) = (v for blank, v in values.items() if blank not in pattern(self.to).blanks)
        return int(text) if text.isdecimal() else None

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        numbered = {self._number(key): views[key] for key in keys}
        if absent := [number for number in range(len(keys)) if number not in numbered]:
            raise InvalidValueError(f"there is no number {absent[0]}")
        layers = [numbered[number].unsqueezed(self.dim) for number in range(len(keys))]
        yield renamed(keys[0], self.source, self.to), View.joined(layers, self.dim)


@dataclass(frozen=True)
class Unstack(OnEachKey):
    """`Unstack("*.experts.w", "*.experts.{e}.w")` makes a tensor of each index along `dim`.

    The one blank that `source` lacks numbers them, from 0.
    """

    to: str
    dim: int = 0

    def __post_init__(self) -> None:
        as_int(self.dim, "a rule's dim")
        if len(set(pattern(self.to).blanks) - set(pattern(self.source).blanks)) != 1:
            raise InvalidValueError(f"{self}: `to` must have exactly one new blank, the number")

    def make(self, keys: list[str], views: Views, scope: Scope) -> Iterator[tuple[str, View]]:
        view, to = views[keys[0]], pattern(self.to)
        dim, values = view.dim(self.dim), pattern(self.source).match(keys[0]) or {}
        scope.unstacked += view.shape[dim]
        if scope.unstacked > MOST_UNSTACKED:
            raise InvalidValueError(f"it would make more than {MOST_UNSTACKED} tensors; check dim")
        for index in range(view.shape[dim]):
            name = to.fill(dict.fromkeys(to.blanks, str(index)) | values)
            yield name, view.narrowed(dim, index, index + 1).squeezed(dim)


def renamed(key: str, source: str, to: str) -> str:
    return pattern(to).fill(pattern(source).match(key) or {})


def _check_groups(rule: Rule, count: int) -> None:
    if not 1 <= as_int(count, "a rule's number of groups") <= _MOST_GROUPS:
        raise InvalidValueError(f"{rule}: interleaved is a number of groups, up to {_MOST_GROUPS}")


def _shares(sizes: Sequence[int], groups: int) -> list[int]:
    """How much of each part lies in each group."""
    if any(size % groups for size in sizes):
        raise InvalidValueError(f"parts of {list(sizes)} can't be shared among {groups} groups")
    return [size // groups for size in sizes]


def _several(rule: Rule, patterns: Sequence[str]) -> tuple[str, ...]:
    if isinstance(patterns, str) or not isinstance(patterns, Sequence) or not patterns:
        raise InvalidTypeError(f"{rule}: expected a list of patterns, not {patterns!r}")
    return tuple(patterns)


def check_blanks(rule: Rule, source: str, results: Sequence[str], dim: int = 0) -> None:
    as_int(dim, "a rule's dim")
    known = set(pattern(source).blanks)
    for result in results:
        if not known.issuperset(pattern(result).blanks):
            raise InvalidValueError(f"{rule}: {result!r} has a blank that {source!r} lacks")
