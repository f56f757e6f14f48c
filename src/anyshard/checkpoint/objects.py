"""The objects that a checkpoint takes as they are, and the names of their parameters."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from anyshard.move import aliases
from anyshard.tensor.local import as_local


@dataclass(eq=False)
class PerRank:
    """State that is meant to differ between ranks, such as a generator's or a data loader's.

    Each rank's `value` is saved, and goes back to the same rank of a group of the same size.
    """

    value: Any = None


def rank_step(position: int) -> str:
    """What a rank's `PerRank` value is stored under."""
    return f"rank{position}"


def is_stateful(value: Any) -> bool:
    return callable(getattr(type(value), "state_dict", None)) or (
        hasattr(value, "__dict__")
        and not isinstance(value, type | dict | torch.Tensor)
        and callable(getattr(value, "state_dict", None))
    )


def is_special(value: Any) -> bool:
    """Whether it is more than a plain value or a container."""
    if type(value) in (int, float, str, dict, list, tuple):
        return False
    return isinstance(value, torch.Tensor | PerRank) or is_stateful(value)


def module_state(module: nn.Module) -> tuple[dict[str, Any], dict[str, str]]:
    """Its state dict, and for each key the name without the wrappers of DDP and torch.compile."""
    state, wrappers = module.state_dict(keep_vars=True), []
    for name, inner in module.named_modules(remove_duplicate=False):
        outer = f"{name}." if name else ""
        if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel):
            wrappers.append((outer, f"{outer}module."))
        elif type(inner).__name__ == "OptimizedModule":
            wrappers += [(outer, f"{outer}{child}.") for child, _ in inner.named_children()]
    names = {key: key for key in state}
    for outer, prefix in reversed(wrappers):
        for key, name in names.items():
            if name.startswith(prefix):
                names[key] = outer + name.removeprefix(prefix)
    return state, names


class Names:
    """The keys under which tensors appear in a state, for an optimizer to find its parameters."""

    def __init__(self) -> None:
        self._entries: list[tuple[torch.Tensor, str, str]] = []
        self._found: dict[Hashable, list[tuple[str, str]]] = {}

    def add(self, tensor: torch.Tensor, key: str, short: str) -> None:
        """`short` is the name within its module or dict."""
        self._entries.append((tensor, key, short))

    def of(self, tensor: torch.Tensor) -> list[tuple[str, str]]:
        """Both names of each entry that is this tensor, or that `detach` made from it."""
        if not self._found:
            for known, key, short in self._entries:
                self._found.setdefault(memory_of(known, key), []).append((key, short))
        return self._found.get(memory_of(tensor, "a parameter"), [])


def memory_of(tensor: torch.Tensor, what: str) -> Hashable:
    """Equal for tensors that are the very same elements."""
    return aliases.identity(as_local(tensor, what).shards)
