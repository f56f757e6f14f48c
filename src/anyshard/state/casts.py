"""Casts that would spoil quantised weights, whose scales are known only by their names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from anyshard.errors import MismatchError, list_problems
from anyshard.move.dtypes import dtype_name, named_dtype

_SCALES = re.compile("scale|absmax|zero|quant_map|quant_offset|^SCB$")
_NARROW = re.compile(r"float[48]|u?int8")
_WIDE = re.compile(r"b?float(16|32|64)")


class Cast(NamedTuple):
    """A copy from one key to another, between the dtypes with these names."""

    source: str
    target: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.source!r} would be cast from {self.before} to {self.after}"


class _ScaleNames:
    """Finds the keys of a state that look like a weight's quantisation scales."""

    def __init__(self, keys: Collection[str]) -> None:
        self._by_owner: dict[str, list[str]] = {}  # by the key of a weight, or else of a module
        for key in keys:
            module, _, name = key.rpartition(".")
            if found := _SCALES.search(name):
                weight = key.removesuffix(name) + name[: found.start()].rstrip("_")
                self._by_owner.setdefault(weight if weight in keys else module, []).append(key)

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def of(self, key: str, dtype: str) -> list[str]:
        """The scales of the tensor with this key and dtype."""
        module, _, name = key.rpartition(".")
        is_weight = dtype != "uint8" or "weight" in name or "block" in name  # else a mask, say
        beside = self._by_owner.get(module, []) if is_weight else []
        return [other for other in (*self._by_owner.get(key, ()), *beside) if other != key]


def quantised(dtypes: Mapping[str, Any]) -> set[str]:
    """The keys of quantised weights and of their scales, which a `dtype=` must leave alone."""
    names, found = _ScaleNames(dtypes), set[str]()
    if names:
        for key, dtype in dtypes.items():
            is_packed = key.endswith(("qweight", "_packed"))
            name = dtype_name(dtype)
            if (is_packed or _NARROW.match(name)) and (scales := names.of(key, name)):
                found.update([key, *scales])
    return found


def check(
    casts: Iterable[Cast],
    sources: Mapping[str, Any],
    targets: Collection[str],
    left_out: tuple[Collection[str], Collection[str]],
    may_round_scales: bool = False,
) -> None:
    """Refuses casts that part quantised values from their scales, or that round either.

    Args:
        sources: the dtype of each.
        left_out: the sources that nothing takes, and the targets that nothing fills.
        may_round_scales: the casts are those that an engine's own loader makes.
    """
    of_sources, of_targets, kept = _ScaleNames(sources), _ScaleNames(targets), quantised(sources)
    problems = []
    for cast in casts:
        unfilled = [key for key in of_targets.of(cast.target, cast.after) if key in left_out[1]]
        untaken = [key for key in of_sources.of(cast.source, cast.before) if key in left_out[0]]
        is_the_loaders_choice = may_round_scales and _WIDE.match(cast.after)
        if _is_quantising(cast) and unfilled:
            problems.append(f"{cast}, while {unfilled[0]!r} stays as it is; add a Quantize rule")
        elif _NARROW.match(cast.before) and _WIDE.match(cast.after) and untaken:
            problems.append(f"{cast} without {untaken[0]!r}; add a Dequantize rule")
        elif cast.source in kept and not (_is_exact(cast) or is_the_loaders_choice):
            problems.append(
                f"{cast}, which rounds it; give the target its dtype, or add a Dequantize and a "
                "Quantize rule"
            )
    if problems:
        headline = "these casts would change a quantised weight (see anyshard.rules):"
        raise MismatchError(list_problems(headline, problems))


def warnings_of(casts: Iterable[Cast]) -> list[str]:
    """What to say about casts to a quantised dtype, for a target that may keep scales elsewhere."""
    if not (found := list(filter(_is_quantising, casts))):
        return []
    others = f", as would {len(found) - 1} more" if len(found) > 1 else ""
    return [
        f"{found[0]} with no scale{others}. If the target is a quantised weight, add the rule "
        "anyshard.rules.Quantize"
    ]


def _is_quantising(cast: Cast) -> bool:
    return bool(_WIDE.match(cast.before) and _NARROW.match(cast.after))


def _is_exact(cast: Cast) -> bool:
    """Whether the new dtype has every value of the old one."""
    if _NARROW.match(cast.before) or _NARROW.match(cast.after):
        is_out_of_range = (cast.before, cast.after) == ("float8_e8m0fnu", "float16")
        return named_dtype(cast.after).itemsize > 1 and not is_out_of_range
    after = named_dtype(cast.after)
    return torch.promote_types(named_dtype(cast.before), after) == after
