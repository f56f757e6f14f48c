"""A unit's gather and reduction on NCCL or XCCL: one collective each, with fused copies.

Each rank has a row of one buffer, and each parameter some columns. The collectives run on side
streams. All else, allocation included, stays on the compute stream, so that memory can be used
again at once and the shards are only ever touched in the program's order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import torch
import torch.distributed as dist

from anyshard.comm.call import Call, Ranks
from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.partition import RankBoxes, partition
from anyshard.geometry.sharding import Sharding
from anyshard.geometry.strided import Copy, merged
from anyshard.move.executors.native import summed_as
from anyshard.move.transports.c10d import Accelerator
from anyshard.runtime import devices, torch_private

_FUSED = (torch.float32, torch.float64, torch.float16, torch.bfloat16)  # by `foreach_copy`


class Columns(NamedTuple):
    """How one parameter lies in the rows of the ranks that split it."""

    ranks: Ranks  # in the order of the rows
    replicas: Ranks  # the ranks with the same shard as this one
    width: int  # the elements of the largest shard
    # From the parameter to its [ranks, width] block. None if it is that block, but for padding.
    copies: list[Copy] | None


@lru_cache(maxsize=1024)
def columns_of(shape: Shape, sharding: Sharding, rank: int) -> Columns:
    mesh, whole = sharding.mesh, partition(sharding, shape)
    split = [axis for axis, p in enumerate(sharding.placements) if not p.is_replicate()]
    others = [axis for axis in range(mesh.ndim) if axis not in split]
    ranks, replicas = (
        mesh.through(rank, axes).ranks if axes else (rank,) for axes in (split, others)
    )
    holdings = [whole.holding(each) for each in ranks]
    width = max(math.prod(holding.shapes[0]) for holding in holdings)
    copies = merged(c for i, h in enumerate(holdings) for c in _copies(shape, h, i * width))
    is_plain = all(copy.offsets == (0, 0) and copy.strides == ((1,), (1,)) for copy in copies)
    return Columns(ranks, replicas, width, None if is_plain else copies)


def _copies(shape: Shape, holding: RankBoxes, start: int) -> Iterator[Copy]:
    strides = row_major_strides(shape), row_major_strides(holding.frame or holding.shapes[0])
    for box, _, shift in holding.pieces:
        there, here = (
            sum(i * stride for i, stride in zip(corner.offsets, steps, strict=True))
            for corner, steps in zip((box, box.shifted(shift)), strides, strict=True)
        )
        yield Copy(box.sizes, (there, start + here - holding.start), strides)


def _rearrange(
    copies: list[Copy], whole: torch.Tensor, block: torch.Tensor, to_block: bool
) -> None:
    for sizes, offsets, strides in copies:
        ends = [
            end.as_strided(sizes, steps, end.storage_offset() + offset)
            for end, steps, offset in zip((whole, block), strides, offsets, strict=True)
        ]
        ends[to_block].copy_(ends[not to_block])


class Spec(NamedTuple):
    """What the collectives need to know of a parameter."""

    shape: Shape
    local_shape: Shape
    own_dtype: torch.dtype
    dtype: torch.dtype  # when unsharded
    reduce_dtype: torch.dtype
    columns: Columns

    @property
    def room(self) -> int:
        """The elements that it takes when unsharded. A plain block lands with its padding."""
        ranks, _, width, copies = self.columns
        return len(ranks) * width if copies is None else math.prod(self.shape)


def _copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """In one kernel for each pair of dtypes."""
    alike: dict[tuple[torch.dtype, torch.dtype], tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.dtype in _FUSED and source.dtype in _FUSED and target.device == source.device:
            lists = alike.setdefault((target.dtype, source.dtype), ([], []))
            lists[0].append(target)
            lists[1].append(source)
        else:
            target.copy_(source)
    for lists in alike.values():
        torch_private.foreach_copy(*lists)


@contextmanager
def _beside(
    call: Call,
    backend: Accelerator | None,
    purpose: str,
    held: Sequence[torch.Tensor],
    joins: list[Callable[[], None]],
) -> Iterator[None]:
    """Launches the block on a side stream. Adds to `joins` what makes the compute wait for it."""
    assert backend is not None
    device = backend.device
    origin = torch.accelerator.current_stream(device)
    call.is_moving = True
    with devices.beside(device, purpose), backend.launching(call.mail) as flight:
        flight.held = held
        yield
    call.is_moving = False

    def join() -> None:
        if (current := torch.accelerator.current_stream(device)) != origin:
            for tensor in flight.held or ():
                tensor.record_stream(current)
        flight.join(*{origin, current})

    joins.append(join)


Landing = Callable[["Target | None"], None]
"""Ends a gather: it fills the target, or with None drops what has come."""


class Target(NamedTuple):
    """Unsharded parameters in one allocation, each with room for its padding."""

    bytes: torch.Tensor
    starts: Sequence[int]
    tensors: Sequence[torch.Tensor]


class Gather:
    def __init__(self, specs: Sequence[Spec], rank: int, device: torch.device) -> None:
        self._specs, self._rank, self._device = specs, rank, device
        self._kept: list[int] = []  # the parameters that are not split
        self._groups: dict[Ranks, list[int]] = {}  # one, unless units share oddly sharded ones
        # With the widest dtypes first, all are aligned and there are no gaps.
        for index in sorted(range(len(specs)), key=lambda i: -specs[i].dtype.itemsize):
            if len(ranks := specs[index].columns.ranks) == 1:
                self._kept.append(index)
            elif specs[index].columns.width:
                self._groups.setdefault(ranks, []).append(index)
        self._bytes = [spec.columns.width * spec.dtype.itemsize for spec in specs]

    def start(
        self, call: Call, backend: Accelerator | None, shards: Sequence[torch.Tensor]
    ) -> Landing:
        """Launches the all-gather of this rank's `shards`. Collective."""
        joins: list[Callable[[], None]] = []
        gathered = [self._launch(call, backend, shards, ranks, joins) for ranks in self._groups]

        def land(target: Target | None) -> None:
            for join in joins:
                join()
            if target is not None:
                for indices, rows in zip(self._groups.values(), gathered, strict=True):
                    self._unpack(indices, rows, target)
                wholes = [target.tensors[index] for index in self._kept]
                _copy_each(wholes, [_as(shards[i], self._specs[i].shape) for i in self._kept])

        return land

    def _launch(
        self,
        call: Call,
        backend: Accelerator | None,
        shards: Sequence[torch.Tensor],
        ranks: Ranks,
        joins: list[Callable[[], None]],
    ) -> torch.Tensor:
        assert backend is not None
        indices = self._groups[ranks]
        size = sum(self._bytes[index] for index in indices)
        size += -size % self._specs[indices[0]].dtype.itemsize
        rows = torch.empty((len(ranks), size), dtype=torch.uint8, device=self._device)
        own, slots, start = rows[ranks.index(self._rank)], [], 0
        typed = {dtype: own.view(dtype) for dtype in {self._specs[i].dtype for i in indices}}
        for index in indices:
            spec = self._specs[index]
            row, shape = typed[spec.dtype], spec.local_shape
            offset = row.storage_offset() + start // spec.dtype.itemsize
            slots.append(row.as_strided(shape, row_major_strides(shape), offset))
            start += self._bytes[index]
        sources = [shards[index] for index in indices]
        if not (is_offloaded := any(source.is_cpu for source in sources)):
            _copy_each(slots, sources)
        with _beside(call, backend, "gather", [rows], joins):
            if is_offloaded:  # the upload overlaps with the compute too
                _copy_each(slots, [s.to(self._device, non_blocking=True) for s in sources])
                uploaded = torch.accelerator.current_stream(self._device).record_event()
                joins.append(uploaded.synchronize)  # the host may write to the shards after that
            backend.all_gather(call.mail, ranks, rows.view(-1), own)
        return rows

    def _unpack(self, indices: list[int], rows: torch.Tensor, target: Target) -> None:
        count, sizes = len(rows), [self._bytes[index] for index in indices]
        blocks = [
            target.bytes.as_strided((count, size), (size, 1), target.starts[index])
            if self._specs[index].columns.copies is None
            else rows.new_empty((count, size))
            for index, size in zip(indices, sizes, strict=True)
        ]
        if gap := rows.shape[1] - sum(sizes):
            sizes.append(gap)
            blocks.append(rows.new_empty((count, gap)))
        torch.split_with_sizes_copy(rows, sizes, 1, out=blocks)
        for index, block in zip(indices, blocks, strict=False):
            if (copies := (spec := self._specs[index]).columns.copies) is not None:
                _rearrange(copies, target.tensors[index], block.view(spec.dtype), to_block=False)


