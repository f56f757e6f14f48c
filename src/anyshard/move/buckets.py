"""Gathers or reduces a bucket of tensors in one collective, with a fused copy on either side.

A *bucket* is a list of tensors that always move together, such as the parameters of a training
unit. Each rank has one of the `Rows`, and each tensor some of their columns. The collectives run on
side streams. All else, allocation included, stays on the compute stream, so that memory can be used
again at once and the shards are only ever touched in the program's order.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

import msgspec
import torch

from anyshard.comm.call import Call, Ranks
from anyshard.geometry.box import Shape
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.partition import RankBoxes, partition
from anyshard.geometry.sharding import Sharding
from anyshard.geometry.strided import Copy, merged
from anyshard.move.packing import copy_all
from anyshard.move.rows import Rows, divide, launch_sum, strided_views, summed_as
from anyshard.move.transports.c10d import Collectives
from anyshard.runtime import operator_private

ReductionHook = Callable[[torch.Tensor], object]  # changes a rank's flat means in place
Waits = list[Callable[[], None]]  # each makes the compute wait for something that was launched


class Columns(NamedTuple):
    """How one tensor lies in the rows of the ranks that split it."""

    ranks: Ranks  # in the order of the rows
    replicas: Ranks  # the ranks with the same shard as this one
    width: int  # the elements of the largest shard
    # From the tensor to its [ranks, width] block. None if it is that block, but for padding.
    copies: list[Copy] | None


@lru_cache(maxsize=1024)
def columns_of(shape: Shape, sharding: Sharding, rank: int) -> Columns:
    mesh, whole = sharding.mesh, partition(sharding, shape)
    split_axes = [axis for axis, p in enumerate(sharding.placements) if not p.is_replicate()]
    other_axes = [axis for axis in range(mesh.ndim) if axis not in split_axes]
    ranks = mesh.through(rank, split_axes).ranks if split_axes else (rank,)
    replicas = mesh.through(rank, other_axes).ranks if other_axes else (rank,)
    holdings = [whole.holding(holder) for holder in ranks]
    width = max(math.prod(holding.shapes[0]) for holding in holdings)
    copies = merged(
        copy
        for row, holding in enumerate(holdings)
        for copy in _copies(shape, holding, row * width)
    )
    is_plain = all(copy.offsets == (0, 0) and copy.strides == ((1,), (1,)) for copy in copies)
    return Columns(ranks, replicas, width, None if is_plain else copies)


def _copies(shape: Shape, holding: RankBoxes, row_start: int) -> Iterator[Copy]:
    """From the whole tensor to one rank's row, for each of the rank's boxes."""
    whole_strides = row_major_strides(shape)
    local_strides = row_major_strides(holding.frame or holding.shapes[0])
    for box, _, shift in holding.pieces:
        in_whole = _position(box.offsets, whole_strides)
        in_row = _position(box.shifted(shift).offsets, local_strides) - holding.start
        yield Copy(box.sizes, (in_whole, row_start + in_row), (whole_strides, local_strides))


def _position(offsets: Shape, strides: Shape) -> int:
    return sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))


class TensorSpec(NamedTuple):
    """What the collectives need to know of one tensor of a bucket."""

    shape: Shape
    local_shape: Shape
    shard_dtype: torch.dtype
    dtype: torch.dtype  # when it is whole
    reduce_dtype: torch.dtype
    columns: Columns

    @property
    def padded_numel(self) -> int:
        """The elements that it takes when it is whole. A plain block arrives with its padding."""
        ranks, _, width, copies = self.columns
        return len(ranks) * width if copies is None else math.prod(self.shape)

    @property
    def is_cut_on_dim_0(self) -> bool:
        """Whether chunks of dim 0 are as wide as its columns."""
        shape, (ranks, _, width, _) = self.shape, self.columns
        return bool(shape) and math.ceil(shape[0] / len(ranks)) * math.prod(shape[1:]) == width


class WholeTensors(msgspec.Struct):
    """Where a gather puts its results: one allocation, with room for each tensor's padding."""

    bytes: torch.Tensor
    starts: Sequence[int]
    tensors: Sequence[torch.Tensor]


