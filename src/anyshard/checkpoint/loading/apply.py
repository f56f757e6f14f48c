"""The last step of a load: hands the filled state to modules, optimizers and objects."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from anyshard.checkpoint.loading import meta_tensors
from anyshard.checkpoint.loading.matcher import StateMatcher
from anyshard.checkpoint.loading.module_hooks import LoadResult
from anyshard.checkpoint.loading.plan import KeyMismatches, LoadPlan, check_fit
from anyshard.checkpoint.loading.read import FilledTensors
from anyshard.checkpoint.loading.saved_state import entries
from anyshard.checkpoint.objects import has_handler
from anyshard.comm.call import Call
from anyshard.errors import InvalidValueError
from anyshard.formats import tree


def apply(plan: LoadPlan, tensors: FilledTensors) -> dict[Any, Any]:
    """Runs every handler, and returns the entries of the load's result. Not collective."""
    matcher, local = plan.request.matcher, tensors.local
    for optimizer in plan.optimizers:
        optimizer.finish()
    renamed = {}
    if plan.returns_renamed:
        renamed = {key: matcher.new_tensors.pop(key) for key in plan.new_views}
    # Hooks may write to buffers that no checkpoint holds. If one can't be initialised yet, a hook
    # may replace it, and otherwise the second attempt below raises.
    with suppress(InvalidValueError):
        meta_tensors.initialise_rest([m.module for m in matcher.modules if m.scopes], local, ())
    items = _result_entries(matcher, matcher.root.apply()) | renamed
    optional = [
        local.leaves[key].value
        for key in plan.translation.self_initialised()
        if key in local.leaves
    ]
    meta_tensors.initialise_rest([m.module for m in matcher.modules], local, optional)
    plan.request.mapping.finish()
    return items


def _result_entries(matcher: StateMatcher, loaded: Any) -> dict[Any, Any]:
    if isinstance(matcher.saved, tree.TensorSlot) and isinstance(loaded, torch.Tensor):
        return {"": loaded}
    if has_handler(loaded):  # the target was a bare module or the like
        return dict(entries(matcher.with_tensors(matcher.saved)))
    return dict(entries(loaded))


def gather_hook_results(call: Call, plan: LoadPlan, tensors: FilledTensors) -> KeyMismatches:
    """Adds the keys that `load_state_dict` found missing or unexpected, on any rank. Collective.

    A strict load raises here if there are any.
    """
    own = [module.result for module in plan.request.matcher.modules if module.scopes]
    own.append(LoadResult(tensors.placeholders.unset(plan.match.views), [], []))
    results = [result for rank, _ in call.gather(own, list[LoadResult]) for result in rank]

    missing, excused = dict(plan.mismatches.missing), set(plan.translation.excused)
    unfilled = [key for result in results for key in result.missing]
    for key in unfilled:
        if key not in excused:
            missing[key] = plan.match.hint(key) if len(missing) < 20 else ""
    tensors.placeholders.put_back(unfilled)
    taken = {key for result in results for key in result.taken}
    left = dict.fromkeys(key for result in results for key in result.left if key not in taken)
    mismatches = KeyMismatches(missing, [*plan.mismatches.unexpected, *left])
    outcome = "which is loaded as far as it does, since only its hooks could tell"
    check_fit(plan.request, plan.match, plan.translation, mismatches, [], outcome)
    return mismatches
