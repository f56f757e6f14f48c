"""`UnitPlan`: the shapes and dtypes of a unit's parameters, and how to gather and reduce them."""

from __future__ import annotations

import operator
import os
import socket
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import xxhash

from anyshard import settings
from anyshard.comm.call import Call
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.fsdp.buffer import SpareBuffers, UnitBuffer
from anyshard.fsdp.dtensor_checks import DTensorChecks
from anyshard.fsdp.extensions import Extensions
from anyshard.fsdp.parameters import layout_in_unit
from anyshard.fsdp.plan_entry import Gradients, PlanEntry
from anyshard.fsdp.policies import UnitOptions
from anyshard.fsdp.scattered import ScatteredGrads
from anyshard.fsdp.slots import ParamSlot
from anyshard.fsdp.unit_moves import UnitMover, collectives_of
from anyshard.fsdp.unsharded import unsharded_class
from anyshard.move.shards import Shards
from anyshard.runtime import devices, module_private
from anyshard.tensor.base import OWNER
from anyshard.tensor.local import (
    is_sharded,
    local_part,
    local_part_reader,
    traits_reader,
    with_local_part,
)
from anyshard.tensor.sharded import ShardedTensor
from anyshard.tensor.subclasses import has_extension

_form_of_part = operator.attrgetter("__class__", "shape")


