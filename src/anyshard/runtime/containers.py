"""Reaches the values inside nested lists, tuples, dicts and dataclasses.

PyTorch's pytree would do, but it passes over dataclasses that have not been registered with it.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_leaves(
    function: Callable[[Any], Any],
    value: Any,
    kind: type = object,
    on_copy: Callable[[Any, Any], None] | None = None,
) -> Any:
    """`value` with `function` applied to each instance of `kind` in it that is no container.

    A container in which nothing changes is returned itself, since its owner may write to it. Any
    other is copied, and given to `on_copy` with its copy.
    """
    items = None if isinstance(value, torch.Tensor) else _items_of(value)
    if items is None:
        return function(value) if isinstance(value, kind) else value
    changed = {}
    for key, old in items:
        new = map_leaves(function, old, kind, on_copy)
        if new is not old:
            changed[key] = new
    if not changed:
        return value
    result = _with_items(value, changed)
    if on_copy is not None:
        on_copy(value, result)
    return result


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return map_leaves(function, value, torch.Tensor)


def cast_floats(dtype: torch.dtype, value: Any) -> Any:
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def _items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and values, or None for a leaf."""
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        return [(index, item) for index, item in enumerate(value) if item is not value.batch_sizes]
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def _with_items(container: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        make = getattr(container, "_make", type(container))  # a named tuple has its own way
        return make([changed.get(index, item) for index, item in enumerate(container)])
    result = copy.copy(container)
    for key, new in changed.items():
        if isinstance(container, dict | list):
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # the dataclass may be frozen
    return result