FinishGather = Callable[[WholeTensors | None], None]
"""Waits for a gather and fills the tensors, or with None drops what has come."""


@contextmanager
def _in_background(
    call: Call,
    backend: Collectives,
    purpose: str,
    held: Sequence[torch.Tensor],
    waits: Waits,
    after: str = "",
) -> Iterator[None]:
    call.is_moving = True
    with backend.in_background(call.channel, purpose, held, after) as wait:
        yield
    call.is_moving = False
    waits.append(wait)


def connect(call: Call, backend: Collectives, specs: Sequence[TensorSpec]) -> None:
    """Makes the communicators that a bucket's gathers and reductions will need. Collective.

    They take memory outside PyTorch's cache, so it is best done before that has filled the device.
    """
    backend.connect(call.channel)  # of all the ranks, for clipping
    for spec in specs:
        for ranks in (spec.columns.ranks, spec.columns.replicas):
            if len(ranks) > 1:
                backend.connect(call.channel, ranks)


class BucketGather:
    """The all-gather of a bucket's shards. Without a backend, no tensor may be split."""

    def __init__(self, specs: Sequence[TensorSpec], rank: int, device: torch.device) -> None:
        self._specs, self._rank, self._device = specs, rank, device
        self._unsplit: list[int] = []
        self._groups: dict[Ranks, list[int]] = {}  # one, unless units share oddly sharded tensors
        # With the widest dtypes first, all are aligned and there are no gaps.
        for index in sorted(range(len(specs)), key=lambda i: -specs[i].dtype.itemsize):
            columns = specs[index].columns
            if len(columns.ranks) == 1:
                self._unsplit.append(index)
            elif columns.width:
                self._groups.setdefault(columns.ranks, []).append(index)
        self._are_shaped = all(specs[i].local_shape == specs[i].shape for i in self._unsplit)
        self._row_bytes = [spec.columns.width * spec.dtype.itemsize for spec in specs]

    def start(
        self, call: Call, backend: Collectives | None, shards: Sequence[torch.Tensor]
    ) -> FinishGather:
        """Launches the all-gather of this rank's `shards`. Collective."""
        waits: Waits = []
        gathered = [self._launch(call, backend, shards, ranks, waits) for ranks in self._groups]

        def finish(target: WholeTensors | None) -> None:
            for wait in waits:
                wait()
            if target is None:
                return
            for indices, rows in zip(self._groups.values(), gathered, strict=True):
                self._unpack(indices, rows, target)
            if self._unsplit:
                self._copy_unsplit(shards, target)

        return finish

    def _copy_unsplit(self, shards: Sequence[torch.Tensor], target: WholeTensors) -> None:
        wholes = target.tensors
        if len(self._unsplit) < len(shards):
            shards, wholes = ([each[i] for i in self._unsplit] for each in (shards, wholes))
        if not self._are_shaped:
            shards = list(map(torch.Tensor.reshape_as, shards, wholes))
        copy_all(wholes, shards)

    def _launch(
        self,
        call: Call,
        backend: Collectives | None,
        shards: Sequence[torch.Tensor],
        ranks: Ranks,
        waits: Waits,
    ) -> torch.Tensor:
        assert backend is not None
        indices = self._groups[ranks]
        width = sum(self._row_bytes[index] for index in indices)
        width += -width % self._specs[indices[0]].dtype.itemsize
        rows = Rows(ranks, self._rank, width, torch.uint8, self._device)
        slots, sources = self._slots_in(rows.own, indices), [shards[index] for index in indices]
        is_offloaded = any(source.device.type != self._device.type for source in sources)
        if not is_offloaded:
            copy_all(slots, sources)
        with _in_background(call, backend, "gather", [rows.data], waits):
            if is_offloaded:  # the upload overlaps with the compute too
                copy_all(slots, [source.to(self._device, non_blocking=True) for source in sources])
                uploaded = torch.accelerator.current_stream(self._device).record_event()
                waits.append(uploaded.synchronize)  # the host may write to the shards after that
            rows.all_gather(backend, call.channel)
        return rows.data

    def _slots_in(self, row: torch.Tensor, indices: list[int]) -> list[torch.Tensor]:
        """A view of this rank's row for each of its shards."""
        typed_rows = {dtype: row.view(dtype) for dtype in {self._specs[i].dtype for i in indices}}
        slots, start = [], 0
        for index in indices:
            spec = self._specs[index]
            typed, shape = typed_rows[spec.dtype], spec.local_shape
            offset = typed.storage_offset() + start // spec.dtype.itemsize
            slots.append(typed.as_strided(shape, row_major_strides(shape), offset))
            start += self._row_bytes[index]
        return slots

    def _unpack(self, indices: list[int], rows: torch.Tensor, target: WholeTensors) -> None:
        count, sizes = len(rows), [self._row_bytes[index] for index in indices]
        blocks = []
        for index, size in zip(indices, sizes, strict=True):
            if self._specs[index].columns.copies is None:  # it can go straight to its place
                blocks.append(
                    target.bytes.as_strided((count, size), (size, 1), target.starts[index])
                )
            else:
                blocks.append(rows.new_empty((count, size)))
        if gap := rows.shape[1] - sum(sizes):
            sizes.append(gap)
            blocks.append(rows.new_empty((count, gap)))
        torch.split_with_sizes_copy(rows, sizes, 1, out=blocks)
        for index, block in zip(indices, blocks, strict=False):
            spec = self._specs[index]
            if (copies := spec.columns.copies) is not None:
                in_whole = strided_views(copies, target.tensors[index], 0)
                copy_all(in_whole, strided_views(copies, block.view(spec.dtype), 1))