class UnitPlan:
    """The layout of a unit's parameters. That never changes, so a background thread can use it.

    `unit_title` names the unit in errors.
    """

    def __init__(self, slots: Sequence[ParamSlot], options: UnitOptions, unit_title: str) -> None:
        self.options, self._slots = options, slots
        self.scattered = ScatteredGrads()
        self.binds: set[weakref.ref[Any]] = set()  # autograd's living nodes. See `binding.py`
        self.tied: set[int] = set()  # the ids of the shards that another unit has too
        slots_by_parameter: dict[int, list[ParamSlot]] = {}
        for slot in slots:
            slots_by_parameter.setdefault(id(slot.get()), []).append(slot)
        self.entries = [
            self._entry(tied, tied[0].describe(unit_title)) for tied in slots_by_parameter.values()
        ]
        self.parameters = [entry.parameter for entry in self.entries]
        self._shard_of_slots = [slot.get() for slot in slots]
        # If any of these changes, the unit needs a new plan.
        self._read_traits = list(map(traits_reader, self._shard_of_slots))
        self._traits = self._current_traits()
        self._read_parts = list(map(local_part_reader, self.parameters))
        self._part_forms = [(torch.Tensor, entry.holding.shapes[0]) for entry in self.entries]
        self.entry_of_slots = [
            (slot, index) for index, entry in enumerate(self.entries) for slot in entry.slots
        ]
        originals = [entry.slots[0].original for entry in self.entries]
        self.unsharded_classes = [unsharded_class(original.kind) for original in originals]
        self.is_tensor_parallel = any(original.parallel for original in originals)
        self.is_quantised = any(hasattr(shard, "quant_storage") for shard in self.parameters)
        homes = (shard.device for shard in self.parameters)
        self.device = next((d for d in homes if d.type == options.device.type), options.device)
        self.accelerator = self.device if devices.is_accelerator(self.device) else None
        self._moved = [entry.moved for entry in self.entries]
        self.replicated = [i for i, e in enumerate(self.entries) if e.replicated_axes]
        self.has_unchecked_replicas = bool(self.replicated)  # see `replicas.py`
        self.on_meta = [entry.slots[0].name for entry in self.entries if entry.parameter.is_meta]

    @cached_property
    def dtensor_checks(self) -> DTensorChecks:
        return DTensorChecks(self.parameters)

    @cached_property
    def digest(self) -> str:
        terms = [(*tensor[:-1], tensor.sharding.digest) for tensor in self._moved]
        return xxhash.xxh3_64_hexdigest(repr((terms, self.options.divisor)).encode())

    def describe(self) -> dict[str, str]:
        """All that `digest` covers, in words, by the parameter's name."""
        words = {
            f"the parameter {e.slots[0].name!r}": (
                f"{e.shape} {e.parameter.dtype}, gathered in {e.dtype}, reduced in "
                f"{e.reduce_dtype}, as {e.sharding}{_on_meta(e)}"
            )
            for e in self.entries
        }
        order = ", ".join(entry.slots[0].name for entry in self.entries)
        return {**words, "the divide factor": str(self.options.divisor), "their order": order[:300]}

    def rename(self, unit_title: str) -> None:
        """Marks each shard with its name and the unit's, for errors."""
        for entry in self.entries:
            vars(entry.parameter)[OWNER] = entry.slots[0].describe(unit_title)

    def _entry(self, slots: list[ParamSlot], description: str) -> PlanEntry:
        mesh, precision = self.options.mesh, self.options.precision
        parameter = slots[0].get()
        if not is_sharded(parameter):
            raise InvalidTypeError(
                f"{description} was replaced with a {type(parameter).__name__} after fully_shard. "
                "Replace it before, or write into it with copy_() or load_state_dict(assign=False)"
            )
        try:
            shape, sharding, holding = layout_in_unit(parameter, mesh, slots[0])
        except InvalidValueError as error:
            raise InvalidValueError(f"{description}: {error}") from None
        dtype = reduce_dtype = parameter.dtype
        if dtype.is_floating_point:
            dtype = slots[0].original.dtype or precision.param_dtype or dtype
            default = parameter.dtype if self.options.reduces_in_shard_dtype else dtype
            reduce_dtype = precision.reduce_dtype or default
        vars(parameter)[OWNER] = description
        return PlanEntry(parameter, slots, shape, dtype, reduce_dtype, sharding, holding)

    @cached_property
    def extensions(self) -> Extensions | None:
        """Those of its shards, if any has one. A program may add them until the first gather."""
        parts = map(local_part, self.parameters)
        indices = [index for index, part in enumerate(parts) if has_extension(part)]
        return Extensions(self.entries, indices, self.options, self.device) if indices else None

    def has_extension(self, index: int) -> bool:
        return self.extensions is not None and index in self.extensions.indices

    @property
    def stand_in(self) -> Callable[[], UnitPlan]:
        """A plan that joins the same collectives. If it can, it keeps no parameter alive."""
        return self._stand_in_of_zeros if self.extensions is None else lambda: self

    @cached_property
    def _stand_in_of_zeros(self) -> Callable[[], UnitPlan]:
        layouts = [(e.shape, e.sharding, e.holding, e.parameter.dtype) for e in self.entries]
        return partial(_plan_of_zeros, layouts, self.options._replace(device=self.device))

    def is_current(self, options: UnitOptions) -> bool:
        """Whether the shards are as they were when this was made."""
        shards = map(ParamSlot.get, self._slots)
        if options is not self.options or not all(map(operator.is_, shards, self._shard_of_slots)):
            return False
        try:
            return self._traits == self._current_traits()
        except AttributeError:  # a shard's contents were swapped for those of another class
            return False

    def _current_traits(self) -> list[Any]:
        return list(map(operator.call, self._read_traits, self._shard_of_slots))

    def has_parts(self, parts: Sequence[torch.Tensor]) -> bool:
        """Whether the shards' local tensors are these very ones."""
        now = map(operator.call, self._read_parts, self.parameters)
        return all(map(operator.is_, now, parts))

    def are_registered(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Whether the modules hold these unsharded parameters, which are by the entry."""
        for slot, index in self.entry_of_slots:
            if (
                module_private.parameters_in(slot.module.__dict__).get(slot.attribute)
                is not parameters[index]
            ):
                return False
        return True

    def parts(self) -> list[torch.Tensor]:
        """Each entry's `part()`.

        Each step needs them often, so the usual case has no Python loop.
        """
        parts = list(map(operator.call, self._read_parts, self.parameters))
        if list(map(_form_of_part, parts)) == self._part_forms:
            return parts
        return [entry.part() for entry in self.entries]

    def allocate(self, spares: SpareBuffers) -> UnitBuffer:
        return UnitBuffer(None if self.extensions else self.mover.layout, self.device, spares)

    @cached_property
    def mover(self) -> UnitMover:
        return UnitMover(self._moved, self.options, self.device)

    def can_overlap(self, call: Call) -> bool:
        """Whether it pays to move the unit's data while the program computes. Collective."""
        if self.accelerator is not None:
            return collectives_of(call, self.device) is not None
        return len(call.ranks) > 1 and not _is_crowded(call)

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Starts to fill `buffer` from the shards.

        `buffer.wait()` waits for the end. Collective.
        """
        if self.extensions is not None:
            self.extensions.gather(call, buffer)
        else:
            self.mover.gather(call, buffer.sources or self.parts(), buffer)

    def as_gradients(self, parts: Gradients) -> tuple[Gradients, torch.Event | None]:
        """Wraps the results of a reduction as their shards are wrapped.

        Those of offloaded shards are copied to the host, and are there only after the event.
        """
        download = None
        offloaded = [i for i, part in parts.items() if self.parameters[i].device != part.device]
        if offloaded:
            offload = self.options.offload
            with devices.on_side_stream(self.device, "offload") as stream:
                for index in offloaded:
                    part, home = parts[index], self.parameters[index].device
                    pin = home == devices.CPU and offload is not None and offload.pin_memory
                    there = torch.empty(part.shape, dtype=part.dtype, device=home, pin_memory=pin)
                    parts[index] = there.copy_(part, non_blocking=pin)
                    part.record_stream(stream)
                download = stream.record_event()
        gradients = {i: with_local_part(self.parameters[i], part) for i, part in parts.items()}
        return gradients, download


def _on_meta(entry: PlanEntry) -> str:
    return ", on the meta device" if entry.parameter.is_meta else ""


def _plan_of_zeros(layouts: Sequence[Any], options: UnitOptions) -> UnitPlan:
    module, slots = torch.nn.Module(), []
    for index, (shape, sharding, holding, dtype) in enumerate(layouts):
        part = torch.zeros(holding.shapes[0], dtype=dtype, device=options.device)
        slot = ParamSlot(module, str(index), "")
        slot.set(ShardedTensor(shape, sharding, Shards([part], holding)))
        slots.append(slot)
    return UnitPlan(slots, options, "a stand-in")


class _Cores(NamedTuple):
    """A rank's vote on whether its host has a core to spare."""

    host: str
    usable: list[int]
    threads: int


def _is_crowded(call: Call) -> bool:
    """Whether the ranks share memory and keep every core busy. Collective.

    Moving data is then all work and no waiting. A thread could only take turns with the compute,
    and a unit that was gathered ahead of time would have left the cache when its turn came.
    """
    own = None
    if hasattr(os, "sched_getaffinity") and settings.shared_memory_allowed():
        own = _Cores(socket.gethostname(), sorted(os.sched_getaffinity(0)), torch.get_num_threads())
    answers = call.gather(own, _Cores | None)
    if not all(vote for vote, _ in answers) or len({vote.host for vote, _ in answers}) > 1:
        return False
    cores = {core for vote, _ in answers for core in vote.usable}
    return len(cores) <= sum(vote.threads * len(ranks) for vote, ranks in answers)
