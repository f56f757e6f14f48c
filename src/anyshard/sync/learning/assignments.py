"""`Assignments`: what a rehearsed loader does to the target's modules and dicts, and undoing it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn

from anyshard.runtime import module_private

_lock = threading.RLock()  # rehearsals take turns


def _within(value: Any) -> Iterator[Any]:
    if isinstance(value, nn.Module):
        yield from value.modules()
    elif isinstance(value, Mapping | list | tuple):
        yield from [value] * isinstance(value, dict)
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _within(each)


def _may_reset(value: Any) -> bool:
    """Whether it looks like the dropping of a cache."""
    return value is None or type(value) is bool or (type(value) in (dict, list) and not value)


class Assignments:
    def __init__(self, into: Any, on_swap: Callable[[], object]) -> None:
        self.changed: list[Hashable] = []  # equal for two rehearsals that did the same
        self._holders = list({id(each): each for each in _within(into)}.values())
        self._on_swap = on_swap

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Other threads may be running the modules, so what they assign stays."""
        slots = [
            (holder, slot, dict(slot))
            for holder in self._holders
            for slot in (
                [holder]
                if isinstance(holder, dict)
                else [vars(holder), *module_private.tensor_slots(holder)]
            )
        ]
        theirs, resets = set[tuple[int, str]](), set[tuple[int, str]]()
        try:
            with self._watching(theirs, resets):
                yield
        finally:
            for number, (holder, slot, old) in enumerate(slots):
                for name in {**old, **slot}:
                    values, place = (slot.get(name), old.get(name)), (id(holder), name)
                    if values[0] is not values[1] and any(map(torch.is_tensor, values)):
                        if place not in theirs:
                            self.changed.append((number, name))
                            slot.update({name: old[name]}) if name in old else slot.pop(name)
                    elif place in resets:
                        self.changed.append((number, name))

    @contextmanager
    def _watching(self, theirs: set[Any], resets: set[Any]) -> Iterator[None]:
        thread = threading.get_ident()

        def watched_assign(module: nn.Module, name: str, value: Any) -> None:
            if threading.get_ident() != thread:
                theirs.add((id(module), name))
            elif _may_reset(value):
                resets.add((id(module), name))
            assign(module, name, value)

        def watched_swap(first: torch.Tensor, second: torch.Tensor) -> None:
            if threading.get_ident() == thread:
                self._on_swap()
            swap(first, second)

        with _lock:
            assign = nn.Module.__setattr__
            swap = cast(Any, torch.utils.swap_tensors)
            nn.Module.__setattr__, torch.utils.swap_tensors = watched_assign, watched_swap  # type: ignore[method-assign,assignment]
            try:
                yield
            finally:
                nn.Module.__setattr__, torch.utils.swap_tensors = assign, swap  # type: ignore[method-assign]