def gather_equal_shares(
    call: Call, backend: Collectives, ranks: Ranks, whole: torch.Tensor, share: torch.Tensor
) -> FinishGather:
    """Launches an all-gather of equal shares of bytes straight into `whole`. Collective."""
    waits: Waits = []
    with _in_background(call, backend, "gather", (whole, share), waits):
        backend.all_gather(call.channel, ranks, whole, share)
        if not share.is_cpu:  # the forward made it, perhaps on another stream
            share.record_stream(torch.accelerator.current_stream(share.device))
    return lambda _: waits[0]()


class _ReductionKey(NamedTuple):
    """Gradients with equal keys share their collectives."""

    ranks: Ranks
    replicas: Ranks
    summed_as: torch.dtype
    shard_dtype: torch.dtype


class LaunchedReduction:
    """Call it to wait for a reduction, and get this rank's shards of the means."""

    def __init__(self, shards: Callable[[], dict[int, torch.Tensor]]) -> None:
        self._shards = shards
        self.scatters: Waits = []
        self.among_replicas: Waits = []

    def free_inputs(self) -> None:
        """Waits only for what needs the unsharded gradients, and frees those."""
        while self.scatters:
            self.scatters.pop()()

    def __call__(self) -> dict[int, torch.Tensor]:
        self.free_inputs()
        while self.among_replicas:
            self.among_replicas.pop()()
        return self._shards()


