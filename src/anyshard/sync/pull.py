"""The plan of a pull. Every rank of both jobs works out the same one from the same documents."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard.errors import InvalidValueError, MismatchError, name_ranks
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import dtype_name, make_move, named_dtype
from anyshard.move.program import Program
from anyshard.planner.batches import batches
from anyshard.rules import View, as_rules
from anyshard.rules.patterns import pattern
from anyshard.rules.transforms import WIDE, is_quantised, real_sources
from anyshard.state import casts
from anyshard.state.describe import GlobalState, GlobalTensor
from anyshard.state.match import Match, match, match_states, untied_sources
from anyshard.state.transfer_program import TransferProgram
from anyshard.state.transforms import infer_dtypes, result_specs
from anyshard.state.walk import name_key
from anyshard.sync import adapter_keys
from anyshard.sync.messages import Derivation, PullOptions, Summary


class Sides(NamedTuple):
    """How many ranks each of the two jobs has. A job that pulls from itself has 0 publishers."""

    publishers: int
    subscribers: int

    def name(self, ranks: Iterable[int]) -> str:
        listed = list(ranks)
        sides = {
            "publisher": [rank for rank in listed if rank < self.publishers],
            "subscriber": [rank - self.publishers for rank in listed if rank >= self.publishers],
        }
        return " and ".join(f"the {side}'s {name_ranks(own)}" for side, own in sides.items() if own)


class TargetBatch:
    """Targets that are filled together.

    Between hosts, a target's replicas each get a share from the publisher and then swap shares, so
    that the publisher sends each element once.
    """

    def __init__(self, keys: list[str], plan: PullPlan) -> None:
        self.keys = keys
        views = {key: plan.views[key] for key in keys if key not in plan.twins}
        self.filled = list(views)
        self.links = [
            (s, key) for key, v in views.items() for s in real_sources(v, plan.transforms)
        ]
        want = {key: plan.want[key] for key in views}
        shardings = {tensor.sharding for tensor in want.values()}
        shares = {s: s.without_replicas() if plan.swaps else s for s in shardings}
        shared = {
            k: msgspec.structs.replace(t, sharding=shares[t.sharding]) for k, t in want.items()
        }
        self.transfer = TransferProgram(views, plan.have, shared, plan.transforms, plan.cap)
        swaps = {
            key: make_move(t.shape, shares[t.sharding], t.sharding, t.dtype, t.dtype)
            for key, t in want.items()
            if shares[t.sharding] != t.sharding
        }
        self.swapped, self.swap = list(swaps), Program(list(swaps.values()))


class PullPlan:
    """The moves of a pull. Making it raises if the two states don't fit.

    `placed` fills the subscriber's own tensors, of which a stream has none. Each of `streamed` then
    fills new, whole tensors.
    """

    def __init__(
        self,
        held: Summary,
        wanted: Summary | None,
        options: PullOptions,
        sides: Sides,
        is_one_host: bool,
    ) -> None:
        if options.refusal is not None:
            raise MismatchError(options.refusal)
        offered = held.offered()
        if options.is_copy and wanted is not None:
            wanted = wanted.only(offered.rows)
        have, want = offered.state(0), wanted.state(sides.publishers) if wanted else None
        self.options, self.have = options, have.tensors
        self.swaps = not (is_one_host or options.delta)  # a swap would send whole shares
        self.twins: dict[str, str] = {}  # for streamed keys, an earlier one with the same values
        wholes: dict[str, GlobalTensor] = {}
        must_equal, tied_views = dict[str, GlobalTensor](), dict[str, View]()
        if want is None or options.picks is not None:
            found, wholes = whole_tensors(
                have, options, range(sides.publishers, sum(sides)), offered.float32
            )
            must_equal = _tied(wholes, options.tied)
            tied_views = {key: found.views[key] for key in must_equal}
            if want is not None:
                found, wholes = _for_a_loader(have, found, wholes, options, sides)
        else:
            found = _match(have, want, options, sides)
        self.views, self.transforms = found.views, found.transforms
        self.want = (want.tensors if want else {}) | wholes
        # A stream's tensors take half of the cap, and staging the other half.
        self.cap = options.max_buffer_bytes // (2 if wholes else 1)
        found.check_casts(self.have, self.want, may_round_scales=options.picks is not None)
        found.check_four_bit_scales(self.have, self.want)
        self.warnings = casts.warnings_of(found.plain_casts(self.have, self.want)) if want else []
        self.tied_targets = self.want | must_equal
        every = Match(self.views | tied_views, transforms=self.transforms)
        untied = {
            key: every.views[key] for key in untied_sources(self.have, self.tied_targets, every)
        }
        if held.derivation is not None:
            self._derive(held.derivation, held.state(0).tensors)
            untied = {key: view.substituted(held.derivation.views) for key, view in untied.items()}
        self.placed = TargetBatch([key for key in found.chosen.values() if key not in wholes], self)
        self._check()
        self.untied = (
            TransferProgram(untied, self.have, self.tied_targets, self.transforms, self.cap)
            if untied
            else None
        )
        self.streamed = [TargetBatch(keys, self) for keys in self._in_batches(wholes)]
        self.device_types = {
            key: held.device_types[next(real_sources(self.views[key], self.transforms), first)]
            for first in list(self.have)[:1]
            for key in wholes
        }
        self._last_part: tuple[Collection[str], TargetBatch] | None = None

    def _derive(self, derivation: Derivation, held: dict[str, GlobalTensor]) -> None:
        """Restates the views and the transforms in terms of what the publisher holds."""
        definitions = derivation.views
        self.have = held
        self.views = {key: view.substituted(definitions) for key, view in self.views.items()}
        self.transforms = infer_dtypes(derivation.transforms, held, ()) | {
            key: each._replace(inputs=tuple(view.substituted(definitions) for view in each.inputs))
            for key, each in self.transforms.items()
        }

    def _check(self) -> None:
        for key, tensor in self.want.items():
            if tensor.sharding.is_partial:
                raise InvalidValueError(f"the target {name_key(key)} cannot be partial")
        if self.options.verify:
            for view in self.views.values():
                for source in real_sources(view, self.transforms):
                    if self.have[source].sharding.is_partial:
                        raise InvalidValueError(
                            f"{name_key(source)} is partial, so it can't be verified"
                        )

    def _in_batches(self, wholes: Mapping[str, GlobalTensor]) -> Iterable[list[str]]:
        """Whole tensors within the cap. A larger one goes alone, and tied ones travel once."""
        sources, first = {**self.have, **result_specs(self.transforms)}, dict[Hashable, str]()
        for key, t in wholes.items():
            alike = self.views[key].origin(sources), t.shape, t.dtype, t.sharding
            if (earlier := first.setdefault(alike, key)) != key:
                self.twins[key] = earlier
        sizes = {key: math.prod(t.shape) * t.dtype.itemsize for key, t in wholes.items()}
        return batches(wholes, sizes.__getitem__, self.cap)

    def part(self, targets: Collection[str]) -> TargetBatch:
        """The bucket that fills just these of the subscriber's own tensors."""
        if self._last_part is None or self._last_part[0] != targets:
            self._last_part = (
                targets,
                TargetBatch([k for k in self.placed.keys if k in targets], self),
            )
        return self._last_part[1]


