"""Reads boxes of stored tensors into live ones.

A rank whose boxes lie together in the files reads them straight into its tensors. Where they are
interleaved with other ranks', as columns are in a file of rows, each would read everything. So the
ranks take slabs of such a tensor in turn, and the planner moves each slab to those who want it.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch

from anyshard.comm.call import Call
from anyshard.errors import CheckpointError, InvalidTypeError, MismatchError
from anyshard.formats.files import Files
from anyshard.formats.stored import Extent, Stored, StoredBox
from anyshard.geometry.box import Box
from anyshard.geometry.box_map import BoxMap
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.partition import partition
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import make_move, named_dtype
from anyshard.move.program import PARTLY_WRITTEN, Program
from anyshard.move.shards import Shards
from anyshard.planner.batches import batches
from anyshard.planner.schedule import ALIGNMENT, Move, aligned
from anyshard.rules import View
from anyshard.runtime import devices, memory
from anyshard.state import staging
from anyshard.state.describe import GlobalTensor
from anyshard.state.walk import name_key
from anyshard.tensor.local import as_local

_OUTCOME = f". {PARTLY_WRITTEN}"
_BATCH_BYTES = 8 << 20  # that each rank reads between two exchanges
_BATCHES_PER_REPORT = 32
_MIN_SLAB_BYTES = 64 << 10
_GAP_BYTES = 64 << 10  # reading through a smaller gap is quicker than asking again
_ALONE = Sharding.replicated([0])


class Read(NamedTuple):
    """A box in a file, and the view that it goes into."""

    extent: Extent
    dtype: torch.dtype  # as stored
    box: Box  # counted from the corner of the stored box
    out: torch.Tensor

    @staticmethod
    def of(stored: StoredBox, dtype: str, box: Box, out: torch.Tensor) -> Read:
        return Read(stored.extent, named_dtype(dtype), box.relative_to(stored.box), out)

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.dtype.itemsize

    def span(self, cell: Box) -> int:
        """The elements in the file from the cell's first to its last."""
        strides = self.extent.strides
        return sum(map(operator.mul, cell.sizes, strides)) - sum(strides) + 1

    def cells(self, limit: int, cell: Box | None = None) -> Iterator[Box]:
        """Parts of the box that each span at most `limit` elements, and no large gap."""
        cell, strides = cell or self.box, self.extent.strides
        if (span := self.span(cell)) == 1:
            yield cell
            return
        dim = max((d for d, size in enumerate(cell.sizes) if size > 1), key=strides.__getitem__)
        row = span - (cell.sizes[dim] - 1) * strides[dim]
        is_sparse = (strides[dim] - row) * self.dtype.itemsize >= _GAP_BYTES + self.extent.block
        if span <= limit and not is_sparse:
            yield cell
            return
        step = 1 if is_sparse else max((limit - row) // strides[dim] + 1, 1)
        for start in range(cell.offsets[dim], stop := cell.ends[dim], step):
            yield from self.cells(limit, cell.with_range(dim, start, min(start + step, stop)))

    @property
    def surplus(self) -> int:
        """About how many bytes that it doesn't need lie between those that it does."""
        return max(self.span(self.box) - self.box.numel, 0) * self.dtype.itemsize


def reads(stored: Stored, view: View, shards: Shards) -> Iterator[Read]:
    """The reads that fill `shards`, which hold boxes of the tensor that `view` describes."""
    for piece in shards.holding.pieces:
        for key, box_map in view.box_maps:
            if (wanted := box_map.to_source(piece.box)) is None:
                continue
            for part in (source := stored.tensors[key]).boxes:
                if (box := part.box.intersect(wanted)) and (landing := box_map.to_target(box)):
                    spot = piece.part, landing.shifted(piece.shift).offsets
                    yield Read.of(
                        part, source.dtype, box, shards.view(spot, box.sizes, box_map.dims)
                    )


def check_cast(key: str, source: torch.dtype, target: torch.dtype) -> None:
    if source != target:
        try:
            make_move((), _ALONE, _ALONE, source, target)
        except InvalidTypeError as error:
            raise InvalidTypeError(f"{name_key(key)}: {error}") from None


def common_dtype(key: str, dtypes: set[str]) -> str:
    """The dtype of a new tensor that rules make out of tensors of these dtypes."""
    if len(dtypes) > 1:
        parts = " and ".join(sorted(dtypes))
        raise MismatchError(f"{name_key(key)} would be made of {parts}; give it one dtype")
    return next(iter(dtypes), "float32")  # it has no parts only if it is empty


class Reader(Files):
    """Runs reads, with at most `cap` bytes and a checksum block of memory. Not collective."""

    def __init__(self, stored: Stored, cap: int = staging.DEVICE_STAGING_BYTES) -> None:
        super().__init__(stored)
        self.stored, self._staging = stored, staging.HostBuffer(cap)

    def run(self, read: Read) -> None:
        extent, dtype, box, out = read
        dense = row_major_strides(box.sizes)
        in_order = all(n == 1 or a == b for n, a, b in zip(box.sizes, extent.strides, dense))  # noqa: B905
        if in_order and out.dtype == dtype and memory.is_plain_memory(out):
            self.read(extent, _position(read, box), memory.bytes_of(out))
            return
        buffer = self._staging.buffer(out.device)
        for cell in read.cells(len(buffer) // dtype.itemsize):
            staged = staging.typed(buffer, 0, (read.span(cell),), dtype)
            self.read(extent, _position(read, cell), memory.bytes_of(staged))
            values = staged.as_strided(cell.sizes, extent.strides)
            staging.copy(out[cell.relative_to(box).slices], values)

    def fill(self, view: View, box: Box, out: torch.Tensor) -> None:
        """Reads a box of the tensor that `view` describes into a plain tensor."""
        for read in reads(self.stored, window(view, box), as_local(out, "the buffer").shards):
            self.run(read)


def window(view: View, box: Box) -> View:
    """A box of a view, as a tensor of its own."""
    for dim, (start, stop) in enumerate(zip(box.offsets, box.ends, strict=True)):
        if stop - start < view.shape[dim]:
            view = view.narrowed(dim, start, stop)
    return view


def _position(read: Read, cell: Box) -> int:
    return sum(map(operator.mul, cell.offsets, read.extent.strides)) * read.dtype.itemsize


class Target(NamedTuple):
    """A tensor that some ranks fill. All ranks know them all, in one order."""

    entry: GlobalTensor
    view: View


class _Slab(NamedTuple):
    """A box of a stored tensor that one rank reads, and the move that shares it out."""

    key: str
    source: StoredBox
    dtype: str
    box: Box
    reader: int
    nbytes: int  # that it takes of the reader's buffer
    move: Move


def check_files(call: Call, reader: Reader) -> None:
    """Finds missing and truncated files. Each rank looks at a share of them. Collective."""

    def look() -> None:
        for file in list(reader.stored.files)[call.index :: len(call.ranks)]:
            reader.open(file)

    call.step(look)


@torch.inference_mode()
def fill(
    call: Call,
    reader: Reader,
    targets: Mapping[str, Target],
    own: Mapping[str, tuple[View, Shards]],
    cap: int,
) -> None:
    """Fills this rank's `own` tensors. Those among `targets` may be read by others. Collective."""
    planned: dict[str, list[Read]] = {}
    blank: list[Shards] = []

    def plan() -> list[str]:
        for key, (view, shards) in own.items():
            if key in targets and _gets_zeros(targets[key].entry, call.rank):
                blank.append(shards)
            else:
                planned[key] = list(reads(reader.stored, view, shards))
        for file in dict.fromkeys(read.extent.file for each in planned.values() for read in each):
            reader.open(file)
        may_share = targets if cap >= 4 * _MIN_SLAB_BYTES else {}
        return [k for k in planned if k in may_share and _is_wasteful(targets[k], planned[k])]

    wasteful = {key for keys, _ in call.step(plan, list[str]) for key in keys}

    def read_alone() -> None:
        for part in (part for shards in blank for part in shards.parts):
            part.zero_()
        alone = [read for key, each in planned.items() if key not in wasteful for read in each]
        for read in sorted(alone, key=lambda read: read.extent[:2]):
            reader.run(read)

    call.step(read_alone, outcome=_OUTCOME)
    if wasteful:
        shared = {key: target for key, target in targets.items() if key in wasteful}
        _read_in_turn(call, reader, shared, {k: s for k, (_, s) in own.items()}, cap)


def _read_in_turn(
    call: Call,
    reader: Reader,
    targets: Mapping[str, Target],
    own: Mapping[str, Shards],
    cap: int,
) -> None:
    size = min(cap // 4 - cap // 4 % ALIGNMENT, _BATCH_BYTES)
    buffer = memory.empty((size,), torch.uint8, devices.CPU)
    program_of = lru_cache(maxsize=64)(Program)  # a model's layers repeat
    failures: list[CheckpointError] = []

    def report() -> None:
        for failure in failures:
            raise failure

    slabs = _slabs(reader.stored, targets, size)
    for number, batch in enumerate(batches(slabs, lambda s: s.nbytes, size, lambda s: s.reader), 1):
        sources: list[Shards | None] = [None] * len(batch)
        start = 0
        for index, slab in enumerate(batch):
            if slab.reader == call.rank:
                out = staging.typed(buffer, start, slab.box.sizes, named_dtype(slab.dtype))
                start += slab.nbytes
                sources[index] = as_local(out, "a slab").shards
                try:
                    reader.run(Read.of(slab.source, slab.dtype, slab.box, out))
                except CheckpointError as error:  # the others expect this rank in the exchange
                    failures.append(error)
        program = program_of(tuple(slab.move for slab in batch))
        program.run(call, sources, [own.get(slab.key) for slab in batch], cap // 2)
        if not number % _BATCHES_PER_REPORT:
            call.step(report, outcome=_OUTCOME)
    call.step(report, outcome=_OUTCOME)


def _gets_zeros(tensor: GlobalTensor, rank: int) -> bool:
    sharding = tensor.sharding
    return sharding.is_partial and not partition(sharding, tensor.shape).holds_values(rank)


def _is_wasteful(target: Target, planned: list[Read]) -> bool:
    """Whether this rank, reading alone, would read much that it doesn't need."""
    sharding, surplus = target.entry.sharding, sum(read.surplus for read in planned)
    if sharding.is_partial or (sharding.placements and not sharding.order):  # nothing to share
        return False
    return surplus > max(sum(read.nbytes for read in planned) // 4, _MIN_SLAB_BYTES // 4)


def _slabs(stored: Stored, targets: Mapping[str, Target], size: int) -> Iterator[_Slab]:
    """Cuts the targets into slabs of at most `size` bytes, each for the least busy rank."""
    queues: dict[str, list[tuple[int, int]]] = {}  # for each mesh: bytes read so far, and by whom
    for key, (entry, view) in targets.items():
        mesh = entry.sharding.mesh
        if (queue := queues.get(mesh.digest)) is None:
            queue = queues[mesh.digest] = [(0, rank) for rank in sorted(mesh.ranks)]
        for name, box_map in view.box_maps:
            source, dtype = stored.tensors[name], named_dtype(stored.tensors[name].dtype)
            even = max(-(-box_map.source.numel // mesh.size()), _MIN_SLAB_BYTES // source.itemsize)
            for part in source.boxes:
                shared = part.box.intersect(box_map.source)
                for box in shared.cut(min(even, size // source.itemsize)) if shared else ():
                    nbytes = aligned(box.numel * source.itemsize)
                    load, reader = queue[0]
                    heapq.heapreplace(queue, (load + nbytes, reader))
                    landing = box_map.to_target(box)
                    assert landing is not None
                    move = make_move(box.sizes, _on(reader), entry.sharding, dtype, entry.dtype)
                    into = entry.shape, BoxMap(Box.whole(box.sizes), landing, box_map.dims)
                    move = move._replace(into=into)
                    yield _Slab(key, part, source.dtype, box, reader, nbytes, move)


@lru_cache(maxsize=4096)
def _on(rank: int) -> Sharding:
    return Sharding.replicated([rank])
