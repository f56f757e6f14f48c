"""`Layout`: what all of a job's ranks have learned from their loaders, in the terms of a pull."""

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
from anyshard.sync.documents import PullOptions, Summary
from anyshard.sync.learning.lesson import Examiner, Lesson, Offered, learn
from anyshard.sync.learning.rehearsal import Loader, Rehearsal
from anyshard.sync.pull import whole_tensors

log = logging.getLogger("anyshard")

Picks = dict[str, tuple[str, Box]]


class Premises(NamedTuple):
    """What a lesson holds for, besides the publication's names, shapes and dtypes."""

    loader: Loader
    rules: list[dict[str, Any]]
    memory: Hashable

    @staticmethod
    def of(loader: Loader, options: PullOptions, targets: LocalState) -> Premises:
        parts = ((key, part) for key, each in targets.parts() for part in each)
        memory = tuple((k, p.data_ptr(), p.shape, p.stride(), p.dtype) for k, p in parts)
        return Premises(loader, options.rules, memory)


class Layout(NamedTuple):
    premises: Premises
    digest: str  # of the publication's summary
    lesson: Lesson  # this rank's
    places: LocalState  # the memory of each of this rank's picks
    picks: Picks
    streamed: dict[str, list[int]]

    def applied_to(self, options: PullOptions) -> PullOptions:
        return msgspec.structs.replace(options, picks=self.picks, streamed=self.streamed)

    @torch.inference_mode()
    def fill(self) -> None:
        for place, value in self.lesson.fills:
            place.fill_(value)


def learn_together(
    group: Group,
    premises: Premises,
    into: Any,
    targets: LocalState,
    options: PullOptions,
    summary: bytes,
) -> Layout:
    """Collective. Ranks that pick the same box give it one name, and so are its replicas."""
    with group.refusing("pull"):
        _, offered = whole_tensors(Summary.of(summary).state(0), options, [0])
        rehearse = partial(
            Rehearsal,
            premises.loader,
            device=accelerator_of(targets.shards.values()) or devices.CPU,
            targets=[part for _, parts in targets.parts() for part in parts],
            into=into,
        )
        if isinstance(loader := premises.loader, Examiner):
            loader.rehearsing()
        lesson = learn(rehearse, offered)
        own, places, seen = Picks(), {}, Counter[str]()
        for key, box, place in lesson.placements:
            name = f"{key}{box} as {dtype_name(place.dtype)}"
            seen[name] += 1
            name += f" ({seen[name]})" * (seen[name] > 1)
            own[name], places[name] = (key, box), place
        local = LocalState(flatten(places), TARGET)

    def share(call: Call) -> tuple[Picks, dict[str, list[int]]]:
        picks, streamed = Picks(), dict[str, list[int]]()
        indices = {rank: index for index, rank in enumerate(call.ranks)}
        for (some, keys), ranks in call.gather((own, lesson.streamed), tuple[Picks, list[str]]):
            picks |= some
            for key in keys:
                streamed.setdefault(key, []).extend(map(indices.__getitem__, ranks))
        return picks, {key: sorted(ranks) for key, ranks in streamed.items()}

    picks, streamed = group.run("pull", share)
    with group.refusing("pull"):
        if isinstance(loader, Examiner):
            loader.examine(lesson, _cut_short(offered, picks, streamed))
    if lesson.obstacle is not None:
        log.warning("every tensor is streamed to the loader, whole, since %s", lesson.obstacle)
    return Layout(premises, xxhash.xxh3_128_hexdigest(summary), lesson, local, picks, streamed)


def _cut_short(offered: Offered, picks: Picks, streamed: Container[str]) -> list[str]:
    taken = Counter[str]()
    for key, box in set(picks.values()):
        taken[key] += box.numel
    return [k for k, n in taken.items() if n < math.prod(offered[k].shape) and k not in streamed]
