"""Casts that would spoil quantised weights, whose scales are known only by their names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from anyshard.move.dtypes import dtype_name

_SCALES = re.compile("scale|absmax|zero")
_NARROW = re.compile(r"float[48]|u?int8")
_WIDE = re.compile(r"b?float(16|32|64)")


def _homes(keys: Iterable[str]) -> dict[str, list[str]]:
    """The keys that look like quantisation scales, grouped by their module's prefix."""
    found: dict[str, list[str]] = {}
    for key in keys:
        home, _, name = key.rpartition(".")
        if _SCALES.search(name):
            found.setdefault(home, []).append(key)
    return found


def _scales_of(key: str, homes: Mapping[str, list[str]]) -> list[str]:
    beside = [*homes.get(key.rpartition(".")[0], ()), *homes.get(key, ())]
    return [other for other in beside if other != key]


def quantised(dtypes: Mapping[str, Any]) -> set[str]:
    """The keys of quantised weights and of their scales, which a `dtype=` must leave alone."""
    homes, found = _homes(dtypes), set[str]()
    if homes:
        for key, dtype in dtypes.items():
            is_packed = key.endswith(("qweight", "_packed"))
            if (is_packed or _NARROW.match(dtype_name(dtype))) and (
                scales := _scales_of(key, homes)
            ):
                found.update([key, *scales])
    return found


def warnings_of(
    casts: Iterable[tuple[str, str, Any, Any]], idle: Collection[str], is_wary: bool = False
) -> list[str]:
    """What to say about plain casts to or from a quantised dtype.

    Args:
        casts: the source, the target and their dtypes.
        idle: the keys that nothing takes or fills. A cast is suspect if one looks like its scale.
        is_wary: any cast to a quantised dtype is suspect, since a target may keep scales elsewhere.
    """
    homes, found = _homes(idle), dict[str, list[str]]()
    for source, target, before, after in (cast for cast in casts if cast[2] != cast[3]):
        old, new = dtype_name(before), dtype_name(after)
        if _WIDE.match(old) and _NARROW.match(new) and (is_wary or _scales_of(target, homes)):
            found.setdefault("Quantize", []).append(f"{target!r} is cast from {old} to {new}")
        elif _NARROW.match(old) and _WIDE.match(new) and _scales_of(source, homes):
            found.setdefault("Dequantize", []).append(f"{source!r} is cast from {old} to {new}")
    warnings = []
    for rule, lines in found.items():
        others = f", as are {len(lines) - 1} more" if len(lines) > 1 else ""
        warnings.append(
            f"{lines[0]} with no scale{others}. For a quantised weight that is wrong: add the rule "
            f"anyshard.rules.{rule}"
        )
    return warnings
