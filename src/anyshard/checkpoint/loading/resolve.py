"""The first step of a load: the ranks agree on what fills each target."""

from __future__ import annotations

import msgspec

from anyshard.checkpoint.computed import with_transforms
from anyshard.checkpoint.loading.key_mapping import Translation
from anyshard.checkpoint.loading.matcher import StateMatcher
from anyshard.checkpoint.loading.optimizer_loader import OptimizerLoader
from anyshard.checkpoint.loading.plan import KeyMismatches, LoadPlan, LoadRequest, check_fit
from anyshard.checkpoint.loading.schedules import follow_groups
from anyshard.checkpoint.read import check_cast
from anyshard.comm.call import Call
from anyshard.formats.stored import is_within, not_ignored
from anyshard.move.dtypes import named_dtype
from anyshard.rules import View
from anyshard.rules.transforms import is_computed, real_sources
from anyshard.state.describe import (
    TARGET,
    GlobalTensor,
    LocalState,
    describe_alone,
    describe_by_parts,
)
from anyshard.state.match import Match, match
from anyshard.state.walk import Leaf

_MAX_HINTS = 20  # each costs a search among the saved keys


class _Asked(msgspec.Struct, array_like=True):
    """What a rank tells the others about its request, besides its tensors."""

    asked_keys: list[str]  # the entries in which a saved tensor that nothing takes is unexpected
    whole_keys: list[str]  # the entries within those that come back whole
    optimizer_keys: list[str]
    wants_all: bool
    has_hooks: bool
    translation: Translation
    computations: int


class _Findings(msgspec.Struct, array_like=True):
    """How the checkpoint fits one rank's request. Usually all ranks find the same."""

    missing: dict[str, str]  # each with a hint
    problems: list[str]
    unclaimed: dict[str, list[str]]  # for each optimizer, the saved parameters that it lacks


def resolve(call: Call, request: LoadRequest) -> LoadPlan:
    """Plans the load, or raises on every rank if the checkpoint does not fit. Collective."""
    matcher, stored = request.matcher, request.source.stored
    targets, asked = _exchange_requests(call, request)
    translation = Translation()
    for rank in asked:
        translation.add(rank.translation)

    all_want_all = all(rank.wants_all for rank in asked)
    if all_want_all:
        views: dict[str, View] = {}
        found, new_views = _match_everything(request)
    else:
        found, new_views = _match_targets(request, targets, asked, translation)
        views = found.chosen_views()
    excused = set(translation.excused)
    found.missing = [key for key in found.missing if key not in excused]
    hook_scopes: set[str] = set()
    if any(rank.has_hooks for rank in asked):
        hook_scopes = _agree_on_hook_scopes(call, request, found, translation)

    with call.refusing():
        optimizers = _optimizer_loaders(request, found)
        for optimizer in optimizers:
            optimizer.problems += follow_groups(matcher, optimizer, request.options.strict)
        state = {
            key: Leaf(stored.tensors[key].path, tensor)
            for optimizer in optimizers
            for key, tensor in optimizer.targets.items()
        }
        local = LocalState(matcher.leaves | state, TARGET) if state else request.local
        shared_state, per_rank_state = _split_per_rank(call, matcher, LocalState(state))
        own_findings = _findings(matcher, found, hook_scopes, optimizers)
    described, answers = describe_by_parts(call, shared_state, {}, own_findings, _Findings)
    for key, tensor in (per_rank_state | described.tensors).items():
        targets[key], views[key] = tensor, View.of(key, tensor.shape)

    findings = [answer.value for answer in answers]
    unreadable = [] if all_want_all else not_ignored(stored.blocked_tensors, request.options.rules)
    mismatches = _mismatches(found, asked, findings, hook_scopes, unreadable)
    problems = list(dict.fromkeys(problem for rank in findings for problem in rank.problems))
    problems = translation.problems + problems
    check_fit(request, found, translation, mismatches, problems, "which is unchanged")

    uses = [(v, None if all_want_all else targets[k].dtype) for k, v in found.views.items()]
    uses += [(view, None) for key, view in found.unused.items() if is_within(key, hook_scopes)]
    if not all_want_all:
        unhooked = {key: t for key, t in targets.items() if not is_within(key, hook_scopes)}
        found.check_casts(stored.tensors, unhooked if hook_scopes else targets)
    stored = with_transforms(stored, found.transforms, uses)
    for key, view in views.items():
        if not is_within(key, hook_scopes):
            for source in view.sources:
                check_cast(key, named_dtype(stored.tensors[source].dtype), targets[key].dtype)
    return LoadPlan(
        request=request,
        stored=stored,
        local=local,
        targets=targets,
        views=views,
        new_views=new_views,
        match=found,
        translation=translation,
        hook_scopes=hook_scopes,
        optimizers=optimizers,
        computation_rounds=max(rank.computations for rank in asked),
        mismatches=mismatches,
        returns_renamed=all_want_all and bool(request.options.rules),
    )


def _exchange_requests(
    call: Call, request: LoadRequest
) -> tuple[dict[str, GlobalTensor], list[_Asked]]:
    """The targets of all ranks, and each distinct request. Collective."""
    matcher, (rules, strict, cap, _) = request.matcher, request.options
    terms = {"rules": str(list(rules)), "strict": str(strict), "max_buffer_bytes": str(cap)}
    own = _Asked(
        matcher.asked_keys,
        matcher.shared_keys(matcher.whole_keys),
        matcher.shared_keys(entry.key for entry in matcher.optimizers),
        matcher.wants_all,
        any(module.hooked for module in matcher.modules),
        request.mapping.translation,
        len(request.mapping.computations),
    )
    with call.refusing():
        shared, per_rank = _split_per_rank(call, matcher, request.local)
    described, answers = describe_by_parts(call, shared, terms, own, _Asked)
    return described.tensors | per_rank, [answer.value for answer in answers]