class BucketReduction:
    """The mean of the `used` tensors' gradients: among the ranks that split them, then replicas.

    With a `divisor`, the sum is divided by that in place of the number of ranks.
    """

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        used: Sequence[int],
        rank: int,
        device: torch.device,
        divisor: float | None,
    ) -> None:
        self._specs, self._rank, self._device, self._divisor = specs, rank, device, divisor
        self._groups: dict[_ReductionKey, list[int]] = {}
        for index in used:
            spec = specs[index]
            ranks, replicas, _, _ = spec.columns
            key = _ReductionKey(ranks, replicas, summed_as(spec.reduce_dtype), spec.shard_dtype)
            self._groups.setdefault(key, []).append(index)
        self._cut_on_dim_0 = {index for index in used if specs[index].is_cut_on_dim_0}
        self._places: dict[int, tuple[Shape, Shape, int]] = {}  # of each shard, in its group's row
        self._widths: Counter[_ReductionKey] = Counter()
        for key, indices in self._groups.items():
            for index in indices:
                shape = specs[index].local_shape
                self._places[index] = shape, row_major_strides(shape), self._widths[key]
                self._widths[key] += specs[index].columns.width

    def start(
        self,
        call: Call,
        backend: Collectives | None,
        gradients: Mapping[int, torch.Tensor],
        hook: ReductionHook | None = None,
    ) -> LaunchedReduction:
        """Launches it, with zeros for missing gradients. `hook` runs on the replicas' stream."""
        sums: list[tuple[torch.Tensor, float]] = []
        launched = LaunchedReduction(partial(self._shards, sums))
        for key in self._groups:
            total, divisor = self._launch(call, backend, key, gradients, launched)
            if hook is not None:
                assert backend is not None
                waits = launched.among_replicas
                with _in_background(call, backend, "replicas", [total], waits, after="reduce"):
                    hook(divide(total, divisor))
                divisor = 1
            sums.append((total, divisor))
        return launched

    def _shards(self, sums: list[tuple[torch.Tensor, float]]) -> dict[int, torch.Tensor]:
        shards = {}
        for (key, indices), (total, divisor) in zip(self._groups.items(), sums, strict=True):
            mean = divide(total, divisor)
            if mean.dtype != key.shard_dtype:
                mean = mean.to(key.shard_dtype)
            for index in indices:
                shards[index] = mean.as_strided(*self._places[index])
        return shards

    def _launch(
        self,
        call: Call,
        backend: Collectives | None,
        key: _ReductionKey,
        gradients: Mapping[int, torch.Tensor],
        launched: LaunchedReduction,
    ) -> tuple[torch.Tensor, float]:
        """Launches the sum.

        Returns this rank's row of it, and the divisor that is still to apply.
        """
        rows = self._pack(key, gradients)
        is_split, has_replicas = len(key.ranks) > 1, len(key.replicas) > 1
        # A tensor of its own, so that the gradients don't keep all the rows alive.
        total = rows.data.new_empty(rows.data.shape[1]) if is_split else rows.flat
        divisor = self._divisor or 1
        if not (is_split or has_replicas) or not total.numel():
            return total, divisor
        assert backend is not None
        channel, is_mean = call.channel, self._divisor is None
        if is_split:
            with _in_background(call, backend, "reduce", (rows.data, total), launched.scatters):
                count = len(key.ranks) if is_mean else 1
                divisor *= launch_sum(backend, channel, total, count, (key.ranks, rows.flat))
        if has_replicas:  # which are often far away, and so get a stream of their own
            waits = launched.among_replicas if is_split else launched.scatters
            with _in_background(call, backend, "replicas", [total], waits, after="reduce"):
                count = len(key.replicas) if is_mean else 1
                divisor *= launch_sum(backend, channel, total, count, replicas=key.replicas)
        return total, divisor

    def _pack(self, key: _ReductionKey, gradients: Mapping[int, torch.Tensor]) -> Rows:
        indices = [index for index in self._groups[key] if self._specs[index].columns.width]
        rows = Rows(key.ranks, self._rank, self._widths[key], key.summed_as, self._device)
        dtypes = {gradients[index].dtype for index in indices if index in gradients}
        dtype = dtypes.pop() if len(dtypes) == 1 else key.summed_as  # the kernel takes only one
        if indices:
            blocks = [self._block(index, gradients.get(index), dtype) for index in indices]
            operator_private.chunk_cat(blocks, rows.data)
        return rows

    def _block(self, index: int, gradient: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """A gradient in a form whose dim 0 can be cut evenly, with padding only at its end."""
        ranks, _, width, copies = self._specs[index].columns
        if gradient is None:
            return torch.zeros((len(ranks), width), dtype=dtype, device=self._device)
        if gradient.dtype != dtype:
            gradient = gradient.to(dtype)
        gradient = gradient.contiguous()
        if copies is None:
            if index in self._cut_on_dim_0:
                return gradient
            if math.ceil(gradient.numel() / len(ranks)) == width:
                return gradient.view(-1)
            copies = [Copy((gradient.numel(),), (0, 0), ((1,), (1,)))]
        block = torch.zeros((len(ranks), width), dtype=dtype, device=self._device)
        copy_all(strided_views(copies, block, 1), strided_views(copies, gradient, 0))
        return block
