"""Reads boxes of stored tensors into live ones, on one rank."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from anyshard.checkpoint.computed import Computer
from anyshard.errors import InvalidTypeError, MismatchError
from anyshard.formats import whole_reads
from anyshard.formats.files import AHEAD_BYTES, Files, span_of
from anyshard.formats.storage.read_ahead import Span
from anyshard.formats.stored import Extent, Stored, StoredTensor
from anyshard.geometry import strided
from anyshard.geometry.box import Box
from anyshard.geometry.box_map import BoxMap
from anyshard.geometry.partition import Piece
from anyshard.geometry.sharding import Sharding
from anyshard.move import host_staging
from anyshard.move.dtypes import make_move, named_dtype
from anyshard.move.shards import Shards
from anyshard.progress import Advance
from anyshard.rules import View
from anyshard.rules.transforms import divided
from anyshard.runtime import memory
from anyshard.state.walk import name_key
from anyshard.tensor.local import as_local

_GAP_BYTES = 64 << 10  # reading through a smaller gap is quicker than asking again
_ALONE = Sharding.replicated([0])


class Read(NamedTuple):
    """A box in a file, and the view that it goes into."""

    extent: Extent
    dtype: torch.dtype  # as stored
    box: Box  # counted from the corner of the stored box
    out: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.dtype.itemsize

    @property
    def surplus(self) -> int:
        """About how many unwanted bytes lie in the file between the wanted ones."""
        return max(length_of(self.extent, self.box) - self.box.numel, 0) * self.dtype.itemsize

    @property
    def is_direct(self) -> bool:
        """Whether the file's bytes can go straight into `out`."""
        is_plain = self.out.dtype == self.dtype and memory.is_plain_memory(self.out)
        return is_plain and self.extent.is_dense(self.box.sizes)

    def within(self, cell: Box) -> Read | None:
        if (box := self.box.intersect(cell)) is None:
            return None
        out = self.out if box == self.box else self.out[box.relative_to(self.box).slices]
        return Read(self.extent, self.dtype, box, out)


def length_of(extent: Extent, cell: Box) -> int:
    """The elements in the file from the cell's first to its last."""
    return strided.span(cell.sizes, extent.strides)


def position_of(extent: Extent, dtype: torch.dtype, cell: Box) -> int:
    return sum(map(operator.mul, cell.offsets, extent.strides)) * dtype.itemsize


def file_span(extent: Extent, dtype: torch.dtype, cell: Box) -> Span:
    start = position_of(extent, dtype, cell)
    return span_of(extent, start, start + length_of(extent, cell) * dtype.itemsize)


