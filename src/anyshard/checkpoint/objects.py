"""The kinds of object that a checkpoint's state may hold, and the names of their tensors."""

from __future__ import annotations

from collections.abc import Collection, Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from anyshard.errors import MismatchError, name_ranks
from anyshard.formats.stored import Path, is_within, key_of
from anyshard.formats.tree import holds
from anyshard.formats.values import MAX_DEPTH
from anyshard.move import aliases
from anyshard.state.describe import LocalState
from anyshard.state.walk import Leaf, add_leaf, name_key
from anyshard.tensor import quantised
from anyshard.tensor.local import as_local


@dataclass(eq=False)
class PerRank:
    """State that is meant to differ between ranks, like a data loader or `torch.get_rng_state()`.

    Each rank's `value` is saved, and goes back to the same rank of a group of the same size.
    To load at any size, ask with `every=True`: `value` becomes the list of all ranks' values.
    """

    value: Any = None
    every: bool = field(default=False, kw_only=True)


def asks_for_other_ranks(state: Any, per_rank: Container[str]) -> bool:
    """Whether a target wants more than its own of what was saved with `PerRank` at these keys."""

    def names_a_rank(value: Any, path: Path) -> bool:
        if path and is_within(key_of(path).rpartition(".")[0], per_rank) and value is not None:
            return not isinstance(value, PerRank)
        below = value.items() if isinstance(value, Mapping) and len(path) < MAX_DEPTH else ()
        return any(names_a_rank(child, (*path, step)) for step, child in below)

    is_every = holds(state, lambda value: isinstance(value, PerRank) and value.every, ())
    return is_every or names_a_rank(state, ())


def rank_step(position: int) -> str:
    """What a rank's `PerRank` value is stored under."""
    return f"rank{position}"


def is_stateful(value: Any) -> bool:
    return callable(getattr(type(value), "state_dict", None)) or (
        hasattr(value, "__dict__")
        and not isinstance(value, type | dict | torch.Tensor)
        and callable(getattr(value, "state_dict", None))
    )


def has_handler(value: Any) -> bool:
    """Whether a value is saved and loaded by a rule of its own, unlike plain values and containers.

    That is so for tensors, `PerRank`, and any object with a `state_dict`.
    """
    if type(value) in (int, float, str, dict, list, tuple):
        return False
    return isinstance(value, (torch.Tensor, PerRank)) or is_stateful(value)


def as_dict(state: Any) -> Any:
    """An object's state dict as a plain dict, which is stored entry by entry."""
    return dict(state) if isinstance(state, Mapping) else state


class NamedTensors:
    """The tensors found in a state, by key. An optimizer looks up its parameters' names here.

    With `opens_quantised`, a quantised weight stands for its inner tensors.
    """

    def __init__(self, opens_quantised: bool = True) -> None:
        self._opens_quantised = opens_quantised
        self.leaves: dict[str, Leaf] = {}
        self._added: list[Leaf] = []
        self._by_memory: dict[Hashable, list[tuple[str, str]]] = {}

    def add(self, leaf: Leaf) -> None:
        key = key_of(leaf.path)
        if self._opens_quantised and quantised.is_quantised(leaf.value):
            for name, inner in quantised.stored_tensors(leaf.value, name_key(key)).items():
                add_leaf(
                    self.leaves, f"{key}.{name}", Leaf((*leaf.path, name), inner, leaf.is_buffer)
                )
        else:
            add_leaf(self.leaves, key, leaf)
        self._added.append(leaf)

    def names_of(self, tensor: torch.Tensor) -> list[tuple[str, str]]:
        """For each place where this tensor's memory is: its key, and its name within its module."""
        if not self._by_memory:
            for leaf in self._added:
                key, short = key_of(leaf.path), key_of(leaf.path[-1:])
                self._by_memory.setdefault(memory_of(leaf.value, key), []).append((key, short))
        return self._by_memory.get(memory_of(tensor, "a parameter"), [])


def require_within_group(local: LocalState, ranks: Collection[int]) -> None:
    """Raises if a tensor is sharded over ranks that take no part in the call."""
    shardings = {id(t.sharding): (t.sharding, key) for key, t in local.tensors.items()}
    keys_by_mesh = {sharding.mesh: key for sharding, key in shardings.values() if sharding}
    for mesh, key in keys_by_mesh.items():
        if outside := set(mesh.ranks).difference(ranks):
            raise MismatchError(
                f"{name_key(key)} is sharded over {name_ranks(mesh.ranks)}, but the group lacks "
                f"{name_ranks(outside)}. Make the call on all of those ranks, with a group= that "
                "has them or with none; or pass the tensor's full_tensor()"
            )


def memory_of(tensor: torch.Tensor, what: str) -> Hashable:
    """A key that is equal for tensors which are the very same elements, such as tied weights."""
    if quantised.is_quantised(tensor):
        tensor = next(iter(quantised.stored_tensors(tensor, what).values()))
    return aliases.identity(as_local(tensor, what).shards)
