"""`Watch`: notices what a program does to unsharded parameters, so that it reaches the shards.

Autograd's version counters show most writes. The others go through an alias, such as `.data`, so a
checksum is taken when one is handed out. `intercepts.py` tells the watch of that. An *audit* finds
the writes that leave no sign at all, as a kernel's do, by adding up the buffer before and after.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from anyshard.fsdp import binding
from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.slots import attributes_of, give_attributes
from anyshard.fsdp.unit_plan import PlanEntry, UnitPlan
from anyshard.fsdp.writes import checksum
from anyshard.runtime import dtensor_private, torch_private
from anyshard.runtime.torch_private import version, versions_of
from anyshard.tensor.dtensor import is_dtensor

MARK = "_anyshard_watch"


class Watched(Protocol):
    """What a watch needs of a unit."""

    plan: UnitPlan
    depth: int
    watch: Watch | None
    receiver: binding.Receiver
    is_always_audited: bool


class Watch:
    """The unsharded parameters on one buffer. It lasts as long as the program holds any of them."""

    def __init__(self, unit: Watched, buffer: UnitBuffer) -> None:
        self._unit, self._plan = weakref.ref(unit), weakref.ref(unit.plan)
        self._buffer: UnitBuffer | None = buffer
        self._tensors, self._versions = buffer.tensors, list(versions_of(buffer.tensors))
        self._sums: torch.Tensor | None = None  # when an audit began
        self._aliases: list[tuple[int, weakref.ref[torch.Tensor]]] = []
        self._made: list[list[weakref.ref[torch.Tensor]]] = []  # at each bind
        self._apart: list[tuple[int, weakref.ref[torch.Tensor], int]] = []  # with own versions
        self._checksums: dict[int, str] = {}
        self._assigned: dict[int, torch.Tensor] = {}  # by `.data = `
        self._attributes: dict[int, dict[str, Any]] = {}  # that the latest were given
        self.has_leaves = False

    def __reduce__(self) -> Any:
        return OrderedDict, ()  # a copy or a pickle of a parameter is an ordinary tensor

    def add(self, plan: UnitPlan, parameters: Sequence[torch.Tensor], are_leaves: bool) -> None:
        """Marks parameters that are about to be registered, and gives them their attributes."""
        self.has_leaves, self._attributes = are_leaves, {}
        for index, (shard, unsharded) in enumerate(zip(plan.parameters, parameters, strict=True)):
            if given := attributes_of(shard):
                self._attributes[index] = given
            unsharded.__dict__ = {**given, MARK: self}
        references = list(map(weakref.ref, parameters))
        if are_leaves:
            self._made, self._apart = [], []
        elif self._made:
            self._made = [each for each in self._made if any(r() is not None for r in each)]
            self._apart = [each for each in self._apart if each[1]() is not None]
        self._made.append(references)
        for index, unsharded in enumerate(parameters if are_leaves or plan.has_subclasses else ()):
            torch_private.mark_as_parameter(unsharded)
            if are_leaves or is_dtensor(unsharded):
                self._apart.append((index, references[index], version(unsharded)))

    def _live(self, index: int) -> list[torch.Tensor]:
        return [tensor for each in self._made if (tensor := each[index]()) is not None]

    def _values(self, index: int) -> torch.Tensor | None:
        """The entry's values as the program last saw them."""
        found = [self._assigned[index]] if index in self._assigned else self._live(index)
        if not found and self._tensors:
            return self._tensors[index]
        if not (found := found or self._live_aliases(index)):
            return None
        local = dtensor_private.dtensor_local(found[-1]) if is_dtensor(found[-1]) else found[-1]
        return torch_private.as_plain(local)

    def note_alias(self, index: int) -> None:
        """The program is getting a way to write to this entry that no version counter shows."""
        with torch_private.outside_modes():
            if index not in self._checksums and (values := self._values(index)) is not None:
                self._checksums[index] = checksum(values)

    def follow(self, index: int, alias: torch.Tensor) -> None:
        self._aliases = [each for each in self._aliases if each[1]() is not None]
        self._aliases.append((index, weakref.ref(alias)))

    def _live_aliases(self, index: int) -> list[torch.Tensor]:
        return [
            t for i, reference in self._aliases if i == index and (t := reference()) is not None
        ]

    def is_aliased(self, index: int) -> bool:
        return bool(self._live_aliases(index))

    def audit(self) -> None:
        """Has the next `take_writes` look at the values too. The host will wait for that."""
        if self._sums is None and self._buffer is not None:
            self._sums = self._buffer.sums()

    def note_assignment(self, index: int, tensor: torch.Tensor) -> None:
        self._assigned[index] = tensor

    def take_writes(self) -> dict[int, torch.Tensor]:
        """The values of the entries that have been written to since the last call."""
        written, versions = set(self._assigned), list(versions_of(self._tensors))
        if versions != self._versions:
            written.update(i for i, old in enumerate(self._versions) if versions[i] != old)
            self._versions = versions
        for at, (index, reference, old) in enumerate(self._apart):
            if (tensor := reference()) is not None and version(tensor) != old:
                written.add(index)
                self._apart[at] = index, reference, version(tensor)
        for index, old_sum in self._checksums.items():
            if (values := self._values(index)) is not None and (now := checksum(values)) != old_sum:
                written.add(index)
                self._checksums[index] = now
        if self._sums is not None and self._buffer is not None:
            changed = (self._sums != self._buffer.sums()).tolist()
            unseen = {index for index, is_changed in enumerate(changed) if is_changed} - written
            if unseen and (unit := self._unit()) is not None:
                unit.is_always_audited = True
            written, self._sums = written | unseen, None
        if not written:
            return {}
        found = {i: values for i in sorted(written) if (values := self._values(i)) is not None}
        self._assigned = {}
        return found

    def return_attributes(self, plan: UnitPlan) -> None:
        """Gives the shards the attributes that were set on the latest parameters, or deleted."""
        for index, reference in enumerate(self._made[-1] if self._made else ()):
            if (unsharded := reference()) is None:
                continue
            if len(unsharded.__dict__) > 1 or index in self._attributes:
                now, given = attributes_of(unsharded), self._attributes.get(index, {})
                now.pop(MARK, None)
                changed = {k: v for k, v in now.items() if k not in given or given[k] is not v}
                give_attributes(shard := plan.parameters[index], changed)
                for name in given.keys() - now.keys():
                    vars(shard).pop(name, None)
                self._attributes[index] = now

    def outlive(self) -> bool:
        """Lets go of the buffer. True if the program still holds some of the parameters."""
        self._buffer, self._tensors, self._versions = None, [], []
        self._apart = [
            (index, reference, version(tensor))
            for each in (() if self.has_leaves else self._made)
            for index, reference in enumerate(each)
            if (tensor := reference()) is not None
        ]
        return bool(self._apart or self._aliases) and self.is_held()

    def is_held(self) -> bool:
        references = [each[1] for each in self._apart] + [each[1] for each in self._aliases]
        return any(reference() is not None for reference in references)

    def latest(self) -> list[torch.Tensor]:
        """The parameters of the last bind."""
        return [t for each in self._made[-1:] for r in each if (t := r()) is not None]

    def _find(self, tensor: torch.Tensor) -> Origin | None:
        if (unit := self._unit()) is not None and unit.plan is self._plan():
            for each in self._made:
                for index, reference in enumerate(each):
                    if reference() is tensor:
                        return Origin(self, unit, index)
        return None

    def entry(self, index: int) -> PlanEntry | None:
        plan = self._plan()
        return None if plan is None else plan.entries[index]

    def set_requires_grad(self, unit: Watched, index: int, value: bool) -> None:
        """Of the shard, and of each of its unsharded parameters."""
        unit.plan.parameters[index].requires_grad_(value)
        for watch in {self, unit.watch or self}:
            for tensor in watch._live(index):
                if watch.has_leaves:
                    torch_private.set_requires_grad(tensor, value)
                elif tensor.requires_grad and not value:
                    binding.freeze(tensor)
                elif value and not tensor.requires_grad:
                    binding.thaw(tensor, unit.plan, index, unit.receiver)


class Origin(NamedTuple):
    """Where an unsharded parameter came from."""

    watch: Watch
    unit: Watched
    entry: int


def origin_of(tensor: torch.Tensor) -> Origin | None:
    """None for any other tensor, even one that has been given such a parameter's attributes."""
    watch = tensor.__dict__.get(MARK)
    return watch._find(tensor) if type(watch) is Watch else None
