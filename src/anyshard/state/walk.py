"""State dicts: tensors, modules and nested containers of them, under flat, dotted keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from anyshard.errors import InvalidTypeError, InvalidValueError

Path = tuple[str | int, ...]


class Leaf(NamedTuple):
    path: Path
    value: Any
    is_buffer: bool = False  # of a module
    is_copy: bool = False  # made by a module's state_dict hook, so that writing to it is in vain


def flatten(state: Any) -> dict[str, Leaf]:
    """Everything in `state` but None, by its path joined with dots. A bare tensor's key is ""."""
    leaves: dict[str, Leaf] = {}
    _visit(leaves, "", (), state)
    return leaves


def _visit(leaves: dict[str, Leaf], key: str, path: Path, value: Any) -> None:
    if isinstance(value, torch.Tensor) or (children := _children(value)) is None:
        if value is not None:
            _add(leaves, key, Leaf(path, value))
        return
    prefix = f"{key}." if path else ""
    if isinstance(value, torch.nn.Module):
        for name, leaf in module_leaves(value, children, path).items():
            _add(leaves, prefix + name, leaf)
        return
    for name, child in children.items():
        _visit(leaves, f"{prefix}{name}", (*path, _step(name)), child)


def _add(leaves: dict[str, Leaf], key: str, leaf: Leaf) -> None:
    if leaves.setdefault(key, leaf) is not leaf:
        raise InvalidValueError(f"{leaves[key].path} and {leaf.path} are both called {key!r}")


def module_leaves(module: torch.nn.Module, state: Mapping[str, Any], path: Path) -> dict[str, Leaf]:
    """The tensors in a module's state dict, without its extra state."""
    buffers = {id(buffer): buffer for buffer in module.buffers()}
    own = {id(parameter): parameter for parameter in module.parameters()} | buffers
    tensors = {
        name: value
        for name, value in state.items()
        if isinstance(value, torch.Tensor) and name.rpartition(".")[2] != "_extra_state"
    }
    others = {name: t for name, t in tensors.items() if id(t) not in own and _is_plain(t)}
    memory = {t.untyped_storage().data_ptr() for t in own.values() if others and _is_plain(t)}
    copies = {name for name, t in others.items() if t.untyped_storage().data_ptr() not in memory}
    return {
        name: Leaf((*path, name), tensor, id(tensor) in buffers, name in copies)
        for name, tensor in tensors.items()
    }


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _step(name: Any) -> str | int:
    return name if isinstance(name, (str, int)) else str(name)


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, torch.nn.Module):
        return value.state_dict(keep_vars=True)
    if isinstance(value, Iterator):
        raise InvalidTypeError(f"a state holds {value!r}, which can be read only once; use dict()")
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
