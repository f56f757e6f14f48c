"""`LoaderPlan`: the copy plans of all of a job's ranks, merged into the targets of a pull."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.errors import MismatchError, UnsupportedError
from anyshard.geometry.box import Box
from anyshard.move.dtypes import dtype_name
from anyshard.move.program import accelerator_of
from anyshard.rules.transforms import is_scales
from anyshard.runtime import devices
from anyshard.state.describe import TARGET, GlobalState, LocalState
from anyshard.state.match import Match
from anyshard.state.transforms import result_specs
from anyshard.state.walk import flatten
from anyshard.sync import adapter_keys
from anyshard.sync.loader_tracing import coverage
from anyshard.sync.loader_tracing.copy_plan import CopyPlan, Offered, PlanValidator, plan_copies
from anyshard.sync.loader_tracing.coverage import Coverage
from anyshard.sync.loader_tracing.real_run import RealRun
from anyshard.sync.loader_tracing.side_effects import SideEffects
from anyshard.sync.loader_tracing.trace import Loader, LoaderTrace
from anyshard.sync.messages import PullOptions, Summary
from anyshard.sync.pull import whole_tensors

log = logging.getLogger("anyshard")

Picks = dict[str, tuple[str, Box]]
Weights = Iterator[tuple[str, torch.Tensor]]


class CacheKey(NamedTuple):
    """What a plan stays valid for, besides the publication's names, shapes and dtypes."""

    loader: Loader
    rules: list[dict[str, Any]]
    memory: Hashable

    @staticmethod
    def of(loader: Loader, options: PullOptions, targets: LocalState) -> CacheKey:
        parts = ((key, part) for key, each in targets.parts() for part in each)
        memory = tuple((k, p.data_ptr(), p.shape, p.stride(), p.dtype) for k, p in parts)
        return CacheKey(loader, options.rules, memory)


@dataclass
class LoaderPlan:
    """The boxes that ranks receive directly (`picks`), and the tensors streamed whole."""

    cache_key: CacheKey
    digest: str  # of the publication's summary
    reading: _Reading
    places: LocalState  # the memory of each of this rank's picks
    picks: Picks
    streamed: dict[str, list[int]]
    run_trace: Callable[[Offered], LoaderTrace]
    side_effects: SideEffects | None

    @property
    def copy_plan(self) -> CopyPlan:
        """This rank's."""
        return self.reading.copy_plan

    def applied_to(self, options: PullOptions) -> PullOptions:
        return msgspec.structs.replace(
            options,
            picks=self.picks,
            streamed=self.streamed,
            keeps_wrappers=self.reading.keeps_wrappers,
            refusal=self.complaint(options.strict),
        )

    def complaint(self, strict: bool) -> str | None:
        """Why the loader does not fit the publication, as far as that is known."""
        if isinstance(self.cache_key.loader, PlanValidator):
            return None
        reading = self.reading
        return coverage.complaint(reading.unread, reading.unfilled, reading.adapters, strict)

    def load(self, wholes: Weights, targets: LocalState) -> None:
        """Does the rest of the loader's work, once the boxes have landed in `targets`."""
        with torch.inference_mode():
            for place, value in self.copy_plan.fills:
                place.fill_(value)
        offered, effects = self.reading.offered, self.side_effects
        gets_all = self.copy_plan.needs_loader and len(self.copy_plan.streamed) == len(offered)
        if effects is not None and not gets_all and effects.are_due():
            with effects.noting():
                self.run_trace(offered)
        if not self.copy_plan.needs_loader:
            return
        with torch.no_grad():
            if self.reading.own is not None:
                self.cache_key.loader(pair for pair in wholes)
                return
            with (run := RealRun()).watching():
                self.cache_key.loader(run.weights(wholes))
        own = coverage.coverage_of(offered, run.used(), run.written, targets)
        self.reading = self.reading._replace(own=own)

    def share_findings(self, group: Group) -> None:
        """Tells the other ranks what a real run of the loader has shown, if any. Collective."""
        if not self.reading.is_known:
            self.reading = _shared(group, self.reading)

    def judge(self, group: Group, strict: bool) -> None:
        """After the first run of a loader that a trace could not follow, raises if it did not fit.

        Collective.
        """
        if not self.reading.is_known:
            self.share_findings(group)
            if (text := self.complaint(strict)) is not None:
                raise MismatchError(text)


class _Reading(NamedTuple):
    """What the loaders make of one spelling of the publication's keys."""

    keeps_wrappers: bool
    offered: Offered
    twins: dict[str, str]  # for each key, the first one with the same values
    adapters: frozenset[str]  # the keys of a PEFT adapter, unless the engine has one too
    copy_plan: CopyPlan
    own: Coverage | None  # None until the loader has come to its end
    # These are the same on all ranks.
    is_known: bool = False  # every rank has its `own`
    has_error: bool = False
    unread: Sequence[str] = ()
    unfilled: Sequence[str] = ()


def _shared(group: Group, reading: _Reading) -> _Reading:
    """`reading`, with what all the ranks have found. Collective."""
    own = reading.own, reading.copy_plan.error is not None
    answers = group.run("pull", lambda call: call.gather(own, tuple[Coverage | None, bool]))
    ranks = [found for (found, _), _ in answers if found is not None]
    if len(ranks) < len(answers):
        return reading._replace(has_error=any(has_error for (_, has_error), _ in answers))
    return reading._replace(
        is_known=True,
        unread=coverage.unread_by_all(ranks, reading.twins),
        unfilled=list(dict.fromkeys(key for rank in ranks for key in rank.unfilled)),
    )


