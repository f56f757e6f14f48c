"""Takes a load through its steps."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from anyshard.checkpoint.hidden_scales import require_same_scales
from anyshard.checkpoint.loading import exact_fit
from anyshard.checkpoint.loading.apply import apply, gather_hook_results
from anyshard.checkpoint.loading.handlers.choice import handler_for
from anyshard.checkpoint.loading.key_mapping import KeyMapping
from anyshard.checkpoint.loading.matcher import StateMatcher
from anyshard.checkpoint.loading.plan import KeyMismatches, LoadOptions, LoadPlan, LoadRequest
from anyshard.checkpoint.loading.read import FilledTensors, read
from anyshard.checkpoint.loading.resolve import resolve
from anyshard.checkpoint.loading.ties import check_ties
from anyshard.checkpoint.loading.unsaved_buffers import check_unsaved_buffers
from anyshard.checkpoint.objects import require_within_group
from anyshard.checkpoint.source import Source
from anyshard.comm import abort_state
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.errors import InvalidKeyError, first_few
from anyshard.formats.runs import deepspeed
from anyshard.move.program import PARTLY_WRITTEN
from anyshard.progress import Progress
from anyshard.runtime.profiling import profiled
from anyshard.state.describe import (
    TARGET,
    LocalState,
)

log = logging.getLogger("anyshard")


class Loaded(Mapping[Any, Any]):
    """The entries that were asked for, and every plain value that was saved.

    `missing` lists the keys that were asked for and not found. `unexpected` lists the saved
    tensors, within the entries asked for, that nothing took. Both are the same on every rank.
    After a `CheckpointManager`'s load, `step` is its number, and `source` is "snapshot" or
    "checkpoint".
    """

    step: int | None = None
    source = "checkpoint"

    def __init__(self, items: dict[Any, Any], blocked: dict[str, str], keys: KeyMismatches) -> None:
        self._items, self._blocked = items, blocked
        self.missing, self.unexpected = list(keys.missing), keys.unexpected

    def __getitem__(self, key: Any) -> Any:
        if key not in self._items:
            reason = self._blocked.get(str(key)) or (
                "Tensors come back only if asked for with into=, and PerRank state only in a "
                f"group of the same size, or with every=True. There is {list(self._items)[:20]}"
            )
            raise InvalidKeyError(f"{key!r} was not loaded. {reason}")
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"Loaded({list(self)}, missing={self.missing}, unexpected={self.unexpected})"


@profiled("load")
def load_from(
    source: Source,
    into: Any,
    options: LoadOptions,
    group: Group,
    progress: Progress,
    mapping_class: type[KeyMapping],
) -> Loaded:
    """Loads an opened checkpoint into `into`. Collective over `group`."""
    stored, is_alone = source.stored, len(group.ranks) == 1
    if is_alone and not options.rules and (found := exact_fit.stretches(stored, into)):
        fill = partial(exact_fit.fill, stored, into, found, progress)
        group.run("load", lambda call: call.step(fill, outcome=f". {PARTLY_WRITTEN}"))
        return Loaded({key: into[key] for key in stored.tensors}, {}, KeyMismatches({}, []))

    def prepare() -> LoadRequest:
        matcher = StateMatcher(into, source.stored, group, handler_for)
        local = LocalState(matcher.leaves, TARGET)
        local.require_writable(allow_meta=True)
        require_within_group(local, group.ranks)
        for module in matcher.modules if options.strict else ():
            check_unsaved_buffers(module, source.buffers.checksums)
        require_same_scales(matcher.leaves, source.buffers.checksums, options.rules)
        mapping = mapping_class(source, options.rules, matcher.modules, matcher.leaves)
        return LoadRequest(source, options, matcher, local, mapping)

    def resolve_and_read(call: Call) -> tuple[LoadPlan, FilledTensors] | list[str]:
        """Reads nothing, and returns their keys, if some targets must be untied first."""
        plan = resolve(call, request)
        computed = source._replace(stored=plan.stored)
        broken_ties = request.mapping.broken_ties(
            call, computed, plan.targets, plan.match.views, plan.translation, options.cap
        )
        if broken_ties:
            return broken_ties
        check_ties(call, plan)
        return plan, read(call, plan, progress)

    request = group.step("load", prepare)
    outcome = group.run("load", resolve_and_read)
    while isinstance(outcome, list):
        group.step("load", partial(request.mapping.untie, outcome))
        request = group.step("load", prepare)
        outcome = group.run("load", resolve_and_read)
    plan, tensors = outcome

    items: dict[Any, Any] = group.step("load", lambda: apply(plan, tensors))
    filled = (part for target in tensors.all() for part in target.shards.parts)
    optimizers = [entry.live for entry in request.matcher.optimizers]
    modules = [loader.module for loader in request.matcher.modules]
    abort_state.flag.note_load(filled, [*optimizers, *modules])
    mismatches = plan.mismatches
    if plan.hook_scopes:
        mismatches = group.run("load", lambda call: gather_hook_results(call, plan, tensors))
    _warn(plan, mismatches.unexpected, group)
    return Loaded(items, plan.stored.blocked, mismatches)


def _warn(plan: LoadPlan, unexpected: list[str], group: Group) -> None:
    stored = plan.stored
    # A target settles the other formats' doubts, but not whether a run's files are of one step.
    is_in_doubt = plan.request.matcher.wants_all or stored.format == deepspeed.FORMAT
    caveats = stored.caveats if is_in_doubt else []
    for text in caveats:
        warnings.warn(text, stacklevel=6)
    if group.index:
        return
    buffers = plan.request.source.buffers
    if buffers.differing and buffers.ranks != len(group.ranks):
        views = (*plan.views.values(), *plan.new_views.values())
        if keys := sorted(buffers.differing.intersection(k for v in views for k in v.sources)):
            log.warning(
                "%s differed between the %d ranks that saved, and %d are loading, so all get the "
                "first rank's",
                *(first_few(keys, 4), buffers.ranks, len(group.ranks)),
            )
    for key, reason in stored.blocked.items():
        log.warning("%r is left out: %s", key, reason)
    if plan.request.options.strict and unexpected:
        log.warning(
            "the model has no use for %d tensor(s) of %s: %s",
            len(unexpected),
            stored.location,
            unexpected[:8],
        )
