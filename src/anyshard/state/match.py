"""Matches the tensors that exist with those that are wanted, by their keys and the rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyshard.errors import AnyshardError, MismatchError, list_problems, name_ranks
from anyshard.geometry.box import Shape
from anyshard.geometry.box_map import BoxMap
from anyshard.move.dtypes import dtype_name, make_move
from anyshard.planner.schedule import Move
from anyshard.rules import Resolution, Rule, View, resolve
from anyshard.rules.resolution import Edit
from anyshard.rules.transforms import real_sources
from anyshard.state import casts, four_bit
from anyshard.state.describe import GlobalState, GlobalTensor
from anyshard.state.transforms import infer_dtypes, result_specs
from anyshard.state.walk import name_key

Tensors = Mapping[str, GlobalTensor]
Names = Mapping[str, str]  # for some keys, the names that they go by


@dataclass
class Match(Resolution):
    """A resolution that knows about ties: a tied target is missing only if all its keys are."""

    chosen: dict[str, str] = field(default_factory=dict)  # by its owner, the key to fill each by

    def notes(self) -> list[str]:
        """Lines for an error message about the rules that did nothing."""
        return [f"note that {rule} matches nothing" for rule in self.idle]

    def chosen_views(self) -> dict[str, View]:
        return {key: self.views[key] for key in self.chosen.values()}

    def plain_casts(self, have: Mapping[str, Any], want: Tensors) -> list[casts.Cast]:
        """The copies into `want` that change a dtype, where no rule computes the values."""
        found = (
            casts.Cast(source, key, dtype_name(have[source].dtype), dtype_name(want[key].dtype))
            for key, view in self.views.items()
            if key in want
            for source in dict.fromkeys(view.sources)
            if source in have
        )
        return [cast for cast in found if cast.before != cast.after]

    def check_casts(
        self, have: Mapping[str, Any], want: Tensors, may_round_scales: bool = False
    ) -> None:
        """Raises if a cast into `want` would change what a quantised weight stands for."""
        if plain := self.plain_casts(have, want):
            taken = {s for view in self.views.values() for s in real_sources(view, self.transforms)}
            left_out = have.keys() - taken, want.keys() - self.views.keys()
            dtypes = {key: tensor.dtype for key, tensor in have.items()}
            casts.check(plain, dtypes, want, left_out, may_round_scales)

    def check_four_bit_scales(self, have: Tensors, want: Tensors) -> None:
        """Raises if a 4-bit weight's packed bits would end up beside other scales, or none."""
        if all(tensor.scales is None for tensor in (*have.values(), *want.values())):
            return
        pairs = [
            (source, key)
            for key, view in self.views.items()
            if key in want
            for source in real_sources(view, self.transforms)
        ]
        taken = {source for source, _ in pairs}
        parted = [
            name_key(key)
            for source, key in pairs
            if have[source].scales != want[key].scales and source + four_bit.ABSMAX not in taken
        ]
        if parted:
            headline = (
                "these 4-bit weights would arrive without their scales. Move them only between "
                "modules that were quantised alike from one base, or add an Ignore rule:"
            )
            raise MismatchError(list_problems(headline, list(dict.fromkeys(parted))))


def match(
    have: Mapping[str, Shape],
    want: Tensors | None,
    rules: Sequence[Rule],
    source_names: Names | None = None,
    target_names: Names | None = None,
    edit: Edit | None = None,
) -> Match:
    """Finds the source of each target. It never raises: the caller decides what is an error.

    Of a tied target's keys, the last one with a source is chosen, as in `load_state_dict`.
    With no `want`, the targets are everything that the rules leave.
    """
    if want is None:
        found = Match(**vars(resolve(rules, have, None, source_names)))
        found.chosen = {key: key for key in found.views}
        return found
    keys = {target_names.get(key, key): key for key in want} if target_names else None
    named = {name: want[key] for name, key in keys.items()} if keys else want
    shapes = {name: tensor.shape for name, tensor in named.items()}
    found = Match(**vars(resolve(rules, have, shapes, source_names, edit)))
    if keys:
        found.views = {keys[name]: view for name, view in found.views.items()}
        found.missing = [keys[name] for name in found.missing]
    found.chosen = {want[key].owner: key for key in found.views}
    found.missing = [key for key in found.missing if want[key].owner not in found.chosen]
    return found


