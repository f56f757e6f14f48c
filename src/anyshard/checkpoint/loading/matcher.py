"""`StateMatcher` pairs each entry of the caller's `into` with what was saved at the same path."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from anyshard.checkpoint.loading.module_hooks import ModuleLoader
from anyshard.checkpoint.loading.saved_state import (
    ABSENT,
    ByRank,
    entries,
    saved_state,
    substitute,
    with_keys_of,
)
from anyshard.checkpoint.objects import NamedTensors, has_handler, memory_of, rank_step
from anyshard.comm.job import Group
from anyshard.errors import InvalidTypeError
from anyshard.formats import tree
from anyshard.formats.stored import Path, Stored, is_within, key_of
from anyshard.state.walk import Leaf


class Entry(NamedTuple):
    """One place in the state."""

    live: Any  # what the caller has there
    saved: Any  # what the checkpoint has there, with slots for tensors, or ABSENT
    path: Path
    # True inside an object's state dict. The object gets a new dict, so nothing is updated in
    # place.
    is_replaced: bool = False

    @property
    def key(self) -> str:
        return key_of(self.path)


class Handler(ABC):
    """Loads one kind of entry. The tensors that `resolve` asks for are read before `apply`.

    The simplest handler calls `matcher.request_tensors(entry.saved)` and adds its key to
    `matcher.whole_keys` in `resolve`, and gets the saved value from `matcher.with_tensors` in
    `apply`. If `entry.saved` is ABSENT, it adds its key to `matcher.missing`.
    """

    def __init__(self, matcher: StateMatcher, entry: Entry) -> None:
        self.matcher, self.entry = matcher, entry

    @abstractmethod
    def resolve(self) -> None:
        """Tells the matcher which tensors the entry needs, and what the checkpoint lacks."""

    @abstractmethod
    def apply(self) -> Any:
        """Gives the entry its loaded state, and returns its value in the load's result."""


