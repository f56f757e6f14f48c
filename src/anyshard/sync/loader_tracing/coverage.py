"""Finds weights that a loader passes over, as many do with a name that they don't know.

A published tensor that no rank reads is harmless by itself: it may be a stale buffer. So is a
parameter that stays unfilled: it may be frozen. Both together mean a weight that has not arrived.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from anyshard.errors import first_few
from anyshard.state.describe import LocalState
from anyshard.sync import adapter_keys
from anyshard.sync.loader_tracing.regions import Region, counts_within


class Coverage(NamedTuple):
    """What one rank's loader has left out."""

    unread: list[str]  # published tensors
    unfilled: list[str]  # targets, of which it writes less than all


def coverage_of(
    offered: Iterable[str], read: Collection[str], written: Iterable[Region], targets: LocalState
) -> Coverage:
    """A buffer counts as unfilled only if an unread tensor has its name: many are never loaded."""
    if not (unread := [key for key in offered if key not in read]):
        return Coverage([], [])
    names = {key.rpartition(".")[2] for key in unread}
    parts = [
        (key, part)
        for key, own in targets.parts()
        if not targets.leaves[key].is_buffer or key.rpartition(".")[2] in names
        for part in own
    ]
    counts = counts_within((part for _, part in parts), written)
    short = [key for (key, part), n in zip(parts, counts, strict=True) if n < part.numel()]
    return Coverage(unread, short)


def unread_by_all(ranks: Sequence[Coverage], twins: Mapping[str, str]) -> list[str]:
    """The tensors that no rank reads, under any of their keys. `twins` gives each key's first."""
    unread = set(twins).intersection(*(rank.unread for rank in ranks))
    read = {first for key, first in twins.items() if key not in unread}
    return [key for key, first in twins.items() if first not in read]


def complaint(
    unread: Sequence[str], unfilled: Sequence[str], adapters: Collection[str], strict: bool
) -> str | None:
    """The text of the error, if the loader has passed over weights, or any of `adapters`."""
    if lost := [key for key in unread if key in adapters]:
        return f"the loader does not take {lost[0]!r}. {adapter_keys.REMEDY}"
    listed = first_few([repr(key) for key in unread], 4)
    if not (strict and unread and unfilled):
        return None
    return (
        f"the loader passes over {listed}, while {first_few([repr(k) for k in unfilled], 4)} "
        "would keep old values. Give them the loader's names with a Rename rule; or, if they have "
        "no place in this engine, add an Ignore rule"
    )
