"""`WriteTracker`: finds what a program did to unsharded parameters, so that it reaches the shards.

It has three ways to notice a write:

1. Autograd's version counters, which cost nothing.
2. A checksum of one parameter, taken when the program asks for its raw memory (`unsharded.py`).
3. Checksums of the whole buffer, which find writes that leave no sign at all, such as a kernel's.
   The host must wait for those, so a unit takes them only at certain times.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from anyshard.errors import InvalidValueError
from anyshard.fsdp import binding
from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.plan_entry import PlanEntry
from anyshard.fsdp.slots import ORIGIN, attributes_of, give_attributes
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.unsharded import (
    Role,
    TrackingTag,
    UnshardedParameter,
    is_tracked,
    unsharded_class,
)
from anyshard.move.checksums import checksum
from anyshard.runtime import operator_private, tensor_private
from anyshard.runtime.tensor_private import version, versions_of
from anyshard.tensor.local import is_sharded, layout_key, local_part
from anyshard.tensor.subclasses import is_wrapper

TensorRef = weakref.ref[torch.Tensor]


class TrackedUnit(Protocol):
    """What a tracker needs of its unit."""

    plan: UnitPlan
    depth: int
    receiver: binding.Receiver
    writes_without_sign: bool

    @property
    def tracker(self) -> WriteTracker | None: ...

    def is_between_passes(self) -> bool: ...


class _Counted(NamedTuple):
    """A tensor whose version counter is read by itself, rather than through the buffer's tensor."""

    entry: int
    tensor: TensorRef
    version: int


