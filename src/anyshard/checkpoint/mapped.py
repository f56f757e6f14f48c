"""Ranks of one host copy their interleaved boxes straight out of the page cache.

Each maps all of the bytes but touches only its own, and checks a share of the checksums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from anyshard.checkpoint.read import Read, Reader, cells_of, file_span, length_of, position_of
from anyshard.formats.files import check_blocks
from anyshard.formats.storage.disk import DiskFile
from anyshard.formats.storage.read_ahead import Span
from anyshard.formats.stored import Extent
from anyshard.move import host_staging
from anyshard.move.dtypes import named_dtype
from anyshard.progress import Advance
from anyshard.rules import View


class _MappedRange(NamedTuple):
    """Some bytes of a stored box, and what this rank wants of them."""

    span: Span
    extent: Extent
    own: list[Read]


def is_possible(reader: Reader, some: Sequence[Read]) -> bool:
    """Whether these reads can be served quickly from a mapping of their files."""
    if reader.is_remote or not all(read.out.is_cpu for read in some):
        return False
    if not some:
        return True
    with _mapped(reader, Span(some[0].extent.file, 0, 1)) as data:
        return data is not None


def _mapped(reader: Reader, span: Span) -> AbstractContextManager[memoryview | None]:
    file = reader.open(span.file)
    return file.mapped(span.start, span.stop) if isinstance(file, DiskFile) else nullcontext()


def copy(
    reader: Reader,
    views: Sequence[tuple[View, Sequence[Read]]],
    share: tuple[int, int],
    cap: int,
    advance: Advance,
) -> None:
    """Runs this rank's reads of each view. All ranks pass the same views; this is the ith of n."""
    cells = sorted((c for pair in views for c in _cells(reader, *pair, cap)), key=lambda c: c.span)
    for window, some in _windows(cells, cap):
        with _mapped(reader, window) as data:
            if data is None:  # someone has opened the file to write
                data = reader.open(window.file).read(window.start, window.stop - window.start)
            for cell in some:
                start, stop = cell.span.start - window.start, cell.span.stop - window.start
                _take(cell, data[start:stop], share)
        del data
        advance(sum(read.out.nbytes for cell in some for read in cell.own))


def _cells(reader: Reader, view: View, own: Sequence[Read], cap: int) -> Iterator[_MappedRange]:
    by_place: dict[tuple[str, int], list[Read]] = {}
    for read in own:
        by_place.setdefault((read.extent.file, read.extent.start), []).append(read)
    for name, box_map in view.box_maps:
        dtype = named_dtype((tensor := reader.stored.tensors[name]).dtype)
        for part in tensor.boxes.touching(box_map.source):
            extent, box = part.extent, part.box.intersect(box_map.source)
            assert box is not None
            reads = by_place.get((extent.file, extent.start), [])
            for cell in cells_of(extent, dtype, box.relative_to(part.box), cap):
                parts = [within for read in reads if (within := read.within(cell))]
                yield _MappedRange(file_span(extent, dtype, cell), extent, parts)


def _windows(cells: Sequence[_MappedRange], cap: int) -> Iterator[tuple[Span, list[_MappedRange]]]:
    """Groups ranges that follow each other in a file, so that they share one mapping."""
    window, some = Span("", 0, 0), list[_MappedRange]()
    for cell in cells:
        file, start, stop = cell.span
        if file != window.file or start > window.stop or stop - window.start > cap:
            yield from [(window, some)] if some else ()
            window, some = cell.span, []
        window = Span(file, window.start, max(window.stop, stop))
        some.append(cell)
    yield from [(window, some)] if some else ()


def _take(cell: _MappedRange, data: memoryview, share: tuple[int, int]) -> None:
    extent, (index, count) = cell.extent, share
    first = cell.span.start - extent.start
    if extent.block:
        blocks = -(-len(data) // extent.block)
        start, stop = (blocks * each // count * extent.block for each in (index, index + 1))
        check_blocks(extent, first + start, data[start:stop])
    for _, dtype, box, out in cell.own:
        at, length = position_of(extent, dtype, box) - first, length_of(extent, box)
        values = torch.frombuffer(data, dtype=dtype, offset=at, count=length)
        if values.data_ptr() % dtype.itemsize:  # another writer's file may not be aligned
            values = torch.frombuffer(bytearray(data[at : at + values.nbytes]), dtype=dtype)
        host_staging.copy(out, values.as_strided(box.sizes, extent.strides))
