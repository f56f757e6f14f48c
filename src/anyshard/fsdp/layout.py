"""`Layout`: a unit's parameters as they now are, with the programs that gather and reduce them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import xxhash

from anyshard.comm.call import Call
from anyshard.comm.device_mesh import DeviceMesh
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.fsdp.buffers import Buffer
from anyshard.fsdp.parameters import Slot, data_parallel_sharding, to_host
from anyshard.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy
from anyshard.geometry.box import Shape
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import RankBoxes
from anyshard.geometry.placements import Flat, Partial, Replicate
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import make_move
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.runtime import devices
from anyshard.tensor.reshard import single_move
from anyshard.tensor.sharded import ShardedTensor, fit

_MOST_PROGRAMS = 16  # there is a reduction for each set of used parameters

Gradients = dict[int, torch.Tensor]  # by the number of the entry


class Options(NamedTuple):
    mesh: DeviceMesh
    precision: MixedPrecisionPolicy
    offload: CPUOffloadPolicy | None
    divisor: float | None = None  # of the sum of the ranks' gradients; by default, their number


class Entry(NamedTuple):
    """One parameter. Under tensor parallelism, "whole" means this rank's part of the DTensor."""

    parameter: ShardedTensor
    slots: list[Slot]
    shape: Shape  # when whole
    dtype: torch.dtype  # when whole
    reduce_dtype: torch.dtype
    sharding: Sharding  # over the unit's mesh
    holding: RankBoxes
    whole: RankBoxes

    def shards(self) -> Shards:
        return Shards(self.parameter._shards.parts, self.holding)


def _traits(parameter: Any) -> tuple[Any, ...]:
    if not isinstance(parameter, ShardedTensor):
        return ()
    return id(parameter), parameter.dtype, parameter.is_meta, parameter.sharding.digest


class Layout:
    """Never changes, so that a background thread can use it. A unit makes a new one instead."""

    def __init__(self, slots: Sequence[Slot], options: Options, unit: str) -> None:
        self.options, self._slots = options, slots
        self._traits = [_traits(slot.get()) for slot in slots]
        self._whole = Sharding(options.mesh, [Replicate()] * options.mesh.ndim)
        self._reductions: dict[tuple[int, ...], Program] = {}
        self.device = devices.current_device(options.mesh.device_type)
        self.accelerator = self.device if devices.is_accelerator(self.device) else None
        self.entries: list[Entry] = []
        tied: dict[int, list[Slot]] = {}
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

    def _add(self, slots: list[Slot], what: str) -> None:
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
            gathered = parameter.sharding.with_placements([*self._whole.placements, *rest])
            (shape,) = fit(gathered, shape)[1].shapes
        dtype = reduce_dtype = parameter.dtype
        if dtype.is_floating_point:
            dtype = precision.param_dtype or dtype
            reduce_dtype = precision.reduce_dtype or dtype
        holdings = fit(sharding, shape)[1], fit(self._whole, shape)[1]
        self.entries.append(
            Entry(parameter, slots, shape, dtype, reduce_dtype, sharding, *holdings)
        )

    def is_current(self, options: Options) -> bool:
        """Whether the shards are as they were when this was made."""
        return options is self.options and self._traits == [_traits(s.get()) for s in self._slots]

    def allocate(self) -> Buffer:
        return Buffer([(e.shape, e.dtype) for e in self.entries], self.device)

    @cached_property
    def _gather(self) -> Program:
        return Program(
            [
                make_move(e.shape, e.sharding, self._whole, e.parameter.dtype, e.dtype)
                for e in self.entries
            ]
        )

    def gather(self, call: Call, buffer: Buffer) -> None:
        """Fills `buffer` from the shards. Collective."""
        sources = [entry.shards() for entry in self.entries]
        if self.accelerator is not None:
            sources = [
                Shards([s.parts[0].to(self.device, non_blocking=True)], s.holding) for s in sources
            ]
        targets = [Shards([t], e.whole) for t, e in zip(buffer.tensors, self.entries, strict=True)]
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
            sources.append(Shards([term], entry.whole))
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
        _, _, offload, divisor = self.options
        if divisor is not None:
            part.div_(divisor)
        if (home := self.entries[index].parameter.device) == part.device:
            return part
        if home == devices.CPU:
            return to_host(part, offload is not None and offload.pin_memory)
        return part.to(home)

    def as_gradient(self, index: int, part: torch.Tensor) -> ShardedTensor:
        """What `reduce` gave, maybe on another stream, as a tensor for the current one."""
        if devices.is_accelerator(part.device):
            part.record_stream(torch.accelerator.current_stream(part.device))
        parameter = self.entries[index].parameter
        shards = parameter._shards._replace(parts=[part])
        return ShardedTensor(parameter.shape, parameter.sharding, shards)


class Reserve:
    """A rank's share of a buffer among `count` neighbours, who can refill it without the rest."""

    def __init__(self, layout: Layout, buffer: Buffer, count: int) -> None:
        groups = Mesh.from_shape((layout.options.mesh.size() // count, count)).tolist()
        mesh = Mesh([[layout.options.mesh.ranks[i] for i in group] for group in groups])
        self.count, self._accelerator, shape = count, layout.accelerator, (len(buffer.bytes),)
        split, holding = fit(Sharding(mesh, [Replicate(), Flat()]), shape)
        whole, self._whole = fit(Sharding(mesh, [Replicate(), Replicate()]), shape)
        self._program = single_move(shape, split, whole, torch.uint8, torch.uint8)
        share = buffer.bytes.narrow(0, holding.start, holding.shapes[0][0])
        self._shards = Shards([share.clone()], holding)

    def gather(self, call: Call, buffer: Buffer) -> None:
        """Collective among all ranks of the unit, though data moves only between neighbours."""
        target = Shards([buffer.bytes], self._whole)
        self._program.run(call, [self._shards], [target], device=self._accelerator)
