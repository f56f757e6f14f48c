"""Keeps a scheduler with its optimizer's groups, when a load finds those in another order.

An optimizer's groups are matched by their parameters' names, but a scheduler lists its rates by
the position of each group.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from anyshard.checkpoint.loading.matcher import StateMatcher
from anyshard.checkpoint.loading.optimizer_loader import OptimizerLoader
from anyshard.checkpoint.loading.saved_state import entries
from anyshard.checkpoint.loading.wrapped_optimizers import optimizers_in
from anyshard.formats.stored import Path, is_within, key_of

# The fields of PyTorch's schedulers that have an item for each group, and the lists that don't.
_BY_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas"),
    *("min_lrs", "max_lrs", "base_momentums", "max_momentums"),
)
_NOT_BY_GROUP = ("_schedulers", "_milestones", "_schedule_phases")


def follow_groups(matcher: StateMatcher, loader: OptimizerLoader, strict: bool) -> list[str]:
    """Arranges for the optimizer's schedulers to follow its groups. Returns what can't follow."""
    order, count = loader.saved_positions, len(loader.saved_groups)
    if not order or order == list(range(count)):
        return []
    moved = f"the groups of the optimizer {loader.key!r} are not as they were saved"
    problems, holders = [], set()
    for entry in matcher.objects:
        if not any(each is loader.optimizer for each in optimizers_in(entry.live)):
            continue
        holders.add(entry.key)
        is_shared = len({id(each) for each in optimizers_in(entry.live)}) > 1
        if not is_shared:
            matcher.group_orders[entry.key] = order
        for path, items in _lists(entry.saved, entry.path):
            if len(items) != count or path[-1] in _NOT_BY_GROUP or _is_unchanged(items, order):
                continue
            if path[-1] not in _BY_GROUP or None in order or is_shared:
                problems.append(
                    f"{moved}, and {key_of(path)!r} may go by their positions; give the optimizer "
                    "the groups that it had, in the same order"
                )
    initial_rates = [group.get("initial_lr") for group in loader.saved_groups]
    for path, items in _lists(matcher.saved, ()) if strict else ():
        is_of_this_optimizer = path[-1:] == ("base_lrs",) and items == initial_rates
        is_left = is_of_this_optimizer and not is_within(key_of(path), holders)
        if is_left and not _is_unchanged(items, order):
            problems.append(
                f"{moved}, and {key_of(path)!r} goes by their positions; load the scheduler in "
                "the same call, or pass strict=False to do without its saved state"
            )
    return problems


def reordered(state: Any, order: list[int | None]) -> Any:
    """A scheduler's state, with each group's items at the position that the group has now."""
    if type(state) is list:
        return [reordered(item, order) for item in state]
    if type(state) is not dict:
        return state
    result = {}
    for field, value in state.items():
        if field in _BY_GROUP and type(value) is list and value:
            # Where a group has no saved position, `follow_groups` has found all items equal.
            result[field] = [value[min(position or 0, len(value) - 1)] for position in order]
        else:
            result[field] = reordered(value, order)
    return result


def _is_unchanged(items: list[Any], order: list[int | None]) -> bool:
    texts = list(map(repr, items))  # arrays have no simple equality
    if None in order:
        return len(set(texts)) == 1
    return [texts[position or 0] for position in order] == texts


def _lists(saved: Any, path: Path) -> Iterator[tuple[Path, list[Any]]]:
    """Each list or tuple that is a value of a dict within `saved`, with its path."""
    for step, child in entries(saved).items():
        if isinstance(saved, Mapping) and type(child) in (list, tuple):
            yield (*path, step), list(child)
        yield from _lists(child, (*path, step))