def _tied(wholes: Mapping[str, GlobalTensor], patterns: Sequence[str]) -> dict[str, GlobalTensor]:
    """The tensors that the patterns match, with one owner for those of each shape."""
    owners: dict[Hashable, str] = {}
    return {
        key: msgspec.structs.replace(tensor, owner=owners.setdefault(tensor.shape, key))
        for key, tensor in wholes.items()
        if any(pattern(text).match(key) is not None for text in patterns)
    }


def _match(have: GlobalState, want: GlobalState, options: PullOptions, sides: Sides) -> Match:
    """Matches the two states. An adapter is left out only by an `Ignore` rule."""
    rules = as_rules(options.rules)
    if adapter_keys.among(have.tensors) and not adapter_keys.among(want.tensors):
        shapes = {key: tensor.shape for key, tensor in have.tensors.items()}
        tries = [
            match(shapes, want.tensors, rules, names, want.bare_keys)
            for names in (None, have.bare_keys)
        ]
        left = [adapter_keys.after_rules(have.tensors, each.unused, each) for each in tries]
        if all(left):
            raise MismatchError(f"nothing takes {left[0][0]!r}. {adapter_keys.REMEDY}")
    return match_states(have, want, rules, options.strict, sides.name)


def whole_tensors(
    have: GlobalState,
    options: PullOptions,
    ranks: Iterable[int],
    float32: Mapping[str, list[str]] | None = None,
) -> tuple[Match, dict[str, GlobalTensor]]:
    """The tensors of a stream: all that the rules leave, whole on each of `ranks`.

    `float32` is as in a `Summary`.
    """
    rules = as_rules(options.rules)
    found = match_states(have, None, rules, keeps_wrappers=options.keeps_wrappers)
    sources: dict[str, Any] = {**have.tensors, **result_specs(found.transforms)}
    dtypes = {
        key: _joint_dtype(
            key, {dtype_name(sources[s].dtype) for s in view.sources or list(sources)[:1]}
        )
        for key, view in found.views.items()
    }
    if options.dtype is not None:
        cast, kept = named_dtype(options.dtype), casts.quantised(dtypes)
        at_source = casts.quantised({key: t.dtype for key, t in have.tensors.items()})
        half = "float16" if cast == torch.float16 else "bfloat16"
        precise = set((float32 or {}).get(half, ()) if cast.itemsize <= 2 else ())
        for key, view in found.views.items():
            is_kept = key in kept or is_quantised(view, found.transforms)
            if dtypes[key].is_floating_point and not is_kept and at_source.isdisjoint(view.sources):
                is_precise = not precise.isdisjoint(real_sources(view, found.transforms))
                dtypes[key] = torch.float32 if is_precise else cast
    everyone = Sharding.replicated(ranks)
    return found, {
        key: GlobalTensor((key,), key, view.shape, dtypes[key], everyone)
        for key, view in found.views.items()
    }