def plan_together(
    group: Group,
    cache_key: CacheKey,
    into: Any,
    targets: LocalState,
    options: PullOptions,
    summary: bytes,
) -> LoaderPlan:
    """Traces each rank's loader, and merges the plans. Collective.

    The loader is given the keys without the prefixes of DDP and `torch.compile`, unless it does
    better with them. Ranks that pick the same box give it the same name, so it is sent as to
    replicas.
    """
    loader, have = cache_key.loader, Summary.of(summary).offered().state(0)
    effects = None if isinstance(loader, PlanValidator) else SideEffects(loader, into)
    run_trace = partial(
        LoaderTrace,
        loader,
        device=accelerator_of(targets.shards.values()) or devices.CPU,
        targets=[part for _, parts in targets.parts() for part in parts],
        into=into,
    )

    is_adapted = group.run("pull", partial(_on_any_rank, bool(adapter_keys.among(targets.tensors))))

    def read(keeps_wrappers: bool) -> _Reading:
        with group.refusing("pull"):
            spelled = msgspec.structs.replace(options, keeps_wrappers=keeps_wrappers)
            found, offered = whole_tensors(have, spelled, [0])
            if isinstance(loader, PlanValidator):
                loader.begin_trace()
            with effects.noting() if effects else nullcontext():
                copy_plan = plan_copies(partial(_keeping_scales, run_trace, found), offered)
            own = None
            if copy_plan.written is not None:
                written = [*copy_plan.written, *copy_plan.replaced]
                own = coverage.coverage_of(offered, copy_plan.read, written, targets)
            elif copy_plan.uses_threads or effects is None:  # a real run would tell us nothing
                own = Coverage([], [])
            twins = _twins(found, have)
            adapters = (
                [] if is_adapted else adapter_keys.after_rules(have.tensors, found.views, found)
            )
        return _shared(
            group, _Reading(keeps_wrappers, offered, twins, frozenset(adapters), copy_plan, own)
        )

    reading = read(keeps_wrappers=False)
    if have.bare_keys and effects and (reading.unread or not reading.is_known):
        reading = _better(reading, read(keeps_wrappers=True), group, have.bare_keys, targets)
    if reading.has_error:  # as many loaders do at a key that they don't know
        reading = reading._replace(unread=sorted(reading.adapters))
    copy_plan = reading.copy_plan
    with group.refusing("pull"):
        own, places, seen = Picks(), {}, Counter[str]()
        for key, box, place in copy_plan.placements:
            name = f"{key}{box} as {dtype_name(place.dtype)}"
            seen[name] += 1
            if seen[name] > 1:
                name += f" ({seen[name]})"
            own[name], places[name] = (key, box), place
        local = LocalState(flatten(places), TARGET)

    def share(call: Call) -> tuple[Picks, dict[str, list[int]]]:
        picks, streamed = Picks(), dict[str, list[int]]()
        indices = {rank: index for index, rank in enumerate(call.ranks)}
        for (some, keys), ranks in call.gather((own, copy_plan.streamed), tuple[Picks, list[str]]):
            picks |= some
            for key in keys:
                streamed.setdefault(key, []).extend(map(indices.__getitem__, ranks))
        return picks, {key: sorted(ranks) for key, ranks in streamed.items()}

    picks, streamed = group.run("pull", share)
    with group.refusing("pull"):
        if isinstance(loader, PlanValidator):
            shares = _shares(reading.offered, picks, streamed)
            loader.validate(copy_plan, shares, list(reading.unread))
    if copy_plan.fallback_reason is not None:
        log.warning(
            "every tensor is streamed to the loader, whole, since %s", copy_plan.fallback_reason
        )
    digest = xxhash.xxh3_128_hexdigest(summary)
    return LoaderPlan(cache_key, digest, reading, local, picks, streamed, run_trace, effects)


def _better(
    bare: _Reading, wrapped: _Reading, group: Group, keys: Collection[str], targets: LocalState
) -> _Reading:
    """The spelling that leaves the loaders less to pass over. Collective."""
    if bare.has_error != wrapped.has_error:
        return wrapped if bare.has_error else bare
    if bare.is_known and wrapped.is_known:
        return wrapped if len(wrapped.unread) < len(bare.unread) else bare
    is_alike = not targets.tensors.keys().isdisjoint(keys)  # the engine has the same wrappers
    return wrapped if group.run("pull", partial(_on_any_rank, is_alike)) else bare


def _on_any_rank(own: bool, call: Call) -> bool:
    return any(answer.value for answer in call.gather(own, bool))


def _twins(found: Match, have: GlobalState) -> dict[str, str]:
    sources, first = {**have.tensors, **result_specs(found.transforms)}, dict[Hashable, str]()
    return {key: first.setdefault(view.origin(sources), key) for key, view in found.views.items()}


def _keeping_scales(
    run_trace: Callable[[Offered], LoaderTrace], found: Match, offered: Offered
) -> LoaderTrace:
    """A trace, unless the loader would round scales that the values were quantised with."""
    trace = run_trace(offered)
    for key in sorted(trace.rounded):
        if any(map(is_scales, found.views[key].sources)):
            raise UnsupportedError(
                f"the loader would round the scales {key!r}, as to powers of two, but Quantize "
                "needs them as they are. Have the engine quantise the weight itself"
            )
    return trace


def _shares(offered: Offered, picks: Picks, streamed: Container[str]) -> dict[str, float]:
    """The tensors of which the ranks together take only a part, each with that as a fraction."""
    taken = Counter[str]()
    for key, box in set(picks.values()):
        taken[key] += box.numel
    shares = {key: count / math.prod(offered[key].shape) for key, count in taken.items()}
    return {key: share for key, share in shares.items() if share < 1 and key not in streamed}