def cells_of(extent: Extent, dtype: torch.dtype, cell: Box, nbytes: int) -> Iterator[Box]:
    """Parts of `cell` that each span at most `nbytes`, and no large gap."""
    strides, limit = extent.strides, nbytes // dtype.itemsize
    if (length := length_of(extent, cell)) == 1:
        yield cell
        return
    dim = max((d for d, size in enumerate(cell.sizes) if size > 1), key=strides.__getitem__)
    row = length - (cell.sizes[dim] - 1) * strides[dim]
    is_sparse = (strides[dim] - row) * dtype.itemsize >= _GAP_BYTES + extent.block
    if length <= limit and not is_sparse:
        yield cell
        return
    step = 1 if is_sparse else max((limit - row) // strides[dim] + 1, 1)
    for start in range(cell.offsets[dim], stop := cell.ends[dim], step):
        yield from cells_of(
            extent, dtype, cell.with_range(dim, start, min(start + step, stop)), nbytes
        )


def reads(stored: Stored, view: View, shards: Shards) -> Iterator[Read]:
    """The reads that fill `shards`, which hold boxes of the tensor that `view` describes."""
    for piece in shards.holding.pieces:
        for key, box_map in view.box_maps:
            if (read := _usual_read(stored.tensors[key], box_map, piece, shards)) is not None:
                yield read
                continue
            if (wanted := box_map.to_source(piece.box)) is None:
                continue
            for part in (source := stored.tensors[key]).boxes.touching(wanted):
                if (box := part.box.intersect(wanted)) and (landing := box_map.to_target(box)):
                    spot = piece.part, landing.shifted(piece.shift).offsets
                    out = shards.view(spot, box.sizes, box_map.dims)
                    yield Read(
                        part.extent, named_dtype(source.dtype), box.relative_to(part.box), out
                    )


def _usual_read(source: StoredTensor, box_map: BoxMap, piece: Piece, shards: Shards) -> Read | None:
    """The one read that fills a whole local tensor from a tensor that is stored in one piece."""
    if (whole := source.boxes.only()) is None or not box_map.is_whole(source.shape):
        return None
    out = shards.parts[piece.part]
    if shards.holding.frame is not None or out.shape != piece.box.sizes:
        return None
    if piece.box.intersect(box_map.target) != piece.box:
        return None
    return Read(whole.extent, named_dtype(source.dtype), piece.box, out)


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


def stored_dtype(stored: Stored, key: str, view: View) -> torch.dtype:
    return named_dtype(common_dtype(key, {stored.tensors[name].dtype for name in view.sources}))


class Reader(Files):
    """Runs reads, with at most `cap` bytes and a checksum block of memory. Not collective."""

    def __init__(self, stored: Stored, cap: int = 2 * AHEAD_BYTES) -> None:
        super().__init__(stored, cap // 2)  # a response takes twice its size while it arrives
        self.stored, self._staging = stored, host_staging.HostBuffer(cap // 4)
        self._computer = Computer(stored.transforms, self.copy, cap)

    def run_all(self, some: Iterable[Read], advance: Advance = int) -> None:
        ordered = sorted(some, key=lambda r: (r.extent.file, r.extent.start, position_of(*r[:3])))
        if torch.get_num_threads() > 1 and not (self.is_remote or self.stored.opener):
            ordered = self._run_on_threads(ordered, advance)
        spans = (file_span(*r[:2], cell) for r in ordered for cell in cells_of(*r[:3], 1 << 62))
        with self.expecting(spans):
            for read in ordered:
                self._run(read)
                advance(read.out.nbytes)

    def _run_on_threads(self, some: list[Read], advance: Advance) -> list[Read]:
        """Returns those that need a buffer, or that have to share a CRC with others."""
        stretches, rest = [], []
        for read in some:
            record = read.extent.record
            if read.is_direct and (record is None or record.nbytes == read.nbytes):
                stretches.append((read.extent, position_of(*read[:3]), memory.bytes_of(read.out)))
            else:
                rest.append(read)
        whole_reads.read_all(self.stored, stretches, torch.get_num_threads(), advance)
        return rest

    def _run(self, read: Read) -> None:
        extent, dtype, box, out = read
        if read.is_direct:
            self.read(extent, position_of(extent, dtype, box), memory.bytes_of(out))
            return
        buffer = self._staging.buffer(out.device)
        for cell in cells_of(extent, dtype, box, len(buffer)):
            staged = host_staging.typed(buffer, 0, (length_of(extent, cell),), dtype)
            self.read(extent, position_of(extent, dtype, cell), memory.bytes_of(staged))
            values = staged.as_strided(cell.sizes, extent.strides)
            host_staging.copy(out[cell.relative_to(box).slices], values)

    def fill(self, view: View, box: Box, out: torch.Tensor) -> None:
        """Reads a box of the tensor that `view` describes into a plain tensor."""
        self.copy(divided(window := view.window(box))[0], out)
        self._computer.fill(window, out)

    def copy(self, view: View, out: torch.Tensor) -> None:
        """Reads a view that has no computed boxes into `out`."""
        self.run_all(reads(self.stored, view, as_local(out, "the buffer").shards))
