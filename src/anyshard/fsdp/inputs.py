"""`ConvertedInputs`: a call's inputs on the unit's device and in its dtype.

Converting a tensor within a dict or a list takes a copy of the container. A module may write to its
inputs, as when each block adds a loss to a dict, and the caller expects to see that. So after the
call, what was written to the copies goes to the originals.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anyshard.runtime.containers import map_leaves
from anyshard.runtime.tensor_private import version


class ConvertedInputs:
    """`values` is `inputs`, with `convert` applied to each tensor in it."""

    def __init__(self, inputs: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._convert = convert
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, int]] = []  # old, new, its version
        self._containers: list[tuple[Any, Any, list[Any]]] = []  # old, new, its contents
        self.values = map_leaves(self._converted, inputs, torch.Tensor, self._note_copy)

    def _converted(self, tensor: torch.Tensor) -> torch.Tensor:
        if (new := self._convert(tensor)) is not tensor:
            self._tensors.append((tensor, new, version(new)))
        return new

    def _note_copy(self, old: Any, new: Any) -> None:
        self._containers.append((old, new, _contents(new)))

    def write_back(self, output: Any) -> Any:
        """Takes writes to the originals. Returns `output`, with originals for the copies."""
        tensors, containers = self._tensors, self._containers
        originals = {id(new): old for old, new, _ in containers if not isinstance(new, tuple)}
        output = _with_originals(output, originals)
        originals |= {id(new): old for old, new, _ in containers}
        for old, new, before in tensors:
            if version(new) != before:
                _write_back(old, new)
            originals[id(new)] = old
        for old, new, contents in containers:
            if list(map(id, contents)) != list(map(id, _contents(new))):
                _refill(old, new, originals)
        return output


def _write_back(old: torch.Tensor, new: torch.Tensor) -> None:
    """Gives `old` the graph of `new`, and the elements that are not just its own, rounded."""
    if old.is_leaf and old.requires_grad and torch.is_grad_enabled():
        return  # the module could write to it only because it had a copy
    with torch.no_grad():
        written = new.to(old.device)
        values = torch.where(written == old.to(new.dtype), old, written.to(old.dtype))
    if new.requires_grad:
        old.copy_(new)
    with torch.no_grad():
        old.copy_(values)


def _members(container: Any) -> Any:
    return container if isinstance(container, dict) else getattr(container, "__dict__", {})


def _contents(container: Any) -> list[Any]:
    if isinstance(container, list | tuple):
        return list(container)
    return [each for item in _members(container).items() for each in item]


def _refill(old: Any, new: Any, originals: dict[int, Any]) -> None:
    if isinstance(old, list):
        old[:] = [originals.get(id(value), value) for value in new]
    elif not isinstance(old, tuple):
        members = _members(old)
        for key in members.keys() - _members(new).keys():
            del members[key]
        for key, value in _members(new).items():
            members[key] = originals.get(id(value), value)


def _with_originals(output: Any, originals: dict[int, Any]) -> Any:
    if type(output) is tuple and originals:
        return tuple(_with_originals(each, originals) for each in output)
    return originals.get(id(output), output)