def _as(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def gather_shares(
    call: Call, backend: Accelerator, ranks: Ranks, whole: torch.Tensor, share: torch.Tensor
) -> Landing:
    """Launches an all-gather of equal shares of bytes straight into `whole`. Collective."""
    joins: list[Callable[[], None]] = []
    with _beside(call, backend, "gather", (whole, share), joins):
        backend.all_gather(call.mail, ranks, whole, share)
        share.record_stream(torch.accelerator.current_stream(share.device))  # the forward made it
    return lambda _: joins[0]()


class _Kind(NamedTuple):
    """Gradients of one kind share their collectives."""

    ranks: Ranks
    replicas: Ranks
    summed_as: torch.dtype
    own_dtype: torch.dtype


class Reduction:
    """Of the gradients of the `used` parameters: within the shards' ranks, then across replicas."""

    def __init__(
        self,
        specs: Sequence[Spec],
        used: Sequence[int],
        device: torch.device,
        divisor: float | None,
    ) -> None:
        self._specs, self._device, self._divisor = specs, device, divisor
        self._kinds: dict[_Kind, list[int]] = {}
        for index in used:
            spec = specs[index]
            kind = _Kind(*spec.columns[:2], summed_as(spec.reduce_dtype), spec.own_dtype)
            self._kinds.setdefault(kind, []).append(index)

    def start(
        self, call: Call, backend: Accelerator | None, gradients: Mapping[int, torch.Tensor]
    ) -> Callable[[], dict[int, torch.Tensor]]:
        """Launches it, with zeros for missing gradients. The result gives the shards."""
        joins: list[Callable[[], None]] = []
        sums = [self._launch(call, backend, kind, gradients, joins) for kind in self._kinds]

        def land() -> dict[int, torch.Tensor]:
            while joins:
                joins.pop()()
            parts = {}
            for (kind, indices), (total, divisor) in zip(self._kinds.items(), sums, strict=True):
                total = (total if divisor == 1 else total.div_(divisor)).to(kind.own_dtype)
                start = 0
                for index in indices:
                    shape = (spec := self._specs[index]).local_shape
                    parts[index] = total.as_strided(shape, row_major_strides(shape), start)
                    start += spec.columns.width
            return parts

        return land

    def _launch(
        self,
        call: Call,
        backend: Accelerator | None,
        kind: _Kind,
        gradients: Mapping[int, torch.Tensor],
        joins: list[Callable[[], None]],
    ) -> tuple[torch.Tensor, float]:
        """This rank's row of the sum, and what that is yet to be divided by."""
        rows = self._pack(kind, gradients)
        count = len(kind.ranks) * len(kind.replicas)
        total = rows.view(-1) if len(kind.ranks) == 1 else rows.new_empty(rows.shape[1])
        if count == 1 or not total.numel():
            return total, self._divisor or 1
        assert backend is not None
        averages = self._divisor is None and backend.name == "nccl"
        op = dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM
        own, whole = (t.view(t.dtype.to_real()) for t in (total, rows.view(-1)))
        with _beside(call, backend, "reduce", (rows, total), joins):
            if len(kind.ranks) > 1:
                backend.reduce_scatter(call.mail, kind.ranks, own, whole, op, "reduce")
            if len(kind.replicas) > 1:
                backend.all_reduce(call.mail, kind.replicas, own, op, "reduce")
        return total, 1 if averages else self._divisor or count

    def _pack(self, kind: _Kind, gradients: Mapping[int, torch.Tensor]) -> torch.Tensor:
        count, indices = len(kind.ranks), self._kinds[kind]
        widths = [self._specs[index].columns.width for index in indices]
        rows = torch.empty((count, sum(widths)), dtype=kind.summed_as, device=self._device)
        dtypes = {gradients[index].dtype for index in indices if index in gradients}
        dtype = dtypes.pop() if len(dtypes) == 1 else kind.summed_as  # the kernel takes only one
        blocks = [self._block(i, gradients.get(i), dtype) for i in compress(indices, widths)]
        if blocks:
            torch_private.chunk_cat(blocks, rows)
        return rows

    def _block(self, index: int, gradient: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """A gradient in a form whose dim 0 can be cut evenly, with padding only at its end."""
        shape, (ranks, _, width, copies) = self._specs[index].shape, self._specs[index].columns
        if gradient is not None:
            gradient = (gradient if gradient.dtype == dtype else gradient.to(dtype)).contiguous()
            if (
                copies is None
                and shape
                and -(-shape[0] // len(ranks)) * math.prod(shape[1:]) == width
            ):
                return gradient
            if copies is None and -(-gradient.numel() // len(ranks)) == width:
                return gradient.view(-1)
        block = torch.zeros((len(ranks), width), dtype=dtype, device=self._device)
        if gradient is not None:
            whole = [Copy((gradient.numel(),), (0, 0), ((1,), (1,)))]
            _rearrange(copies or whole, gradient, block, to_block=True)
        return block
