"""`UnitPlan`: the shapes and dtypes of a unit's parameters, and how to gather and reduce them.

A plan gathers the unsharded parameters into a `UnitBuffer`.
"""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import xxhash

from anyshard import settings
from anyshard.comm.call import Call
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.fsdp import native
from anyshard.fsdp.buffer import BufferLayout, UnitBuffer
from anyshard.fsdp.parameters import data_parallel_sharding, is_sharded
from anyshard.fsdp.policies import UnitOptions
from anyshard.fsdp.slots import ParamSlot
from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import RankBoxes
from anyshard.geometry.placements import Flat, Partial, Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import make_move
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.move.transports.c10d import Accelerator
from anyshard.move.transports.reach import Reach
from anyshard.runtime import devices, dtensor_private
from anyshard.tensor import owners
from anyshard.tensor.dtensor import is_dtensor
from anyshard.tensor.local import as_local
from anyshard.tensor.reshard import single_move
from anyshard.tensor.sharded import ShardedTensor, fit

_MOST_PROGRAMS = 16  # there is a reduction for each set of used parameters
_ALIGNMENT = 256  # of a large tensor in a buffer, as matrix kernels like it

Gradients = dict[int, torch.Tensor]  # by the number of the entry


class PlanEntry(NamedTuple):
    """One parameter. Under tensor parallelism, its unsharded form is a DTensor's local tensor."""

    parameter: torch.Tensor  # a ShardedTensor or a DTensor
    slots: list[ParamSlot]
    shape: Shape  # when unsharded
    dtype: torch.dtype  # when unsharded
    reduce_dtype: torch.dtype
    sharding: Sharding  # over the unit's mesh
    holding: RankBoxes  # of the shard
    unsharded_holding: RankBoxes

    @property
    def description(self) -> str:
        return str(vars(self.parameter).get(owners.OWNER, self.slots[0].name))

    def part(self) -> torch.Tensor:
        """What this rank holds of the shard."""
        if isinstance(parameter := self.parameter, ShardedTensor):
            return parameter._shards[0][0]
        local = dtensor_private.dtensor_local(parameter)
        if type(local) is torch.Tensor and local.shape == self.holding.shapes[0]:
            return local
        return as_local(parameter, self.description).shards.parts[0]

    def shards(self) -> Shards:
        return Shards([self.part()], self.holding)

    def like(self, part: torch.Tensor) -> torch.Tensor:
        """A tensor of the shard's kind and sharding, on `part`."""
        if not isinstance(shard := self.parameter, ShardedTensor):
            return dtensor_private.dtensor_maker(shard)(part)
        if shard._alignment:
            return shard._with_part(part)
        return ShardedTensor(shard.shape, shard.sharding, shard._shards._replace(parts=[part]))


def _traits(parameter: Any) -> tuple[Any, ...]:
    """What a plan depends on. If any of it changes, the unit needs a new plan."""
    if isinstance(parameter, ShardedTensor):
        return id(parameter), parameter.dtype, parameter.device, parameter._sharding.digest
    if not is_dtensor(parameter):
        return ()
    return (
        id(parameter),
        parameter.dtype,
        parameter.device,
        dtensor_private.dtensor_layout(parameter),
    )