def _joint_dtype(key: str, names: set[str]) -> torch.dtype:
    """The dtype that holds all the parts of a tensor that rules have joined."""
    if len(names) > 1 and not names.issubset(WIDE):
        raise MismatchError(
            f"the rules join {' and '.join(sorted(names))} in {key!r}; Dequantize the parts first, "
            "or leave them apart"
        )
    return functools.reduce(torch.promote_types, map(named_dtype, names))


def _for_a_loader(
    have: GlobalState,
    found: Match,
    wholes: Mapping[str, GlobalTensor],
    options: PullOptions,
    sides: Sides,
) -> tuple[Match, dict[str, GlobalTensor]]:
    """The boxes that a loader copies, and the tensors that some ranks' loaders need whole."""
    views: dict[str, View] = {
        name: found.views[key].window(box) for name, (key, box) in (options.picks or {}).items()
    }
    takers = {
        tuple(ranks): Sharding.replicated(sides.publishers + rank for rank in ranks)
        for ranks in options.streamed.values()
    }
    streamed = {
        key: msgspec.structs.replace(tensor, sharding=takers[tuple(options.streamed[key])])
        for key, tensor in wholes.items()
        if key in options.streamed
    }
    views |= {key: found.views[key] for key in streamed}
    transforms = infer_dtypes(
        found.transforms, have.tensors, [(view, None) for view in views.values()]
    )
    return Match(views, transforms=transforms, chosen={key: key for key in views}), streamed