class WriteTracker:
    """Tracks the unsharded parameters on one buffer, for as long as the program holds any of them.

    Parameters are named by the index of their entry in the unit's plan.
    """

    def __init__(self, unit: TrackedUnit, buffer: UnitBuffer) -> None:
        self._unit, self._plan = weakref.ref(unit), weakref.ref(unit.plan)
        self._buffer: UnitBuffer | None = buffer
        self._tensors = buffer.tensors[: len(unit.plan.entries)]
        self._versions = list(versions_of(self._tensors))
        self._bindings: list[list[TensorRef]] = []  # the parameters that each `bind` has made
        self._aliases: list[tuple[int, TensorRef]] = []  # from `data` and `detach()`
        self._counted: list[_Counted] = []
        self._checksums: dict[int, int] = {}
        self._buffer_checksums: torch.Tensor | None = None
        self._checksums_can_wait = False
        self._assigned: dict[int, torch.Tensor] = {}  # parameters whose `data` was replaced
        self._attributes: dict[int, dict[str, Any]] = {}  # that the latest parameters were given
        self._has_leaves = False  # see `binding.Leaves`

    def add(self, plan: UnitPlan, parameters: Sequence[torch.Tensor], are_leaves: bool) -> None:
        """Marks parameters that are about to be registered, and gives them their attributes."""
        self._has_leaves, self._attributes = are_leaves, {}
        if are_leaves:
            self._bindings, self._counted = [], []
        elif self._bindings:
            self._bindings = [refs for refs in self._bindings if _any_alive(refs)]
            self._counted = [each for each in self._counted if each.tensor() is not None]
        references = list(map(weakref.ref, parameters))
        self._bindings.append(references)
        role = Role.PARAMETER
        for index, (shard, unsharded) in enumerate(zip(plan.parameters, parameters, strict=True)):
            marks = unsharded.__dict__
            if not (plan.extensions and is_wrapper(unsharded)):  # which has its data there
                marks.clear()
            if attributes := attributes_of(shard):
                self._attributes[index] = attributes
                marks.update(attributes)
            marks[ORIGIN] = TrackingTag((self, index, role))
            if type(unsharded) is UnshardedParameter and not (are_leaves or plan.extensions):
                continue
            if not isinstance(unsharded, nn.Parameter):
                tensor_private.mark_as_parameter(unsharded)
            if are_leaves or is_wrapper(unsharded) or plan.has_extension(index):
                self._counted.append(_Counted(index, references[index], version(unsharded)))

    def track_dtensors(self) -> None:
        """Gives the latest tensor-parallel parameters the overrides that the others always have.

        `torch.compile` takes no subclass of DTensor. So they get one only when they are left to the
        program between passes. The next pass binds new ones.
        """
        plan = self._plan()
        if plan is None or not plan.is_tensor_parallel or self._has_leaves:
            return
        for parameter in self.latest():
            if is_sharded(parameter) and not is_tracked(parameter):
                parameter.__class__ = unsharded_class(type(parameter))

    def latest(self) -> list[torch.Tensor]:
        """The parameters of the last `bind` that are still alive."""
        return _alive(self._bindings[-1]) if self._bindings else []

    def entry(self, index: int) -> PlanEntry | None:
        plan = self._plan()
        return None if plan is None else plan.entries[index]

    def _current_unit(self) -> TrackedUnit | None:
        """The unit, unless it has gone or has other shards by now."""
        unit = self._unit()
        return unit if unit is not None and unit.plan is self._plan() else None

    def _live_parameters(self, index: int) -> list[torch.Tensor]:
        return _alive([references[index] for references in self._bindings])

    def _live_aliases(self, index: int) -> list[torch.Tensor]:
        return _alive([alias for entry, alias in self._aliases if entry == index])

    def is_aliased(self, index: int) -> bool:
        """Whether the program still holds what the parameter's `data` or `detach()` gave."""
        return bool(self._live_aliases(index))

    def _values(self, index: int) -> torch.Tensor | None:
        """The parameter's values as the program last saw them, as a plain tensor."""
        if index in self._assigned:
            holder = self._assigned[index]
        elif parameters := self._live_parameters(index):
            holder = parameters[-1]
        elif self._tensors:
            return self._tensors[index]
        elif aliases := self._live_aliases(index):
            holder = aliases[-1]
        else:
            return None
        local = local_part(holder)
        return local if is_wrapper(local) else tensor_private.as_plain(local)

    # What unsharded parameters report.

    def note_alias(self, index: int, alias: torch.Tensor) -> None:
        self._aliases = [each for each in self._aliases if each[1]() is not None]
        self._aliases.append((index, weakref.ref(alias)))

    def note_raw_access(self, index: int) -> None:
        """Notes that the program can now write to a parameter unseen by its version counter."""
        with operator_private.outside_modes():
            if index not in self._checksums and (values := self._values(index)) is not None:
                self._checksums[index] = checksum(values)

    def assign_data(self, index: int, parameter: torch.Tensor, value: torch.Tensor) -> None:
        if is_sharded(parameter) and layout_key(value) == layout_key(parameter):
            # Under tensor parallelism, both are DTensors.
            tensor_private.set_data(local_part(parameter), local_part(value))
            self._assigned[index] = parameter
            return
        if is_sharded(value) and (entry := self.entry(index)) is not None:
            raise InvalidValueError(
                f"{entry.description} is unsharded now, so its data cannot be a shard. Call "
                "reshard() on its unit, and take parameters() again"
            )
        unit, is_converted = self._current_unit(), _kind(value) != _kind(parameter)
        if is_converted and unit is not None and unit.is_between_passes():
            raise InvalidValueError(
                f"{unit.plan.entries[index].description} is unsharded now, so converting it would "
                "not convert its shard. Call reshard() on its unit first, or convert that module"
            )
        tensor_private.set_data(parameter, value)
        self._assigned[index] = parameter

    def owner_of_gradient(self, index: int) -> torch.Tensor | None:
        """The shard, whose gradient and hooks a parameter has outside its unit's forward."""
        unit = self._current_unit()
        if unit is None or unit.depth or self._has_leaves:
            return None
        return unit.plan.parameters[index]

    def set_requires_grad(self, index: int, value: bool) -> bool:
        """Sets it on the shard and on each of its unsharded forms. False if there is no shard."""
        if (unit := self._current_unit()) is None:
            return False
        with operator_private.outside_modes():
            unit.plan.parameters[index].requires_grad_(value)
            for tracker in {self, unit.tracker or self}:
                for parameter in tracker._live_parameters(index):
                    if tracker._has_leaves:
                        tensor_private.set_requires_grad(parameter, value)
                    elif parameter.requires_grad and not value:
                        binding.freeze(parameter)
                    elif value and not parameter.requires_grad:
                        binding.reattach(parameter, unit.plan, index, unit.receiver)
        return True

    # What the unit asks.

    def checksum_buffer(self, can_wait: bool = False) -> None:
        """Makes the next `take_writes` compare checksums too, for which the host must wait.

        With `can_wait`, it is the next one that is not quick.
        """
        if self._buffer_checksums is None and self._buffer is not None:
            self._buffer_checksums, self._checksums_can_wait = self._buffer.checksums(), True
        self._checksums_can_wait &= can_wait

    @property
    def has_buffer_checksums(self) -> bool:
        return self._buffer_checksums is not None

    def take_writes(self, is_quick: bool = False) -> dict[int, torch.Tensor]:
        """The values of the parameters that have been written to since the last call."""
        written = set(self._found_by_versions())
        if self._assigned:
            written.update(self._assigned)
        if self._checksums:
            written.update(self._found_by_checksums())
        can_wait = is_quick and self._checksums_can_wait and not written
        if self._buffer_checksums is not None and self._buffer is not None and not can_wait:
            is_changed = (self._buffer_checksums != self._buffer.checksums()).tolist()
            self._buffer_checksums = None
            extended = self._buffer.extended
            owners = range(len(is_changed)) if extended is None else extended.owners
            unseen = set(itertools.compress(owners, is_changed)) - written
            if unseen and (unit := self._unit()) is not None:
                unit.writes_without_sign = True
            written |= unseen
        if not written:
            return {}
        writes = {}
        for index in sorted(written):
            if (values := self._values(index)) is not None:
                writes[index] = values
        self._assigned.clear()
        return writes

    def _found_by_versions(self) -> list[int]:
        written, versions = [], list(versions_of(self._tensors))
        if versions != self._versions:
            written = [index for index, old in enumerate(self._versions) if versions[index] != old]
            self._versions = versions
        for position, counted in enumerate(self._counted):
            tensor = counted.tensor()
            if tensor is not None and version(tensor) != counted.version:
                written.append(counted.entry)
                self._counted[position] = counted._replace(version=version(tensor))
        return written

    def _found_by_checksums(self) -> list[int]:
        written = []
        for index, before in self._checksums.items():
            values = self._values(index)
            now = before if values is None else checksum(values)
            if now != before:
                written.append(index)
                self._checksums[index] = now
        return written

    def return_attributes(self, plan: UnitPlan) -> None:
        """Gives the shards the attributes that were set on the latest parameters, or deleted."""
        if not self._bindings:
            return
        for index, reference in enumerate(self._bindings[-1]):
            unsharded = reference()
            if unsharded is None or (
                len(unsharded.__dict__) == 1 and index not in self._attributes
            ):
                continue  # it has only its origin, as is usual
            if plan.has_extension(index):
                continue  # its attributes are its data
            shard = plan.parameters[index]
            before, now = self._attributes.get(index, {}), attributes_of(unsharded)
            changed = {k: v for k, v in now.items() if k not in before or before[k] is not v}
            give_attributes(shard, changed)
            for name in before.keys() - now.keys():
                vars(shard).pop(name, None)
            self._attributes[index] = now

    def release_buffer(self) -> bool:
        """Lets go of the buffer. Returns whether the program still holds some of its tensors.

        A write to those can no longer reach the shards, so it must be noticed to be refused.
        """
        self._buffer, self._tensors, self._versions = None, [], []
        held = list(self._aliases)
        if not self._has_leaves:  # which are emptied, and used again at the next gather
            for references in self._bindings:
                held += enumerate(references)
        self._counted = []
        for index, reference in held:
            if (tensor := reference()) is not None:
                self._counted.append(_Counted(index, reference, version(tensor)))
        return bool(self._counted)

    def is_held(self) -> bool:
        """After `release_buffer`: whether the program still holds some of the tensors."""
        return _any_alive([counted.tensor for counted in self._counted])


def _kind(tensor: torch.Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


def _alive(references: Sequence[TensorRef]) -> list[torch.Tensor]:
    tensors = (reference() for reference in references)
    return [tensor for tensor in tensors if tensor is not None]


def _any_alive(references: Sequence[TensorRef]) -> bool:
    return any(reference() is not None for reference in references)
