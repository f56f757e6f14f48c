"""`UnitPlan`: the shapes and dtypes of a unit's parameters, and how to gather and reduce them."""

from __future__ import annotations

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
from anyshard.fsdp.parameters import data_parallel_sharding
from anyshard.fsdp.plan_entry import Gradients, PlanEntry
from anyshard.fsdp.policies import UnitOptions
from anyshard.fsdp.scattered import ScatteredGrads
from anyshard.fsdp.slots import ParamSlot
from anyshard.fsdp.unit_moves import UnitMover, collectives_of
from anyshard.fsdp.unsharded import unsharded_class
from anyshard.geometry.placements import Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move.shards import Shards
from anyshard.runtime import devices
from anyshard.tensor.base import OWNER, fit
from anyshard.tensor.local import (
    is_sharded,
    layout_key,
    layout_of,
    local_part,
    with_local_part,
)
from anyshard.tensor.sharded import ShardedTensor
from anyshard.tensor.subclasses import has_extension


def _traits(parameter: Any) -> tuple[Any, ...]:
    """What a plan depends on. If any of it changes, the unit needs a new plan."""
    if (layout := layout_key(parameter)) is None:
        return ()
    return id(parameter), parameter.dtype, parameter.device, layout


class UnitPlan:
    """The layout of a unit's parameters. That never changes, so a background thread can use it.

    `unit_title` names the unit in errors.
    """

    def __init__(self, slots: Sequence[ParamSlot], options: UnitOptions, unit_title: str) -> None:
        self.options, self._slots = options, slots
        self._traits = [_traits(slot.get()) for slot in slots]
        self._unsharded = Sharding(options.mesh, [Replicate()] * options.mesh.ndim)
        self.scattered = ScatteredGrads()
        self.binds: weakref.WeakSet[Any] = weakref.WeakSet()  # autograd's nodes. See `binding.py`
        self.tied: set[int] = set()  # the ids of the shards that another unit has too
        slots_by_parameter: dict[int, list[ParamSlot]] = {}
        for slot in slots:
            slots_by_parameter.setdefault(id(slot.get()), []).append(slot)
        self.entries = [
            self._entry(tied, tied[0].describe(unit_title)) for tied in slots_by_parameter.values()
        ]
        self.rename(unit_title)
        self.parameters = [entry.parameter for entry in self.entries]
        self.entry_of_slots = [
            (slot, index) for index, entry in enumerate(self.entries) for slot in entry.slots
        ]
        originals = [entry.slots[0].original for entry in self.entries]
        self.unsharded_classes = [unsharded_class(original.kind) for original in originals]
        self.is_tensor_parallel = any(original.parallel for original in originals)
        self.is_quantised = any(hasattr(shard, "quant_storage") for shard in self.parameters)
        self.dtensor_checks = DTensorChecks(self.parameters)
        homes = (shard.device for shard in self.parameters)
        self.device = next((d for d in homes if d.type == options.device.type), options.device)
        self.accelerator = self.device if devices.is_accelerator(self.device) else None
        terms = [
            (e.shape, e.parameter.dtype, e.dtype, e.reduce_dtype, e.sharding.digest)
            for e in self.entries
        ]
        self.digest = xxhash.xxh3_64_hexdigest(repr((terms, options.divisor)).encode())
        self.replicated = [i for i, e in enumerate(self.entries) if e.replicated_axes]
        self.has_unchecked_replicas = bool(self.replicated)  # see `replicas.py`
        self.on_meta = [entry.slots[0].name for entry in self.entries if entry.parameter.is_meta]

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
            sharding = data_parallel_sharding(parameter, mesh, slots[0])
        except InvalidValueError as error:
            raise InvalidValueError(f"{description}: {error}") from None
        shape, overall = tuple(parameter.shape), layout_of(parameter, description).sharding
        if overall is not None and (tensor_parallel := overall.placements[mesh.ndim :]):
            gathered = overall.with_placements([*self._unsharded.placements, *tensor_parallel])
            (shape,) = fit(gathered, shape)[1].shapes
        dtype = reduce_dtype = parameter.dtype
        if dtype.is_floating_point:
            dtype = slots[0].original.dtype or precision.param_dtype or dtype
            default = parameter.dtype if self.options.reduces_in_shard_dtype else dtype
            reduce_dtype = precision.reduce_dtype or default
        holding = fit(sharding, shape)[1]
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
        return options is self.options and self._traits == [_traits(s.get()) for s in self._slots]

    def allocate(self, spares: SpareBuffers) -> UnitBuffer:
        return UnitBuffer(None if self.extensions else self.mover.layout, self.device, spares)

    @cached_property
    def mover(self) -> UnitMover:
        return UnitMover([entry.moved for entry in self.entries], self.options, self.device)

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
            self.mover.gather(call, [entry.part() for entry in self.entries], buffer)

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