def _split_per_rank(
    call: Call, matcher: StateMatcher, local: LocalState
) -> tuple[LocalState, dict[str, GlobalTensor]]:
    """The tensors to tell the other ranks about, and those within `PerRank`, described alone."""
    per_rank = {key: leaf for key, leaf in local.leaves.items() if matcher.is_per_rank(key)}
    if not per_rank:
        return local, {}
    shared = {key: leaf for key, leaf in local.leaves.items() if key not in per_rank}
    return LocalState(shared, TARGET), describe_alone(call, LocalState(per_rank, TARGET))


def _match_everything(request: LoadRequest) -> tuple[Match, dict[str, View]]:
    """Asks for the whole checkpoint. Returns the match, and the sources of the new tensors."""
    matcher, rules = request.matcher, request.options.rules
    found = match(matcher.stored.shapes, None, rules)
    matcher.missing |= dict.fromkeys(not_ignored(matcher.gaps_in_state_dicts(), rules), "")
    if rules:
        return found, found.views
    matcher.request_tensors(matcher.saved)
    return found, {key: found.views[key] for key in matcher.new_tensors}


def _match_targets(
    request: LoadRequest,
    targets: dict[str, GlobalTensor],
    asked: list[_Asked],
    translation: Translation,
) -> tuple[Match, dict[str, View]]:
    """Matches all but the optimizers' state. Returns the match, and the new tensors' sources."""
    matcher = request.matcher
    optimizer_keys = {key for rank in asked for key in rank.optimizer_keys}
    optimizer_keys |= {entry.key for entry in matcher.optimizers}
    shapes = {k: s for k, s in matcher.stored.shapes.items() if not is_within(k, optimizer_keys)}
    found = match(
        shapes, targets, request.options.rules, edit=lambda views: translation.apply(views, targets)
    )
    matcher.unfilled = {key for key in matcher.leaves if targets[key].owner not in found.chosen}
    taken = {key for view in found.views.values() for key in real_sources(view, found.transforms)}
    new_views = {
        key: View.of(key, shapes[key])
        for key in matcher.new_tensors
        if key not in taken and key in shapes
    }
    return found, new_views


def _agree_on_hook_scopes(
    call: Call, request: LoadRequest, found: Match, translation: Translation
) -> set[str]:
    """The keys of the submodules whose load hooks will run, on any rank. Collective."""
    harmless, upgraders = set(translation.harmless), request.mapping.upgrade_hook_packages

    def choose() -> list[str]:
        scopes = []
        for module in request.matcher.modules:
            if module.hooked:
                scopes += module.choose_scopes(found, harmless, upgraders, request.source.stored)
        return scopes

    return {scope for scopes, _ in call.step(choose, list[str]) for scope in scopes}


def _optimizer_loaders(request: LoadRequest, found: Match) -> list[OptimizerLoader]:
    matcher, tensors = request.matcher, request.source.stored.tensors
    saved_keys: dict[str, str | None] = {}  # None where the rules do more than rename
    if request.options.rules:
        for key, view in found.views.items():
            if view.sources:
                source = view.sources[0]
                is_renamed = not is_computed(view) and view == View.of(
                    source, tensors[source].shape
                )
                saved_keys[key] = source if is_renamed else None
    return [
        OptimizerLoader(entry.live, entry.key, entry.saved, tensors, matcher.named, saved_keys)
        for entry in matcher.optimizers
    ]


def _findings(
    matcher: StateMatcher, found: Match, hook_scopes: set[str], optimizers: list[OptimizerLoader]
) -> _Findings:
    """What does not fit on this rank. Keys below load hooks are judged after those have run."""
    missing: dict[str, str] = {}
    for key in found.missing:
        if not is_within(key, hook_scopes):
            missing[key] = found.hint(key) if len(missing) < _MAX_HINTS else ""
    missing |= matcher.missing
    misfits = {k: v for k, v in found.misfits.items() if not is_within(k, hook_scopes)}
    problems = Match(misfits=misfits, failures=found.failures).problems
    unclaimed = {}
    for optimizer in optimizers:
        missing |= optimizer.missing
        problems += optimizer.problems
        if optimizer.unclaimed or not matcher.is_per_rank(optimizer.key):
            unclaimed[optimizer.key] = optimizer.unclaimed
    return _Findings(matcher.with_blocked(missing), problems, unclaimed)


def _mismatches(
    found: Match,
    asked: list[_Asked],
    findings: list[_Findings],
    hook_scopes: set[str],
    unreadable: list[str],
) -> KeyMismatches:
    """The keys that any rank misses, and the saved tensors that no rank takes."""
    asked_keys = {key for rank in asked for key in rank.asked_keys}
    taken_whole = {key for rank in asked for key in rank.whole_keys} | hook_scopes
    unexpected = [
        key
        for key in found.unexpected
        if is_within(key, asked_keys) and not is_within(key, taken_whole)
    ]
    missing: dict[str, str] = {}
    unclaimed: dict[str, list[str]] = {}
    for rank in findings:
        missing |= rank.missing
        for optimizer, names in rank.unclaimed.items():  # another rank may have the parameter
            here = set(names)
            unclaimed[optimizer] = [
                name for name in unclaimed.get(optimizer, names) if name in here
            ]
    unexpected += [name for names in unclaimed.values() for name in names]
    unexpected += [key for key in unreadable if is_within(key, asked_keys) and key not in missing]
    return KeyMismatches(missing, unexpected)
