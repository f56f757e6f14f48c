"""Walks a state dict: tensors, modules and nested containers of them, under dotted keys.

Checkpoints open modules with `ModuleState` too, but walk containers with `formats/tree.py`: they
keep None, empty containers and the types of keys, and store a list with no tensors as one value.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec
import torch
from torch import nn

from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.formats.stored import Path
from anyshard.runtime import module_private


class Leaf(msgspec.Struct):
    """A tensor, or another value that is no container, and its place in a state dict."""

    path: Path
    value: Any
    is_buffer: bool = False  # of a module
    is_copy: bool = False  # made by a module's state_dict hook, so that writing to it is in vain
    bare_key: str | None = None  # in a wrapped module, its key without the wrappers' prefixes


def flatten(state: Any) -> dict[str, Leaf]:
    """Everything in `state` but None, by its path joined with dots. A lone tensor's key is ""."""
    leaves: dict[str, Leaf] = {}
    _visit(leaves, "", (), state)
    return leaves


def _visit(leaves: dict[str, Leaf], key: str, path: Path, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        add_leaf(leaves, key, Leaf(path, value))
    elif isinstance(value, nn.Module):
        prefix = f"{key}." if path else ""
        for name, leaf in ModuleState(value).tensors(path, prefix).items():
            add_leaf(leaves, prefix + name, leaf)
    elif (children := children_of(value)) is not None:
        prefix = f"{key}." if path else ""
        for name, child in children.items():
            below = f"{prefix}{name}"
            if type(name) is str and isinstance(child, torch.Tensor) and below not in leaves:
                leaves[below] = Leaf((*path, name), child)  # the usual case, without three calls
            else:
                _visit(leaves, below, (*path, _step(name)), child)
    elif value is not None:
        add_leaf(leaves, key, Leaf(path, value))


def add_leaf(leaves: dict[str, Leaf], key: str, leaf: Leaf) -> None:
    """Adds `leaf`, or refuses if another one has its key."""
    if leaves.setdefault(key, leaf) is not leaf:
        raise InvalidValueError(f"{leaves[key].path} and {leaf.path} are both called {key!r}")


class ModuleState:
    """A module's state dict, with what its keys and values alone don't tell."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.values: dict[str, Any] = module.state_dict(keep_vars=True)
        self._wrappers = list(_wrapper_prefixes(module))[::-1]
        self.bare_names = {name: self._bare_name(name) for name in self.values}
        self._buffers = dict(module.named_buffers(remove_duplicate=False))
        hooked = [self.values[name] for name in self._buffers if name in self.values]  # maybe cast
        self.buffer_ids = frozenset(map(id, [*self._buffers.values(), *hooked]))

    def bare_prefix(self, prefix: str) -> str:
        """What a submodule's keys begin with, given its path and a dot. Wrappers don't count."""
        return self._bare_name(module_private.without_hidden_steps(prefix))

    def _bare_name(self, name: str) -> str:
        for outer, prefix in self._wrappers:
            if name.startswith(prefix):
                name = outer + name.removeprefix(prefix)
        return name

    def bare(self) -> dict[str, Any]:
        """The state dict that the module would have with no wrappers."""
        entries = module_private.metadata(self.values).items()
        return module_private.with_metadata(
            {self.bare_names[name]: value for name, value in self.values.items()},
            {self.bare_prefix(f"{name}.")[:-1]: entry for name, entry in entries},
        )

    @cached_property
    def own_tensors(self) -> dict[int, torch.Tensor]:
        """The module's parameters and buffers, by their `id`."""
        return {id(t): t for t in (*self.module.parameters(), *self._buffers.values())}

    def tensors(self, path: Path = (), prefix: str = "") -> dict[str, Leaf]:
        """Its tensors without its extra state, by name, for a module at `path` in a state."""
        tensors = {
            name: value
            for name, value in self.values.items()
            if isinstance(value, torch.Tensor) and not is_extra_state(name)
        }
        own = self.own_tensors
        others = {name: t for name, t in tensors.items() if id(t) not in own and _is_plain(t)}
        memory = {t.untyped_storage().data_ptr() for t in own.values() if others and _is_plain(t)}
        copies = {n for n, t in others.items() if t.untyped_storage().data_ptr() not in memory}
        bare = {name: prefix + bare for name, bare in self.bare_names.items() if bare != name}
        return {
            name: Leaf((*path, name), t, id(t) in self.buffer_ids, name in copies, bare.get(name))
            for name, t in tensors.items()
        }


def is_extra_state(name: str) -> bool:
    """Whether this entry of a module's state dict comes from `get_extra_state`."""
    return name.rpartition(".")[2] == "_extra_state"


def is_wrapper(module: Any) -> bool:
    """Whether it is one of the modules that DDP, DataParallel and torch.compile put around one."""
    is_parallel = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    return is_parallel or type(module).__name__ == "OptimizedModule"


def _wrapper_prefixes(module: nn.Module) -> Iterator[tuple[str, str]]:
    """For each wrapper, outermost first: the prefix of its keys without its own part, and with."""
    for name, inner in module.named_modules(remove_duplicate=False):
        if is_wrapper(inner):
            outer = module_private.without_hidden_steps(f"{name}." if name else "")
            for child, _ in inner.named_children():
                if child in ("module", "_orig_mod"):
                    yield outer, f"{outer}{child}."


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided


def _step(name: Any) -> str | int:
    return name if isinstance(name, (str, int)) else str(name)


def children_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, nn.Module):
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
    if (children := children_of(template)) is None and not values:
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
