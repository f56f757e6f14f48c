"""Reaches the tensors in a module's inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with `function` applied to the tensors in its lists, tuples, dicts and dataclasses.

    A container in which nothing changes is returned itself, since a module may write to it.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        kept = value.batch_sizes
        return PackedSequence(*map_tensors(lambda x: x if x is kept else function(x), list(value)))
    if isinstance(value, dict):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return value
    changed = {key: new for key, old in items if (new := map_tensors(function, old)) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))([changed.get(i, old) for i, old in items])
    result: Any = copy.copy(value)
    for key, new in changed.items():
        if isinstance(value, dict | list):
            result[key] = new
        else:
            object.__setattr__(result, key, new)  # the dataclass may be frozen
    return result


def cast_floats(dtype: torch.dtype, value: Any) -> Any:
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, value)
