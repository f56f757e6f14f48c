"""Refuses a load that would drop one of two different tensors, since their targets are tied."""

from __future__ import annotations

import torch

from anyshard.checkpoint.loading.plan import LoadPlan
from anyshard.checkpoint.read import Reader
from anyshard.comm.call import Call
from anyshard.errors import MismatchError, list_problems
from anyshard.geometry.box import Box
from anyshard.rules import View
from anyshard.runtime import devices, memory

_MOST_ELEMENTS = 1 << 20  # that are compared at a time

_Pair = tuple[str, str]


def check_ties(call: Call, plan: LoadPlan) -> None:
    """Raises on all ranks if two keys of one target have sources that differ. Collective.

    The ranks that can read the checkpoint share the comparing.
    """
    readers, matcher = plan.request.source.readers, plan.request.matcher

    def compare() -> list[_Pair]:
        if call.rank not in readers or not (pairs := _untied_sources(plan)):
            return []
        share, cap = slice(readers.index(call.rank), None, len(readers)), plan.request.options.cap
        found = []
        with Reader(plan.stored, cap // 4) as reader:
            for first, second in pairs:
                views = plan.match.views[first], plan.match.views[second]
                boxes = slice(None) if matcher.is_per_rank(first) else share
                if differ(reader, views, plan.targets[first].dtype, cap, boxes):
                    found.append((first, second))
        return found

    if found := sorted({pair for pairs, _ in call.step(compare, list[_Pair]) for pair in pairs}):
        headline = (
            f"{plan.stored.location} does not fit the target, which is unchanged. Untie these "
            "tensors, or choose one of each pair by giving the other an Ignore rule:"
        )
        lines = [
            f"{a!r} and {b!r} are tied in the target, but were saved unequal" for a, b in found
        ]
        raise MismatchError(list_problems(headline, lines))


def _untied_sources(plan: LoadPlan) -> list[_Pair]:
    """The pairs of keys that are one target, and whose sources are not one tensor.

    The key mapping has compared those of the models that it knows, and has untied what differed.
    """
    views, tensors = plan.match.views, plan.stored.tensors
    first_keys: dict[str, str] = {}
    pairs = []
    for key, view in views.items():
        if key not in plan.targets:  # it is to be a new tensor
            continue
        first = first_keys.setdefault(plan.targets[key].owner, key)
        if first != key and views[first].origin(tensors) != view.origin(tensors):
            pairs.append((first, key))
    return [pair for pair in pairs if not pair[1].startswith(tuple(plan.translation.models))]


def differ(
    reader: Reader, views: tuple[View, View], dtype: torch.dtype, cap: int, share: slice
) -> bool:
    """Whether two sources of one shape have different bits in `dtype`, in this share of boxes."""
    whole, step = Box.whole(views[0].shape), min(cap // 64, _MOST_ELEMENTS)
    for box in list(whole.cut(max(step, 1)))[share] if whole.numel else ():
        first, second = (memory.empty(box.sizes, dtype, devices.CPU) for _ in views)
        reader.fill(views[0], box, first)
        reader.fill(views[1], box, second)
        if not torch.equal(first.view(-1).view(torch.uint8), second.view(-1).view(torch.uint8)):
            return True
    return False
