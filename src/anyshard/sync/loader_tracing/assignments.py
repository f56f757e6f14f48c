"""`Assignments`: notes what a traced loader assigns to the target's modules and dicts.

A trace must leave the target as it was, so tensors that the loader assigns are taken out again.
Snapshots from before and after show most of that, but not who assigned a value, nor that a cache
was set to None when it was None already. So for the length of a trace the classes of the target's
modules get a `__setattr__` that sees assignments. Subclasses would be tidier, but a loader that
tests `type(module) is Conv1D` would then take another path than with real weights. Only a bare
`nn.Module` gets a subclass, since we set nothing on that class.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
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
        self.replaced: list[torch.Tensor] = []  # the tensors that the loader put others in place of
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
        if isinstance(old, torch.Tensor):
            self.replaced.append(old)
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
        modules = [each for each in self._holders if isinstance(each, nn.Module)]
        bare = [module for module in modules if type(module) is nn.Module]
        try:
            patches.SWAP_TENSORS.install(self._noticing_swaps)
            for module in bare:
                module.__class__ = _BareModule
            patches.MODULE_ASSIGNMENTS.install(lambda: _watch_classes(set(map(type, modules))))
            for module in modules:
                vars(module)[_TRACE] = self
            yield
        finally:
            patches.SWAP_TENSORS.undo()
            patches.MODULE_ASSIGNMENTS.undo()
            for module in modules:
                vars(module).pop(_TRACE, None)
            for module in bare:
                module.__class__ = nn.Module

    def _noticing_swaps(self, swap: Callable[..., None]) -> Callable[..., None]:
        def noticed_swap(first: torch.Tensor, second: torch.Tensor) -> None:
            if threading.get_ident() == self._thread:
                self._on_swap()
            swap(first, second)

        return noticed_swap


class _BareModule(nn.Module):
    """The class of a plain `nn.Module` during a trace."""


def _watch_classes(kinds: set[Any]) -> Callable[[], None]:
    """Has assignments to watched modules of these classes noted. The result undoes that."""
    own_methods = {kind: vars(kind).get("__setattr__") for kind in kinds}
    for kind, own in own_methods.items():
        kind.__setattr__ = _noting_setattr(kind, own)

    def undo() -> None:
        for kind, own in own_methods.items():
            if own is None:
                del kind.__setattr__
            else:
                kind.__setattr__ = own

    return undo


def _noting_setattr(kind: Any, own: Callable[..., None] | None) -> Callable[..., None]:
    def assign(module: nn.Module, name: str, value: Any) -> None:
        if (assignments := vars(module).get(_TRACE)) is not None:
            assignments.note(module, name, value)
        if own is None:
            super(kind, module).__setattr__(name, value)
        else:
            own(module, name, value)

    return assign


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
