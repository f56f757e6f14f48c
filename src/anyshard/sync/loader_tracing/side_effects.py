"""`SideEffects`: says when a loader has to run again for what it does in Python.

A pull does a loader's copies for it, but can't count its calls or clear its caches. A run on
tensors with no values does that, at the price of a trace. It is left out while that can't show:
the last run changed nothing, and no container has grown or shrunk since.
"""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from torch import nn

_DEPTH = 3  # of attributes, from the loader or a module of the target
_MOST_ITEMS = 64  # of a dict whose values are looked at
_CONTAINERS = (dict, list, set, deque)
_SCALARS = (int, float, str, type(None))
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class SideEffects:
    """Watches the Python objects that a loader can reach: its own, and the target's modules."""

    def __init__(self, loader: Callable[..., object], into: Any) -> None:
        self._roots = loader, into
        self._is_changed_by_runs = False
        self._readers: list[Callable[[], object]] = []  # of sizes, and of what is None
        self._after_run: list[object] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        """For a block that runs the loader on all the weights."""
        walk = _Walk(self._roots)
        before = _read(walk.sizes + walk.values)
        yield
        self._is_changed_by_runs = before != _read(walk.sizes + walk.values)
        self._readers = _Walk(self._roots).sizes
        self._after_run = _read(self._readers)

    def are_due(self) -> bool:
        """Whether another run of the loader might change something."""
        return self._is_changed_by_runs or _read(self._readers) != self._after_run


def _read(readers: list[Callable[[], object]]) -> list[object]:
    return [read() for read in readers]


def _size(value: object) -> object:
    return len(value) if isinstance(value, _CONTAINERS) else value is None


class _Walk:
    """Lists functions that read the state within reach of some objects."""

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.sizes: list[Callable[[], object]] = []
        self.values: list[Callable[[], object]] = []
        self._seen: set[int] = set()
        self._queue = deque((root, 0) for root in roots)
        while self._queue:
            value, depth = self._queue.popleft()
            if id(value) not in self._seen and depth <= _DEPTH:
                self._seen.add(id(value))
                self._visit(value, depth)

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, (torch.Tensor, type, ModuleType, *_SCALARS)):
            return
        if isinstance(value, functools.partial):
            inner = value.func, *value.args, *value.keywords.values()
            self._queue += ((each, depth) for each in inner)
        elif inspect.ismethod(value):
            self._queue += ((value.__self__, depth), (value.__func__, depth))
        elif inspect.isfunction(value):
            self._visit_function(value, depth)
        elif hasattr(type(value), "cache_info"):  # of functools.cache
            self.sizes.append(lambda: value.cache_info().currsize)
        elif isinstance(value, (*_CONTAINERS, tuple)):
            self._visit_container(value, depth)
        elif isinstance(
            table := inspect.getattr_static(value, "__dict__", None) and vars(value), dict
        ):
            self.sizes.append(table.__len__)
            is_module = isinstance(value, nn.Module)
            self._queue += ((child, depth) for child in (value.children() if is_module else ()))
            for name in table.keys() - (_OF_EVERY_MODULE if is_module else ()):
                self._watch(functools.partial(table.get, name), depth + 1)

    def _visit_function(self, function: Any, depth: int) -> None:
        def contents(cell: Any) -> object:
            with suppress(ValueError):  # of a variable that has no value yet
                return cell.cell_contents
            return None

        for cell in function.__closure__ or ():
            self._watch(functools.partial(contents, cell), depth + 1)
        for name in function.__globals__.keys() & function.__code__.co_names:
            self._watch(functools.partial(function.__globals__.get, name), depth + 1)

    def _visit_container(self, container: Sized, depth: int) -> None:
        self.sizes.append(container.__len__)
        if len(container) <= _MOST_ITEMS:
            if isinstance(container, dict):
                for key in list(container):
                    self._watch(functools.partial(container.get, key), depth + 1)
            elif isinstance(container, list | tuple):
                items = list(container)
                self._queue += ((item, depth + 1) for item in items)
                self.values.append(
                    lambda: [each for each in container if isinstance(each, _SCALARS)]
                )

    def _watch(self, get: Callable[[], object], depth: int) -> None:
        """Watches a variable, which may be set to another object."""
        value = get()
        if value is None or isinstance(value, _CONTAINERS):
            self.sizes.append(lambda: _size(get()))
        if isinstance(value, _SCALARS):
            self.values.append(lambda: repr(now) if isinstance(now := get(), _SCALARS) else ...)
        else:
            self._queue.append((value, depth))
