"""State dicts: tensors, modules and nested containers of them, under flat, dotted keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from anyshard.errors import InvalidValueError

Path = tuple[str | int, ...]


class Leaf(NamedTuple):
    path: Path
    value: Any
    is_buffer: bool = False  # of a module


def flatten(state: Any) -> dict[str, Leaf]:
    """Everything in `state` but None, by its path joined with dots. A bare tensor's key is ""."""
    leaves: dict[str, Leaf] = {}
    _visit(leaves, "", (), state, set())
    return leaves


def _visit(leaves: dict[str, Leaf], key: str, path: Path, value: Any, buffers: set[int]) -> None:
    if isinstance(value, torch.Tensor) or (children := _children(value)) is None:
        if key in leaves:
            raise InvalidValueError(f"{leaves[key].path} and {path} are both called {key!r}")
        if value is not None:
            leaves[key] = Leaf(path, value, id(value) in buffers)
        return
    if isinstance(value, torch.nn.Module):
        buffers = set(map(id, value.buffers()))
    prefix = f"{key}." if path else ""
    for name, child in children.items():
        _visit(leaves, f"{prefix}{name}", (*path, _step(name)), child, buffers)


def _step(name: Any) -> str | int:
    return name if isinstance(name, (str, int)) else str(name)


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, torch.nn.Module):
        return value.state_dict(keep_vars=True)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def rebuild(template: Any, values: Mapping[Path, Any]) -> Any:
    """`template` with `values` in place of its leaves, and with those added that it lacks.

    A module becomes its state dict.
    """
    if () in values:
        return values[()]
    if (children := _children(template)) is None and not values:
        return template
    below: dict[Any, dict[Path, Any]] = {}
    for path, value in values.items():
        below.setdefault(path[0], {})[path[1:]] = value
    built = {
        name: rebuild(child, below.pop(_step(name), {})) for name, child in (children or {}).items()
    }
    built |= {name: rebuild(None, rest) for name, rest in below.items()}
    if isinstance(template, list | tuple) and list(built) == list(range(len(built))):
        return list(built.values()) if isinstance(template, list) else tuple(built.values())
    return built


def name_key(key: str) -> str:
    """A key as messages name it."""
    return repr(key) if key else "the tensor"