class StateMatcher:
    """What one rank asks of a checkpoint. Handlers fill it in. Not collective.

    Args:
        handler_for: chooses the handler of an entry.
    """

    def __init__(
        self,
        into: Any,
        stored: Stored,
        group: Group,
        handler_for: Callable[[StateMatcher, Entry], Handler],
    ) -> None:
        if not (into is None or has_handler(into) or isinstance(into, Mapping | list | tuple)):
            raise InvalidTypeError(
                f"into must be a dict, a module or a tensor, not a {type(into).__name__}"
            )
        self.stored, self.saved, self.group = stored, saved_state(stored), group
        self.wants_all = into is None
        self.named = NamedTensors()
        self.leaves = self.named.leaves  # the caller's tensors, which are filled in place
        self.new_tensors: dict[str, torch.Tensor | None] = {}  # None until `read` makes them
        self.modules: list[ModuleLoader] = []
        self.optimizers: list[Entry] = []
        self.objects: list[Entry] = []  # the others that have a state dict
        # By a scheduler's key: for each of its optimizer's groups, the position it was saved at.
        self.group_orders: dict[str, list[int | None]] = {}
        self.missing: dict[str, str] = {}  # entries that are not tensors, each with a hint
        self.unfilled: set[str] = set()  # the leaves that turn out to have no source
        self.whole_keys: list[
            str
        ] = []  # entries that come back whole: nothing in them is unexpected
        self.per_rank_keys: set[str] = set()  # this rank's entries within `PerRank`
        self.object_keys: set[str] = set()  # tensors in objects' state, which may be replaced
        self.module_keys: set[str] = set()  # entries of modules' state dicts
        self.value_keys: set[str] = set()  # plain values that the caller has asked for
        self._handler_for = handler_for

        asked = {"": into} if has_handler(into) else into
        asked = asked if isinstance(asked, Mapping) else entries(asked)
        self.asked_keys = [str(step) for step, entry in asked.items() if entry is not None]
        # This rank's `PerRank` state comes back unasked, like a plain value.
        substitute(self.saved, lambda slot: self.request_tensors(self.own_part(slot)))
        self.root = self.resolve(Entry({} if into is None else into, self.saved, ()))
        self._separate_aliases(self.object_keys - self.module_keys)

    def resolve(self, entry: Entry) -> Handler:
        """Chooses the entry's handler, and has it resolve the entry."""
        tree.check_depth(entry.path, len(entry.path))
        entry = entry._replace(saved=with_keys_of(entry.live, entry.saved))
        handler = self._handler_for(self, entry)
        handler.resolve()
        return handler

    def _separate_aliases(self, replaceable: set[str]) -> None:
        """Gives an object's tensor its own memory if it aliases one that was saved apart from it.

        A running average, for example, may start as an alias of its model's weights.
        """
        if not replaceable:
            return
        sources: dict[Hashable, str] = {}
        for key in sorted(self.leaves, key=lambda key: key in replaceable):
            leaf, saved = self.leaves[key], self.stored.tensors.get(key)
            if saved is None and key in replaceable:
                continue
            source = saved.owner if saved else key
            first = sources.setdefault(memory_of(leaf.value, key), source)
            if first != source and key in replaceable:
                self.leaves[key] = Leaf(leaf.path, leaf.value.detach().clone())

    def is_per_rank(self, key: str) -> bool:
        """Whether the key lies within a `PerRank`, so that no other rank knows of it."""
        return bool(self.per_rank_keys) and is_within(key, self.per_rank_keys)

    def shared_keys(self, keys: Iterable[str]) -> list[str]:
        """The keys that do not lie within a `PerRank`."""
        return [key for key in keys if not self.is_per_rank(key)]

    def own_part(self, saved: Any) -> Any:
        """This rank's part of what `PerRank` saved, or ABSENT if the group had another size."""
        if isinstance(saved, ByRank) and saved.ranks == len(self.group.ranks):
            return saved.values.get(rank_step(self.group.index), ABSENT)
        return ABSENT

    def request_tensors(self, saved: Any) -> None:
        """Asks for a new CPU tensor for each tensor slot within `saved`."""

        def request(slot: tree.TensorSlot | ByRank) -> None:
            if isinstance(slot, ByRank):
                self.request_tensors(self.own_part(slot))
            else:
                self.new_tensors[slot.key] = None

        substitute(saved, request)

    def with_tensors(self, saved: Any) -> Any:
        """`saved` with the requested tensors in their slots. Other slots are left out."""

        def replace(slot: tree.TensorSlot | ByRank) -> Any:
            if isinstance(slot, ByRank):
                return self.with_tensors(self.own_part(slot))
            tensor = self.new_tensors.get(slot.key)
            return ABSENT if tensor is None else tensor

        return substitute(saved, replace)

    def with_blocked(self, missing: dict[str, str]) -> dict[str, str]:
        """`missing`, plus the asked-for entries that were unsafe to unpickle, with the reasons."""
        needed = {*self.whole_keys, *self.value_keys, *(entry.key for entry in self.optimizers)}
        result = dict(missing)
        for blocked, reason in self.stored.blocked.items():
            affected = [key for key in missing if is_within(key, [blocked])]
            if not affected and is_within(blocked, needed):
                affected = [blocked]
            result |= dict.fromkeys(affected, f": {reason}")
        return result

    def gaps_in_state_dicts(self) -> list[str]:
        """The tensors that can't be read, in dicts that would pass for whole state dicts.

        A dtype that PyTorch lacks makes no gap, since no module could have such a tensor.
        """
        stored = self.stored
        if not stored.blocked_tensors or stored.format == "safetensors":
            return []
        others = [path for path, _ in stored.values]
        others += [tensor.path[:-1] for tensor in stored.tensors.values()]
        mixed = {key_of(path[:depth]) for path in others for depth in range(len(path))}
        return [key for key, home in stored.blocked_tensors.items() if home not in mixed]
