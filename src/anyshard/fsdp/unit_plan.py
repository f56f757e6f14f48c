"""`UnitPlan`: the shapes and dtypes of a unit's parameters, and how to gather and reduce them.

A plan gathers the unsharded parameters into a `UnitBuffer`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
import xxhash

from anyshard.comm.call import Call
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.fsdp.parameters import ParamSlot, data_parallel_sharding, to_host
from anyshard.fsdp.policies import UnitOptions
from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import RankBoxes
from anyshard.geometry.placements import Flat, Partial, Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import make_move
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.runtime import devices, memory, torch_private
from anyshard.tensor.reshard import single_move
from anyshard.tensor.sharded import ShardedTensor, fit

_MOST_PROGRAMS = 16  # there is a reduction for each set of used parameters
_ALIGNMENT = 256  # of a tensor in a buffer, as matrix kernels like it

# Host memory that was let go during this pass. Filling it again is twice as fast as filling new
# pages. An accelerator's allocator does the same by itself.
_spares: deque[torch.Tensor] = deque(maxlen=2)

Gradients = dict[int, torch.Tensor]  # by the number of the entry


class PlanEntry(NamedTuple):
    """One parameter. Under tensor parallelism, its unsharded form is a DTensor's local tensor."""

    parameter: ShardedTensor
    slots: list[ParamSlot]
    shape: Shape  # when unsharded
    dtype: torch.dtype  # when unsharded
    reduce_dtype: torch.dtype
    sharding: Sharding  # over the unit's mesh
    holding: RankBoxes  # of the shard
    unsharded_holding: RankBoxes

    def shards(self) -> Shards:
        return Shards(self.parameter._shards.parts, self.holding)


def _traits(parameter: Any) -> tuple[Any, ...]:
    """What a plan depends on. If any of it changes, the unit needs a new plan."""
    if not isinstance(parameter, ShardedTensor):
        return ()
    return id(parameter), parameter.dtype, parameter.is_meta, parameter.sharding.digest


class UnitPlan:
    """Never changes, so that a background thread can use it. A unit makes a new one instead."""

    def __init__(self, slots: Sequence[ParamSlot], options: UnitOptions, unit: str) -> None:
        self.options, self._slots = options, slots
        self._traits = [_traits(slot.get()) for slot in slots]
        self._unsharded = Sharding(options.mesh, [Replicate()] * options.mesh.ndim)
        self._reductions: dict[tuple[int, ...], Program] = {}
        self.device = devices.current_device(options.mesh.device_type)
        self.accelerator = self.device if devices.is_accelerator(self.device) else None
        self.entries: list[PlanEntry] = []
        tied: dict[int, list[ParamSlot]] = {}
        for slot in slots:
            tied.setdefault(id(slot.get()), []).append(slot)
        for group in tied.values():
            self._add(group, f"the parameter {group[0].name!r} of {unit}")
        terms = [
            (e.shape, e.parameter.dtype, e.dtype, e.reduce_dtype, e.sharding.digest)
            for e in self.entries
        ]
        self.digest = xxhash.xxh3_64_hexdigest(repr((terms, options.divisor)).encode())
        self.on_meta = [entry.slots[0].name for entry in self.entries if entry.parameter.is_meta]

    def _add(self, slots: list[ParamSlot], what: str) -> None:
        mesh, precision = self.options.mesh, self.options.precision
        if not isinstance(parameter := slots[0].get(), ShardedTensor):
            raise InvalidTypeError(
                f"{what} was replaced with a {type(parameter).__name__} after fully_shard. Replace "
                "it before, or write into it with copy_() or load_state_dict(assign=False)"
            )
        try:
            sharding = data_parallel_sharding(parameter, mesh, slots[0])
        except InvalidValueError as error:
            raise InvalidValueError(f"{what}: {error}") from None
        shape = tuple(parameter.shape)
        if sharding is not parameter.sharding:
            rest = parameter.placements[mesh.ndim :]
            gathered = parameter.sharding.with_placements([*self._unsharded.placements, *rest])
            (shape,) = fit(gathered, shape)[1].shapes
        dtype = reduce_dtype = parameter.dtype
        if dtype.is_floating_point:
            dtype = precision.param_dtype or dtype
            reduce_dtype = precision.reduce_dtype or dtype
        holdings = fit(sharding, shape)[1], fit(self._unsharded, shape)[1]
        self.entries.append(
            PlanEntry(parameter, slots, shape, dtype, reduce_dtype, sharding, *holdings)
        )

    def is_current(self, options: UnitOptions) -> bool:
        """Whether the shards are as they were when this was made."""
        return options is self.options and self._traits == [_traits(s.get()) for s in self._slots]

    def allocate(self) -> UnitBuffer:
        return UnitBuffer([(e.shape, e.dtype) for e in self.entries], self.device)

    @cached_property
    def _gather(self) -> Program:
        return Program(
            [
                make_move(e.shape, e.sharding, self._unsharded, e.parameter.dtype, e.dtype)
                for e in self.entries
            ]
        )

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Fills `buffer` from the shards. Collective."""
        sources = [entry.shards() for entry in self.entries]
        if self.accelerator is not None:
            sources = [
                Shards([s.parts[0].to(self.device, non_blocking=True)], s.holding) for s in sources
            ]
        targets = [
            Shards([t], e.unsharded_holding)
            for t, e in zip(buffer.tensors, self.entries, strict=True)
        ]
        self._gather.run(call, sources, targets, device=self.accelerator)

    def reduce(
        self, call: Call, used: tuple[int, ...], own: Mapping[int, torch.Tensor]
    ) -> Gradients:
        """This rank's shard of the mean gradient of each `used` entry. Collective."""
        entries, sources = [self.entries[index] for index in used], []
        for index, entry in zip(used, entries, strict=True):
            if (term := own.get(index)) is None:
                zero = torch.zeros((), dtype=entry.reduce_dtype, device=self.device)
                term = zero.expand(entry.shape)
            sources.append(Shards([term], entry.unsharded_holding))
        targets = [Shards.empty(e.holding, e.parameter.dtype, self.device) for e in entries]
        self._reduction(used).run(call, sources, targets, device=self.accelerator)
        return {i: self._finish(i, t.parts[0]) for i, t in zip(used, targets, strict=True)}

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

    def _finish(self, index: int, part: torch.Tensor) -> torch.Tensor:
        """Divides a reduced gradient, and moves it to its parameter's device."""
        offload, divisor = self.options.offload, self.options.divisor
        if divisor is not None:
            part.div_(divisor)
        if (home := self.entries[index].parameter.device) == part.device:
            return part
        if home == devices.CPU:
            return to_host(part, offload is not None and offload.pin_memory)
        return part.to(home)

    def as_gradient(self, index: int, part: torch.Tensor) -> ShardedTensor:
        """Wraps a result of `reduce` as a gradient that is safe to use on the current stream."""
        if devices.is_accelerator(part.device):
            part.record_stream(torch.accelerator.current_stream(part.device))
        parameter = self.entries[index].parameter
        shards = parameter._shards._replace(parts=[part])
        return ShardedTensor(parameter.shape, parameter.sharding, shards)


