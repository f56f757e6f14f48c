"""`Assignments`: notes what a traced loader assigns to the target's modules and dicts.

A trace must leave the target as it was, so tensors that the loader assigns are taken out again.
Snapshots from before and after show most of that, but not who assigned a value, nor that a cache
was set to None when it was None already. So for the length of a trace each of the target's modules
has a subclass that sees its assignments. `nn.Module` itself, and so every other model, is left
alone.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from anyshard import patches
from anyshard.runtime import module_private

Holder = nn.Module | dict[Any, Any]

_TRACE = "_anyshard_assignments"  # the attribute in which a module has the trace that watches it
_lock = threading.RLock()  # traces take turns


class Assignments:
    """`on_swap` is called if the loader tries `torch.utils.swap_tensors`."""

    def __init__(self, into: Any, on_swap: Callable[[], object]) -> None:
        self.changed: list[Hashable] = []  # equal for two traces that did the same
        self._holders = list({id(holder): holder for holder in _holders_in(into)}.values())
        self._on_swap = on_swap
        self._thread = threading.get_ident()
        # Both have the id of a module with the name of an attribute.
        self._by_other_threads: set[tuple[int, str]] = set()
        self._resets: set[tuple[int, str]] = set()

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Takes back the tensors that the block assigns. What other threads assign stays."""
        snapshots = [
            (holder, table, dict(table)) for holder in self._holders for table in _tables_of(holder)
        ]
        try:
            with _lock, self._watching():
                yield
        finally:
            for number, (holder, table, before) in enumerate(snapshots):
                for name in {**before, **table}:
                    if self._undo(holder, table, before, name):
                        self.changed.append((number, name))

    def _undo(
        self, holder: Holder, table: dict[Any, Any], before: dict[Any, Any], name: Any
    ) -> bool:
        """Restores one entry if it held or holds a tensor. Returns whether the loader set it."""
        old, new = before.get(name), table.get(name)
        if old is new or not (torch.is_tensor(old) or torch.is_tensor(new)):
            return (id(holder), name) in self._resets
        if (id(holder), name) in self._by_other_threads:
            return False
        if name in before:
            table[name] = old
        else:
            del table[name]
        return True

    def note(self, module: nn.Module, name: str, value: Any) -> None:
        if threading.get_ident() != self._thread:
            self._by_other_threads.add((id(module), name))
        elif _may_reset_a_cache(value):
            self._resets.add((id(module), name))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        classes: list[tuple[nn.Module, Any]] = [
            (each, type(each)) for each in self._holders if isinstance(each, nn.Module)
        ]
        try:
            patches.SWAP_TENSORS.install(self._noticing_swaps)
            for module, kind in classes:
                vars(module)[_TRACE] = self
                object.__setattr__(module, "__class__", _watched_class(kind))
            yield
        finally:
            patches.SWAP_TENSORS.undo()
            for module, kind in classes:
                object.__setattr__(module, "__class__", kind)
                vars(module).pop(_TRACE, None)

    def _noticing_swaps(self, swap: Callable[..., None]) -> Callable[..., None]:
        def noticed_swap(first: torch.Tensor, second: torch.Tensor) -> None:
            if threading.get_ident() == self._thread:
                self._on_swap()
            swap(first, second)

        return noticed_swap


@cache
def _watched_class(kind: Any) -> type:
    def assign(module: nn.Module, name: str, value: Any) -> None:
        if (assignments := vars(module).get(_TRACE)) is not None:
            assignments.note(module, name, value)
        kind.__setattr__(module, name, value)

    members = {
        "__setattr__": assign,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
    }
    return type(kind)(kind.__name__, (kind,), members)  # type: ignore[no-any-return]


def _holders_in(value: Any) -> Iterator[Holder]:
    """The modules and dicts in a state dict, at any depth."""
    if isinstance(value, nn.Module):
        yield from value.modules()
    elif isinstance(value, Mapping):
        if isinstance(value, dict):
            yield value
        for item in value.values():
            yield from _holders_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _holders_in(item)


def _tables_of(holder: Holder) -> list[dict[Any, Any]]:
    if isinstance(holder, dict):
        return [holder]
    return [vars(holder), *module_private.tensor_slots(holder)]


def _may_reset_a_cache(value: Any) -> bool:
    return value is None or type(value) is bool or (type(value) in (dict, list) and not value)