def match_states(
    have: GlobalState,
    want: GlobalState | None,
    rules: Sequence[Rule],
    strict: bool = False,
    name: Callable[[Iterable[int]], str] = name_ranks,
    keeps_wrappers: bool = False,
) -> Match:
    """Matches two live states, or raises if a target has no source.

    With `strict`, it also raises if a source has no target. The keys of a wrapped module may be
    meant with their prefixes or without, so it tries both, and takes the spelling that more rules
    apply to and that fits best. With no `want` to fit, that is the one without the prefixes, unless
    `keeps_wrappers`.
    """
    shapes = {key: tensor.shape for key, tensor in have.tensors.items()}
    tries = [
        match(shapes, want and want.tensors, rules, source_names, target_names)
        for source_names in _spellings(have)
        for target_names in (_spellings(want) if want else [None])
    ]

    def faults(found: Match) -> int:
        left = _left_over(have.tensors, found) if strict else ()
        return len(found.problems) + len(found.missing) + len(left)

    in_order = tries if want is not None or keeps_wrappers else tries[::-1]
    found = min(in_order, key=lambda found: (len(found.idle), faults(found)))
    if faults(found) and not faults(tries[0]):
        found = tries[0]
    problems = list(found.problems)
    for key in found.missing:
        assert want is not None
        ranks = name(want.tensors[key].sharding.mesh.ranks)
        hint = found.hint(key) if len(problems) < 20 else ""
        problems.append(f"{name_key(key)}, a target on {ranks}, has no source{hint}")
    if problems:
        headline = "the source does not fit the target:"
        raise MismatchError(list_problems(headline, found.notes() + problems))
    if strict and (left := _left_over(have.tensors, found)):
        headline = "the target has no place for these; add an Ignore rule, or pass strict=False:"
        raise MismatchError(list_problems(headline, list(map(name_key, left))))
    uses = ((view, want and want.tensors[key].dtype) for key, view in found.views.items())
    found.transforms = infer_dtypes(found.transforms, have.tensors, uses)
    return found


def _spellings(state: GlobalState) -> list[Names | None]:
    """The keys as they are, and without their wrappers, unless two would then be the same."""
    bare = state.bare_keys
    if bare and len({bare.get(key, key) for key in state.tensors}) == len(state.tensors):
        return [None, bare]
    return [None]


def _left_over(have: Tensors, found: Match) -> list[str]:
    """The sources that nothing takes, except those that are tied to one that is taken."""
    if not found.unused:
        return []
    transforms = found.transforms
    taken = {s for view in found.chosen_views().values() for s in real_sources(view, transforms)}
    owners = {have[source].owner for source in taken}
    tied = {key for key, tensor in have.items() if tensor.owner in owners} - taken
    return [
        key
        for key, view in found.unused.items()
        if not tied.issuperset(real_sources(view, transforms))
    ]


def untied_sources(have: Tensors, want: Tensors, found: Match) -> list[str]:
    """The keys of tied targets whose sources are not tied, and so might differ."""
    origins: dict[str, dict[Hashable, str]] = {}
    sources = {**have, **result_specs(found.transforms)}
    for key, view in found.views.items():
        origins.setdefault(want[key].owner, {})[view.origin(sources)] = key
    return [key for keys in origins.values() if len(keys) > 1 for key in keys.values()]


class Pair(NamedTuple):
    """A move from the source with one key into the target with another."""

    source: str
    target: str
    move: Move


def pair_up(views: Mapping[str, View], have: Tensors, want: Tensors) -> list[Pair]:
    """The moves that fill the keys of `views`. Tensors that move alike share one `Move`."""
    moves: dict[Hashable, Move] = {}
    pairs = []
    for key, view in views.items():
        new = want[key]
        for source, box_map in view.box_maps:
            old = have[source]
            ends = old.sharding.digest, new.sharding.digest, old.dtype, new.dtype
            if (move := moves.get(kind := (ends, old.shape, new.shape, box_map))) is None:
                move = moves[kind] = _move(old, new, box_map, key)
            pairs.append(Pair(source, key, move))
    return pairs


def _move(source: GlobalTensor, target: GlobalTensor, box_map: BoxMap, key: str) -> Move:
    try:
        move = make_move(source.shape, source.sharding, target.sharding, source.dtype, target.dtype)
    except AnyshardError as error:
        raise type(error)(f"{name_key(key)}: {error}") from None
    if source.shape == target.shape and box_map == BoxMap.whole(source.shape):
        return move
    return move._replace(into=(target.shape, box_map))