class PostForwardShard:
    """What a rank keeps after forward under `reshard_after_forward=count`.

    It is one `count`th of the buffer, so that `count` neighbours can gather it among themselves.
    """

    def __init__(self, plan: UnitPlan, buffer: UnitBuffer, count: int) -> None:
        groups = Mesh.from_shape((plan.options.mesh.size() // count, count)).tolist()
        mesh = Mesh([[plan.options.mesh.ranks[i] for i in group] for group in groups])
        self.count, self._accelerator, shape = count, plan.accelerator, (len(buffer.bytes),)
        split, holding = fit(Sharding(mesh, [Replicate(), Flat()]), shape)
        unsharded, self._unsharded = fit(Sharding(mesh, [Replicate(), Replicate()]), shape)
        self._program = single_move(shape, split, unsharded, torch.uint8, torch.uint8)
        share = buffer.bytes.narrow(0, holding.start, holding.shapes[0][0])
        self._shards = Shards([share.clone()], holding)

    def gather(self, call: Call, buffer: UnitBuffer) -> None:
        """Collective among all ranks of the unit, though data moves only between neighbours."""
        target = Shards([buffer.bytes], self._unsharded)
        self._program.run(call, [self._shards], [target], device=self._accelerator)


class UnitBuffer:
    """One allocation that holds several tensors. `starts` has each one's offset in bytes."""

    def __init__(self, kinds: Sequence[tuple[Shape, torch.dtype]], device: torch.device) -> None:
        self.starts, size = [], 0
        for shape, dtype in kinds:
            self.starts.append(size)
            size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        with torch.inference_mode(False):
            spare = _take_spare(size, device)
            self.bytes = memory.outside_the_heap(size, device) if spare is None else spare
            self.tensors = [
                self.view(dtype, start // dtype.itemsize, shape, row_major_strides(shape))
                for (shape, dtype), start in zip(kinds, self.starts, strict=True)
            ]

    def view(
        self, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        """A tensor on this memory. Autograd treats it as a tensor of its own, not as a view."""
        tensor = self.bytes.new_empty(0, dtype=dtype)
        return tensor.set_(self.bytes.untyped_storage(), offset, shape, strides)

    def recycle(self) -> None:
        """Offers the memory for reuse, which happens only if nothing refers to it by then."""
        if self.bytes.is_cpu:
            _spares.append(self.bytes)


def _take_spare(nbytes: int, device: torch.device) -> torch.Tensor | None:
    """A spare of this size, if there is one. Frees those passed over, to keep the peak low."""
    with suppress(IndexError):
        while True:
            spare = _spares.pop()
            if (len(spare), spare.device) == (nbytes, device) and torch_private.is_sole_user(spare):
                return spare
    return None


def free_spares() -> None:
    _spares.clear()
