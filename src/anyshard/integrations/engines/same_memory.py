"""Keeps what an engine derives from its weights at the addresses that captured graphs read.

Repacking a layer often builds a new kernel object, with new tensors for its scales and strides. A
CUDA graph goes on reading the old ones. So the new values are copied into the old tensors, and the
new objects are pointed at that memory too.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from anyshard.runtime import module_private

_DEPTH = 6  # as in a method's kernel's experts' configuration's description's scale
_KEPT = "_anyshard_captured"


@contextmanager
def in_the_same_memory(owners: Iterable[Any]) -> Iterator[None]:
    """The block may replace what these objects hold, and its tensors then take the old places."""
    before = [(owner, _members(owner)) for owner in owners]
    yield
    for owner, old in before:
        new = _members(owner)
        replaced = {name: value for name, value in old.items() if new.get(name) is not value}
        move_back(_pairs(replaced, new, _DEPTH, set()))
        # A graph may also read a workspace that only the first kernel object has.
        kept = {name: value for name, value in replaced.items() if not inspect.isroutine(value)}
        if kept:
            vars(owner)[_KEPT] = kept | vars(owner).get(_KEPT, {})


def fits(tensor: torch.Tensor | None, form: torch.Tensor) -> bool:
    return tensor is not None and (tensor.shape, tensor.dtype) == (form.shape, form.dtype)


def move_back(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copies each new tensor into its old one, and makes it a view of that."""
    moving = [(old, new) for old, new in pairs if not old.is_set_to(new)]
    written = {old.untyped_storage().data_ptr() for old, _ in moving}
    with torch.inference_mode():
        values = [
            new.clone() if new.untyped_storage().data_ptr() in written else new for _, new in moving
        ]
        for (old, _), value in zip(moving, values, strict=True):
            old.data.copy_(value)
    for old, new in moving:
        new.data = old.data


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    members = dict(getattr(value, "__dict__", {}))
    members.pop(_KEPT, None)
    if isinstance(value, nn.Module):
        for slots in module_private.tensor_slots(value):
            members |= slots
    return members


def _pairs(
    old: Any, new: Any, depth: int, seen: set[int]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tensors that lie at the same places within two objects, and have the same form."""
    if old is new:
        return
    if isinstance(old, torch.Tensor):
        if isinstance(new, torch.Tensor) and fits(new, old) and new.device == old.device:
            yield old, new
    elif depth and type(old) is type(new) and id(old) not in seen:
        seen.add(id(old))
        theirs = _members(new)
        for name, value in _members(old).items():
            yield from _pairs(value, theirs.get(name), depth - 1, seen)