class UnitPlan:
    """Never changes, so that a background thread can use it. A unit makes a new one instead."""

    def __init__(self, slots: Sequence[ParamSlot], options: UnitOptions, unit: str) -> None:
        self.options, self._slots = options, slots
        self._traits = [_traits(slot.get()) for slot in slots]
        self._unsharded = Sharding(options.mesh, [Replicate()] * options.mesh.ndim)
        self._reductions: dict[tuple[int, ...], Program] = {}
        self._native_reductions: dict[tuple[int, ...], native.Reduction] = {}
        self.entries: list[PlanEntry] = []
        tied: dict[int, list[ParamSlot]] = {}
        for slot in slots:
            tied.setdefault(id(slot.get()), []).append(slot)
        for group in tied.values():
            self._add(group, group[0].describe(unit))
        self.rename(unit)
        self.parameters = [entry.parameter for entry in self.entries]
        self.kinds = [entry.slots[0].form.kind for entry in self.entries]
        self.is_tensor_parallel = any(entry.slots[0].form.parallel for entry in self.entries)
        self.is_quantised = any(hasattr(each, "quant_storage") for each in self.parameters)
        self.has_subclasses = self.is_tensor_parallel or bool({*self.kinds} - {torch.nn.Parameter})
        homes = (entry.parameter.device for entry in self.entries)
        self.device = next((d for d in homes if d.type == options.device.type), options.device)
        self.accelerator = self.device if devices.is_accelerator(self.device) else None
        terms = [
            (e.shape, e.parameter.dtype, e.dtype, e.reduce_dtype, e.sharding.digest)
            for e in self.entries
        ]
        self.digest = xxhash.xxh3_64_hexdigest(repr((terms, options.divisor)).encode())
        self.on_meta = [entry.slots[0].name for entry in self.entries if entry.parameter.is_meta]

    def rename(self, unit: str) -> None:
        """Marks each shard with its name and the unit's, for errors."""
        for entry in self.entries:
            owners.claim(entry.parameter, entry.slots[0].describe(unit))

    def _add(self, slots: list[ParamSlot], what: str) -> None:
        mesh, precision = self.options.mesh, self.options.precision
        if not is_sharded(parameter := slots[0].get()):
            raise InvalidTypeError(
                f"{what} was replaced with a {type(parameter).__name__} after fully_shard. Replace "
                "it before, or write into it with copy_() or load_state_dict(assign=False)"
            )
        try:
            sharding = data_parallel_sharding(parameter, mesh, slots[0])
        except InvalidValueError as error:
            raise InvalidValueError(f"{what}: {error}") from None
        shape, overall = tuple(parameter.shape), as_local(parameter, what).sharding
        if overall is not None and (rest := overall.placements[mesh.ndim :]):
            gathered = overall.with_placements([*self._unsharded.placements, *rest])
            (shape,) = fit(gathered, shape)[1].shapes
        dtype = reduce_dtype = parameter.dtype
        if dtype.is_floating_point:
            dtype = slots[0].form.dtype or precision.param_dtype or dtype
            usual = parameter.dtype if self.options.reduces_in_shard_dtype else dtype
            reduce_dtype = precision.reduce_dtype or usual
        holdings = fit(sharding, shape)[1], fit(self._unsharded, shape)[1]
        self.entries.append(
            PlanEntry(parameter, slots, shape, dtype, reduce_dtype, sharding, *holdings)
        )

    @cached_property
    def stand_in(self) -> Callable[[], UnitPlan]:
        """Makes a plan that takes the same steps, with zeros. It keeps no parameter alive."""
        forms = [(e.shape, e.sharding, e.holding, e.parameter.dtype) for e in self.entries]
        return partial(_stand_in, forms, self.options._replace(device=self.device))

    def is_current(self, options: UnitOptions) -> bool:
        """Whether the shards are as they were when this was made."""
        return options is self.options and self._traits == [_traits(s.get()) for s in self._slots]

    def allocate(self) -> UnitBuffer:
        return UnitBuffer(self._layout, self.device)

    @cached_property
    def _specs(self) -> list[native.Spec]:
        rank = self.options.mesh.get_rank()
        return [
            native.Spec(
                *(e.shape, e.holding.shapes[0], e.parameter.dtype, e.dtype, e.reduce_dtype),
                native.columns_of(e.shape, e.sharding, rank),
            )
            for e in self.entries
        ]

    @cached_property
    def _layout(self) -> BufferLayout:
        starts, size = [], 0
        for spec in self._specs:
            nbytes = spec.room * spec.dtype.itemsize
            starts.append(size := size + -size % (_ALIGNMENT if nbytes > 16 * _ALIGNMENT else 16))
            size += nbytes
        places = [
            (e.dtype, start // e.dtype.itemsize, e.shape, row_major_strides(e.shape))
            for e, start in zip(self.entries, starts, strict=True)
        ]
        # Post-forward shares are equal, too.
        return BufferLayout(
            places, starts, size + -size % math.lcm(16, self.options.mesh.shape[-1])
        )

    def can_overlap(self, call: Call) -> bool:
        """Whether it pays to move its data while the program computes. Collective."""
        if self.accelerator is not None:
            return _backend(call, self.accelerator) is not None
        return len(call.ranks) > 1 and not _is_crowded(call)

    @cached_property
    def _native_gather(self) -> native.Gather:
        return native.Gather(self._specs, self.options.mesh.get_rank(), self.device)

    @cached_property
    def _gather(self) -> Program:
        return Program(
            [
                make_move(e.shape, e.sharding, self._unsharded, e.parameter.dtype, e.dtype)
                for e in self.entries
            ]
        )

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Has `buffer` filled from the shards, by the time of its `wait`. Collective."""
        if (backend := _backend(call, self.accelerator)) or len(call.ranks) == 1:
            parts = [entry.part() for entry in self.entries]
            buffer.landing = self._native_gather.start(call, backend, parts)
            return
        sources = [entry.shards() for entry in self.entries]
        targets = [
            Shards([t], e.unsharded_holding)
            for t, e in zip(buffer.tensors, self.entries, strict=True)
        ]
        self._gather.run(call, sources, targets, device=self.accelerator)

    def reduce(self, call: Call, used: tuple[int, ...], own: Gradients) -> Callable[[], Gradients]:
        """Starts on the mean gradient of each `used` entry, and empties `own`. Collective.

        The result gives this rank's shards of them.
        """
        if (backend := _backend(call, self.accelerator)) or len(call.ranks) == 1:
            land = self._native_reduction(used).start(call, backend, own)
            own.clear()
            return land
        entries, sources = [self.entries[index] for index in used], []
        for index, entry in zip(used, entries, strict=True):
            if (term := own.pop(index, None)) is None:
                zero = torch.zeros((), dtype=entry.reduce_dtype, device=self.device)
                term = zero.expand(entry.shape)
            sources.append(Shards([term.to(entry.reduce_dtype)], entry.unsharded_holding))
        targets = [Shards.empty(e.holding, e.parameter.dtype, self.device) for e in entries]
        self._reduction(used).run(call, sources, targets, device=self.accelerator)
        parts = {index: target.parts[0] for index, target in zip(used, targets, strict=True)}
        if (divisor := self.options.divisor) is not None:
            for part in parts.values():
                part.div_(divisor)
        return lambda: parts

    def _native_reduction(self, used: tuple[int, ...]) -> native.Reduction:
        if used not in (known := self._native_reductions):
            if len(known) >= _MOST_PROGRAMS:
                known.clear()
            known[used] = native.Reduction(self._specs, used, self.device, self.options.divisor)
        return known[used]

    def _reduction(self, used: tuple[int, ...]) -> Program:
        if used not in self._reductions:
            if len(self._reductions) >= _MOST_PROGRAMS:
                self._reductions.clear()
            mesh, op = self.options.mesh, "avg" if self.options.divisor is None else "sum"
            terms = Sharding(mesh, [Partial(op)] * mesh.ndim)
            self._reductions[used] = Program(
                [
                    make_move(e.shape, terms, e.sharding, e.reduce_dtype, e.parameter.dtype)
                    for e in map(self.entries.__getitem__, used)
                ]
            )
        return self._reductions[used]

    def as_gradients(self, parts: Gradients) -> tuple[Gradients, torch.Event | None]:
        """Wraps results of `reduce`. Those that go to the host are there only after the event."""
        download = None
        if away := [
            i for i, part in parts.items() if self.entries[i].parameter.device != part.device
        ]:
            offload = self.options.offload
            with devices.beside(self.device, "offload") as stream:
                for index in away:
                    part, home = parts[index], self.entries[index].parameter.device
                    pin = home == devices.CPU and offload is not None and offload.pin_memory
                    there = torch.empty(part.shape, dtype=part.dtype, device=home, pin_memory=pin)
                    parts[index] = there.copy_(part, non_blocking=pin)
                    part.record_stream(stream)
                download = stream.record_event()
        return {index: self.entries[index].like(part) for index, part in parts.items()}, download


def _backend(call: Call, accelerator: torch.device | None) -> Accelerator | None:
    """NCCL or XCCL, if a unit's data can go that way. Collective."""
    if accelerator is None or len(call.ranks) == 1:
        return None
    return Reach.of(call).accelerator(call, accelerator)


def _stand_in(forms: Sequence[Any], options: UnitOptions) -> UnitPlan:
    module, slots = torch.nn.Module(), []
    for index, (shape, sharding, holding, dtype) in enumerate(forms):
        part = torch.zeros(holding.shapes[0], dtype=dtype, device=options.device)
        slots.append(slot := ParamSlot(module, str(index), ""))
        slot.set(ShardedTensor(shape, sharding, Shards([part], holding)))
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


class PostForwardShard:
    """What a rank keeps after forward under `reshard_after_forward=count`.

    It is one `count`th of the buffer, so that `count` neighbours can gather it among themselves.
    """

    def __init__(self, plan: UnitPlan, buffer: UnitBuffer, count: int) -> None:
        groups = Mesh.from_shape((plan.options.mesh.size() // count, count)).tolist()
        mesh = Mesh([[plan.options.mesh.ranks[i] for i in group] for group in groups])
        self.count, self._accelerator, shape = count, plan.accelerator, (len(buffer.bytes),)
        self._neighbours = mesh.through(plan.options.mesh.get_rank(), [1]).ranks
        split, holding = fit(Sharding(mesh, [Replicate(), Flat()]), shape)
        unsharded, self._unsharded = fit(Sharding(mesh, [Replicate(), Replicate()]), shape)
        self._program = single_move(shape, split, unsharded, torch.uint8, torch.uint8)
        share = buffer.bytes.narrow(0, holding.start, holding.shapes[0][0])
        self._shards = Shards([share.clone()], holding)

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Collective among all ranks of the unit, though data moves only between neighbours."""
        whole, share = buffer.allocated(), self._shards.parts[0]
        if backend := _backend(call, self._accelerator):
            buffer.landing = native.gather_shares(call, backend, self._neighbours, whole, share)
        else:
            target = Shards([whole], self._unsharded)
            self._program.run(call, [self._shards], [target], device=self._accelerator)
