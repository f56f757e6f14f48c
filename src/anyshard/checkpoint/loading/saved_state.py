"""A checkpoint's nested state, with a slot in the place of each tensor."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from anyshard.errors import CheckpointError
from anyshard.formats import tree
from anyshard.formats.stored import Stored
from anyshard.state.values import decoded

ABSENT: Any = object()  # in place of what the checkpoint lacks


@dataclass(frozen=True)
class ByRank:
    """What `PerRank` saved."""

    ranks: int
    values: dict[str | int, Any]


def saved_state(stored: Stored) -> Any:
    """A checkpoint's nested state: its plain values, with a `TensorSlot` for each tensor."""
    try:
        return _built(tree.of_stored(stored))
    except (ValueError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{stored.location} is corrupt: {error}") from None


def _built(node: tree.Node) -> Any:
    if isinstance(node, tree.TensorSlot):
        return node
    if isinstance(node, tree.Plain):
        return decoded(node.encoded)
    below = {step: _built(child) for step, child in node.items()}
    if node.kind == tree.PER_RANK:
        return ByRank(node.ranks, below)
    if node.kind == "dict" or below.keys() != set(range(len(below))):
        return below
    return (list if node.kind == "list" else tuple)(below[i] for i in range(len(below)))


def entries(saved: Any) -> dict[Any, Any]:
    """What lies directly below a container. Anything else has nothing below it."""
    if isinstance(saved, dict):
        return saved
    return dict(enumerate(saved)) if type(saved) in (list, tuple) else {}


def like(template: Any, items: dict[Any, Any]) -> Any:
    """`items` as a list or tuple if `template` is one and none of its items is lacking."""
    if isinstance(template, list | tuple) and items.keys() == set(range(len(template))):
        ordered = [items[index] for index in range(len(items))]
        return ordered if isinstance(template, list) else tuple(ordered)
    return items


def substitute(saved: Any, replace: Callable[[Any], Any]) -> Any:
    """`saved` with each `TensorSlot` and `ByRank` replaced. What becomes ABSENT is left out."""
    if isinstance(saved, tree.TensorSlot | ByRank):
        return replace(saved)
    before = entries(saved)
    after = {step: substitute(child, replace) for step, child in before.items()}
    if all(after[step] is child for step, child in before.items()):
        return saved
    kept = {step: child for step, child in after.items() if child is not ABSENT}
    return like(saved, kept) if kept else ABSENT


def with_keys_of(live: Any, saved: Any) -> Any:
    """`saved` with keys of the types that `live` has, where DCP has turned them into strings."""
    if isinstance(live, list | tuple) and type(saved) is list and live:
        likes = [*live, *live[-1:] * (len(saved) - len(live))]
        return list(map(with_keys_of, likes, saved))
    if not (isinstance(live, Mapping) and type(saved) is dict and live and saved):
        return saved
    kinds, spelled = set(map(type, live)), {str(key): key for key in live}
    if kinds == {str} or any(type(key) is not str for key in saved):
        return {key: with_keys_of(live.get(key), value) for key, value in saved.items()}

    def restored(text: str) -> Any:
        if text in live or text in spelled:
            return text if text in live else spelled[text]
        with suppress(ValueError, SyntaxError, TypeError):
            if (
                str not in kinds
                and len(text) < 100
                and type(key := ast.literal_eval(text)) in kinds
            ):
                return key
        return text

    found = {restored(text): value for text, value in saved.items()}
    found = {key: with_keys_of(live.get(key), value) for key, value in found.items()}
    is_counter = isinstance(live, Counter) and all(type(n) is int for n in found.values())
    return Counter(found) if is_counter else found
