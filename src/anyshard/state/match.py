"""Pairs a catalog of sources with a catalog of targets: the moves that fill every target."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from anyshard.errors import AnyshardError, MismatchError, list_problems, name_ranks
from anyshard.geometry.box_map import BoxMap
from anyshard.move.dtypes import make_move
from anyshard.planner.schedule import Move
from anyshard.rules import Resolution, Rule, resolve
from anyshard.state.describe import Entry
from anyshard.state.walk import name_key


class Pair(NamedTuple):
    source: str
    target: str
    move: Move


def pair(
    have: Mapping[str, Entry], want: Mapping[str, Entry], rules: Sequence[Rule]
) -> tuple[list[Pair], Resolution]:
    """The moves, or a refusal that lists every target that they would not cover.

    Of a tied target's keys, the last one with a source wins, as in `load_state_dict`.
    """
    found = resolve(rules, *({key: e.shape for key, e in side.items()} for side in (have, want)))
    chosen = {want[key].owner: key for key in found.views}
    problems = list(found.problems)
    for key in found.missing:
        if want[key].owner not in chosen:
            ranks = name_ranks(want[key].sharding.mesh.ranks)
            hint = found.hint(key) if len(problems) < 20 else ""
            problems.append(f"{name_key(key)}, a target on {ranks}, has no source{hint}")
    if problems:
        idle = [f"note that {rule} matches nothing" for rule in found.idle]
        raise MismatchError(list_problems("the source does not fit the target:", idle + problems))
    return pairs_for(chosen.values(), have, want, found), found


def pairs_for(
    keys: Iterable[str], have: Mapping[str, Entry], want: Mapping[str, Entry], found: Resolution
) -> list[Pair]:
    return [
        Pair(source, key, _move(have[source], want[key], link, key))
        for key in keys
        for source, link in found.views[key].links
    ]


def _move(source: Entry, target: Entry, link: BoxMap, key: str) -> Move:
    try:
        move = make_move(source.shape, source.sharding, target.sharding, source.dtype, target.dtype)
    except AnyshardError as error:
        raise type(error)(f"{name_key(key)}: {error}") from None
    if source.shape == target.shape and link == BoxMap.whole(source.shape):
        return move
    return move._replace(into=(target.shape, link))
