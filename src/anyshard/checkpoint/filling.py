"""Fills the ranks' tensors from a checkpoint.

A rank whose boxes lie together in the files reads them straight into its tensors. Where they are
interleaved with other ranks', as columns are in a file of rows, each would read everything. So the
ranks take slabs of such a tensor in turn, and the planner moves each slab to those who want it.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch

from anyshard.checkpoint import buffers
from anyshard.checkpoint.reading import Read, Reader, reads
from anyshard.comm.call import Call
from anyshard.errors import CheckpointError
from anyshard.formats.stored import Stored, StoredBox
from anyshard.geometry.box import Box
from anyshard.geometry.box_map import BoxMap
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import make_move, named_dtype
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.planner.schedule import ALIGNMENT, Move
from anyshard.rules import View
from anyshard.runtime import devices, memory
from anyshard.state.describe import Entry
from anyshard.tensor.local import as_local

PARTLY_WRITTEN = ". The targets may be partly written"

_BATCH_BYTES = 8 << 20  # that each rank reads between two exchanges
_BATCHES_PER_REPORT = 32
_MIN_SLAB_BYTES = 64 << 10


class Target(NamedTuple):
    """A tensor that some ranks fill. All ranks know them all, in one order."""

    entry: Entry
    view: View


class _Slab(NamedTuple):
    key: str
    source: StoredBox
    dtype: str
    box: Box
    reader: int
    start: int  # in the reader's buffer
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
            if key in targets and _is_blank(targets[key].entry.sharding, call.rank):
                blank.append(shards)
            else:
                planned[key] = list(reads(reader.stored, view, shards))
        for file in dict.fromkeys(read.extent.file for each in planned.values() for read in each):
            reader.open(file)
        may_share = targets if cap >= 4 * _MIN_SLAB_BYTES else {}
        return [k for k in planned if k in may_share and _is_wasteful(targets[k], planned[k])]

    wasteful = {key for keys, _ in call.step(plan) for key in keys}

    def read_alone() -> None:
        for part in (part for shards in blank for part in shards.parts):
            part.zero_()
        alone = [read for key, each in planned.items() if key not in wasteful for read in each]
        for read in sorted(alone, key=lambda read: read.extent[:2]):
            reader.run(read)

    call.step(read_alone, outcome=PARTLY_WRITTEN)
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

    for number, batch in enumerate(_batches(reader.stored, targets, size), 1):
        sources: list[Shards | None] = [None] * len(batch)
        for index, slab in enumerate(batch):
            if slab.reader == call.rank:
                out = buffers.typed(buffer, slab.start, slab.box.sizes, named_dtype(slab.dtype))
                sources[index] = as_local(out, "a slab").shards
                try:
                    reader.run(Read.of(slab.source, slab.dtype, slab.box, out))
                except CheckpointError as error:  # the others expect this rank in the exchange
                    failures.append(error)
        program = program_of(tuple(slab.move for slab in batch))
        program.run(call, sources, [own.get(slab.key) for slab in batch], cap // 2)
        if not number % _BATCHES_PER_REPORT:
            call.step(report, outcome=PARTLY_WRITTEN)
    call.step(report, outcome=PARTLY_WRITTEN)


def _is_blank(sharding: Sharding, rank: int) -> bool:
    """The first term of a partial sum gets the values, and the others zeros."""
    if not sharding.is_partial:
        return False
    place = zip(sharding.mesh.coordinate(rank) or (), sharding.placements, strict=False)
    return any(index and placement.is_partial("sum") for index, placement in place)


def _is_wasteful(target: Target, planned: list[Read]) -> bool:
    sharding, surplus = target.entry.sharding, sum(read.surplus for read in planned)
    if sharding.is_partial or (sharding.placements and not sharding.order):  # nothing to share
        return False
    return surplus > max(sum(read.nbytes for read in planned) // 4, _MIN_SLAB_BYTES // 4)


def _batches(stored: Stored, targets: Mapping[str, Target], size: int) -> Iterator[list[_Slab]]:
    """Slabs for the ranks to read at one time, each into a buffer of `size` bytes."""
    queues: dict[str, list[tuple[int, int]]] = {}  # for each mesh: bytes read so far, and by whom
    batch: list[_Slab] = []
    used: dict[int, int] = {}
    for key, (entry, view) in targets.items():
        mesh = entry.sharding.mesh
        if (queue := queues.get(mesh.digest)) is None:
            queue = queues[mesh.digest] = [(0, rank) for rank in sorted(mesh.ranks)]
        for name, link in view.links:
            source, dtype = stored.tensors[name], named_dtype(stored.tensors[name].dtype)
            even = max(-(-link.source.numel // mesh.size()), _MIN_SLAB_BYTES // source.itemsize)
            for part in source.boxes:
                shared = part.box.intersect(link.source)
                for box in shared.cut(min(even, size // source.itemsize)) if shared else ():
                    nbytes = -(-box.numel * source.itemsize // ALIGNMENT) * ALIGNMENT
                    load, reader = queue[0]
                    heapq.heapreplace(queue, (load + nbytes, reader))
                    if used.get(reader, 0) + nbytes > size:
                        yield batch
                        batch, used = [], {}
                    landing = link.to_target(box)
                    assert landing is not None
                    move = make_move(box.sizes, _on(reader), entry.sharding, dtype, entry.dtype)
                    into = entry.shape, BoxMap(Box.whole(box.sizes), landing, link.dims)
                    start, used[reader] = used.get(reader, 0), used.get(reader, 0) + nbytes
                    move = move._replace(into=into)
                    batch.append(_Slab(key, part, source.dtype, box, reader, start, move))
    if batch:
        yield batch


@lru_cache(maxsize=4096)
def _on(rank: int) -> Sharding:
    return Sharding.replicated([rank])
