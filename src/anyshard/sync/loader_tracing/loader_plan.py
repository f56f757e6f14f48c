"""`LoaderPlan`: the copy plans of all of a job's ranks, merged into the targets of a pull."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Container, Hashable
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash

from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.geometry.box import Box
from anyshard.move.dtypes import dtype_name
from anyshard.move.program import accelerator_of
from anyshard.runtime import devices
from anyshard.state.describe import TARGET, LocalState
from anyshard.state.walk import flatten
from anyshard.sync.loader_tracing.copy_plan import CopyPlan, Offered, PlanValidator, plan_copies
from anyshard.sync.loader_tracing.trace import Loader, LoaderTrace
from anyshard.sync.messages import PullOptions, Summary
from anyshard.sync.pull import whole_tensors

log = logging.getLogger("anyshard")

Picks = dict[str, tuple[str, Box]]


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


class LoaderPlan(NamedTuple):
    """The boxes that ranks receive directly (`picks`), and the tensors streamed whole."""

    cache_key: CacheKey
    digest: str  # of the publication's summary
    copy_plan: CopyPlan  # this rank's
    places: LocalState  # the memory of each of this rank's picks
    picks: Picks
    streamed: dict[str, list[int]]

    def applied_to(self, options: PullOptions) -> PullOptions:
        return msgspec.structs.replace(options, picks=self.picks, streamed=self.streamed)

    @torch.inference_mode()
    def fill(self) -> None:
        for place, value in self.copy_plan.fills:
            place.fill_(value)


def plan_together(
    group: Group,
    cache_key: CacheKey,
    into: Any,
    targets: LocalState,
    options: PullOptions,
    summary: bytes,
) -> LoaderPlan:
    """Traces each rank's loader, and merges the plans. Collective.

    Ranks that pick the same box give it the same name, so it is sent as to replicas.
    """
    with group.refusing("pull"):
        _, offered = whole_tensors(Summary.of(summary).state(0), options, [0])
        run_trace = partial(
            LoaderTrace,
            cache_key.loader,
            device=accelerator_of(targets.shards.values()) or devices.CPU,
            targets=[part for _, parts in targets.parts() for part in parts],
            into=into,
        )
        if isinstance(loader := cache_key.loader, PlanValidator):
            loader.begin_trace()
        copy_plan = plan_copies(run_trace, offered)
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
            loader.validate(copy_plan, _cut_short(offered, picks, streamed))
    if copy_plan.fallback_reason is not None:
        log.warning(
            "every tensor is streamed to the loader, whole, since %s", copy_plan.fallback_reason
        )
    return LoaderPlan(
        cache_key, xxhash.xxh3_128_hexdigest(summary), copy_plan, local, picks, streamed
    )


def _cut_short(offered: Offered, picks: Picks, streamed: Container[str]) -> list[str]:
    taken = Counter[str]()
    for key, box in set(picks.values()):
        taken[key] += box.numel
    return [k for k, n in taken.items() if n < math.prod(offered[k].shape) and k not in streamed]
