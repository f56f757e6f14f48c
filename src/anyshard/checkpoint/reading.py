"""Reads boxes of stored tensors into views of live ones, in one process."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from anyshard.checkpoint import buffers
from anyshard.errors import InvalidTypeError, MismatchError
from anyshard.formats.files import Files
from anyshard.formats.stored import Extent, Stored, StoredBox
from anyshard.geometry.box import Box
from anyshard.geometry.layout import row_major_strides
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import make_move, named_dtype
from anyshard.move.shards import Shards
from anyshard.rules import View
from anyshard.state.walk import name_key
from anyshard.tensor.local import as_local

_GAP_BYTES = 64 << 10  # reading through a smaller gap is quicker than asking again
_ALONE = Sharding.replicated([0])


class Read(NamedTuple):
    extent: Extent
    dtype: torch.dtype  # as stored
    box: Box  # counted from the corner of the stored box
    out: torch.Tensor

    @staticmethod
    def of(stored: StoredBox, dtype: str, box: Box, out: torch.Tensor) -> Read:
        back = tuple(map(operator.neg, stored.box.offsets))
        return Read(stored.extent, named_dtype(dtype), box.shifted(back), out)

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
    """What fills `shards`, which hold boxes of the tensor that `view` describes."""
    for piece in shards.holding.pieces:
        for key, link in view.links:
            if (wanted := link.to_source(piece.box)) is None:
                continue
            for part in (source := stored.tensors[key]).boxes:
                if (box := part.box.intersect(wanted)) and (landing := link.to_target(box)):
                    spot = piece.part, landing.shifted(piece.shift).offsets
                    yield Read.of(part, source.dtype, box, shards.view(spot, box.sizes, link.dims))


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
    """Needs `cap` bytes and one checksum block at most. Not collective."""

    def __init__(self, stored: Stored, cap: int = buffers.DEVICE_STAGING_BYTES) -> None:
        super().__init__(stored)
        self.stored, self._staging = stored, buffers.Staging(cap)

    def run(self, read: Read) -> None:
        extent, dtype, box, out = read
        dense = row_major_strides(box.sizes)
        in_order = all(n == 1 or a == b for n, a, b in zip(box.sizes, extent.strides, dense))  # noqa: B905
        if in_order and out.dtype == dtype and buffers.is_plain_memory(out):
            self.read(extent, _position(read, box), buffers.bytes_of(out))
            return
        buffer, back = self._staging.buffer(out.device), tuple(map(operator.neg, box.offsets))
        for cell in read.cells(len(buffer) // dtype.itemsize):
            staged = buffers.typed(buffer, 0, (read.span(cell),), dtype)
            self.read(extent, _position(read, cell), buffers.bytes_of(staged))
            buffers.copy(
                out[cell.shifted(back).slices], staged.as_strided(cell.sizes, extent.strides)
            )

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
