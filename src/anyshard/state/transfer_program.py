"""`TransferProgram`: the moves and computations that fill some live targets from live sources.

Boxes that rules only rearrange go straight to their place. What rules compute is worked out by the
ranks that hold its source, a slab at a time:

    sources --gather--> whole blocks on each worker --compute--> results --deliver--> targets

So blocks may straddle shards, and only results reach the targets' ranks. A block that is too large
for one worker is gathered twice: first to find its largest magnitude.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from anyshard.comm.call import Call
from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.box_map import BoxMap
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Shard
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import named_dtype
from anyshard.move.executors.delta import Deltas
from anyshard.move.program import PARTLY_WRITTEN, Program, Traffic, accelerator_of
from anyshard.move.shards import Shards
from anyshard.planner.schedule import ALIGNMENT
from anyshard.rules import View
from anyshard.rules.transforms import (
    Transform,
    Transforms,
    divided,
    is_scales,
    real_sources,
    transform_key,
)
from anyshard.runtime import devices
from anyshard.state.describe import GlobalTensor
from anyshard.state.match import Pair, Tensors, pair_up
from anyshard.state.transforms import blocks_under, cell_limit, compute, peak_of
from anyshard.state.walk import name_key

Local = Mapping[str, Shards]
Peaks = dict[tuple[str, Shape], float]  # by a transform's key and a block's index

_FEWEST_ELEMENTS = 1 << 16  # that are worth a worker of their own


class RunOptions(NamedTuple):
    """Settings for one run of a `TransferProgram`."""

    device: torch.device | None = None  # to send through, as for `Program.run`
    deltas: Deltas | None = None  # with which to deliver only what the targets lack
    on_sending: Callable[[Sequence[Pair], Local], None] | None = None  # sees all that is delivered
    delivers: bool = True
    may_be_small: bool = False  # as for `Program.run`


class _Delivery:
    def __init__(self, views: Mapping[str, View], have: Tensors, want: Tensors, cap: int) -> None:
        self.pairs, self._cap = pair_up(views, have, want), cap
        self.sources = [pair.source for pair in self.pairs]
        self._targets = [pair.target for pair in self.pairs]
        self._program = Program([pair.move for pair in self.pairs])

    def run(self, call: Call, sources: Local, targets: Local, way: RunOptions) -> Traffic:
        traffic = Traffic(0, 0)
        if way.delivers:
            reading, writing = map(sources.get, self.sources), map(targets.get, self._targets)
            traffic = self._program.run(
                call,
                list(reading),
                list(writing),
                self._cap,
                way.device,
                deltas=way.deltas,
                may_be_small=way.may_be_small,
            )
        if way.on_sending is not None:
            way.on_sending(self.pairs, sources)
        return traffic


class _CellRow:
    """Adjacent cells. Tensors of one shape share the object, so planning is quick at any scale."""

    def __init__(self, form: Transform, cells: list[Box]) -> None:
        self.cells = cells
        self.input_cuts = list(map(_cut_of, zip(*map(form.input_boxes, cells), strict=True)))
        self.values_cut, self.scales_cut = _cut_of(cells), _cut_of([*map(form.blocks_of, cells)])


_Cut = tuple[int | None, Shape]  # the dim along which workers share a box, if any, and their sizes


def _cut_of(cells: Sequence[Box]) -> _Cut:
    dim = _row_dim(*cells[:2]) if len(cells) > 1 else None
    return dim, () if dim is None else tuple(cell.sizes[dim] for cell in cells)


class _Slab(NamedTuple):
    """Cells of a transform that lie in a row, each with a worker of its own."""

    key: str
    transform: Transform
    row: _CellRow
    workers: tuple[int, ...]

    @property
    def cells(self) -> list[Box]:
        return self.row.cells

    @property
    def box(self) -> Box:
        first, last = self.cells[0], self.cells[-1]
        return Box(first.offsets, Box(last.ends, last.sizes).relative_to(first).offsets)

    @property
    def needs_peak(self) -> bool:
        return self.transform.needs_peak(self.cells[0])

    @property
    def block(self) -> tuple[str, Shape]:
        return self.key, self.transform.blocks_of(self.cells[0]).offsets

    def tensor(self, name: str, dtype: str, shape: Shape, cut: _Cut) -> GlobalTensor:
        """One of the inputs or results, as the workers hold it."""
        sharding = _shared_out(self.workers, *cut)
        return GlobalTensor((name,), name, shape, named_dtype(dtype), sharding)

    def result(self, name: str, of_scales: bool) -> GlobalTensor:
        transform = self.transform
        if of_scales:
            shape = transform.blocks_of(self.box).sizes
            return self.tensor(name, transform.scale_dtype, shape, self.row.scales_cut)
        return self.tensor(name, transform.dtype or "", self.box.sizes, self.row.values_cut)

    @property
    def nbytes(self) -> int:
        """What the inputs and the values take on its first worker, which has the most."""
        transform, cell = self.transform, self.cells[0]
        boxes = [cell, *transform.input_boxes(cell)]
        sized = zip(boxes, (transform.dtype or "", *transform.input_dtypes), strict=False)
        return sum(box.numel * named_dtype(dtype).itemsize for box, dtype in sized)


@lru_cache(maxsize=4096)
def _shared_out(ranks: tuple[int, ...], dim: int | None, sizes: Shape) -> Sharding:
    if dim is None:
        return Sharding.replicated(ranks)
    return Sharding(Mesh(list(ranks)), [Shard(dim, sizes=sizes)])


def _row_dim(first: Box, second: Box) -> int | None:
    """The dim along which `second` follows `first`, such that the two make a box."""
    for dim, end in enumerate(first.ends):
        if first.with_range(dim, end, second.ends[dim]) == second:
            return dim
    return None


_Uses = dict[str, list[tuple[str, str, BoxMap]]]  # by transform: the target, the result, the boxes


class _ComputeBatch:
    """Slabs whose inputs and results the workers hold at one time."""

    def __init__(
        self, slabs: list[_Slab], uses: _Uses, have: Tensors, want: Tensors, plan: _ComputeSettings
    ) -> None:
        self.slabs = slabs
        self._inputs: dict[str, GlobalTensor] = {}
        self._results: dict[str, GlobalTensor] = {}
        windows: dict[str, View] = {}
        boxes: dict[str, list[tuple[str, BoxMap]]] = {}
        for number, slab in enumerate(slabs):
            transform = slab.transform
            for index, window in enumerate(transform.windows(slab.box)):
                windows[name := f"{number} {index}"] = window
                dtype, cut = transform.input_dtypes[index], slab.row.input_cuts[index]
                self._inputs[name] = slab.tensor(name, dtype, window.shape, cut)
            cell = slab.box
            for target, result, whole_map in uses[slab.key]:
                if (box_map := transform.clip(cell, result, whole_map)) is None:
                    continue
                if (name := f"{number} {int(is_scales(result))}") not in self._results:
                    self._results[name] = slab.result(name, is_scales(result))
                boxes.setdefault(target, []).append((name, box_map))
        self._gathering = TransferProgram(windows, have, self._inputs, plan.transforms, plan.half)
        views = {key: View(want[key].shape, tuple(each)) for key, each in boxes.items()}
        self.delivery = _Delivery(views, self._results, want, plan.half)

    def gather(
        self, call: Call, sources: Local, way: RunOptions, run: _ComputeState
    ) -> dict[str, Shards]:
        inputs = {
            name: Shards.empty(
                partition(t.sharding, t.shape).holding(call.rank), t.dtype, run.place
            )
            for name, t in self._inputs.items()
            if call.rank in t.sharding.mesh
        }
        gathered = self._gathering.run(call, sources, inputs, RunOptions(way.device), run.peaks)
        run.gathered += gathered
        return inputs

    def own_peaks(self, inputs: Local) -> list[tuple[tuple[str, Shape], float]]:
        return [
            (slab.block, peak_of(inputs[f"{number} 0"].parts[0]))
            for number, slab in enumerate(self.slabs)
            if slab.needs_peak and f"{number} 0" in inputs
        ]

    def compute(
        self, rank: int, inputs: dict[str, Shards], run: _ComputeState
    ) -> dict[str, Shards]:
        results, cells = {}, []
        for number, slab in enumerate(self.slabs):
            names = [f"{number} 0", f"{number} 1"]
            if rank not in slab.workers or not any(name in self._results for name in names):
                continue
            count = len(slab.row.input_cuts)
            own = [inputs.pop(f"{number} {index}").parts[0] for index in range(count)]
            sizes = slab.cells[slab.workers.index(rank)].sizes
            peak = run.peaks[slab.block] if slab.needs_peak else None
            cell = compute(slab.transform, sizes, own, run.place, peak)
            cells.append((cell, slab.transform))
            for name, part in zip(names, cell, strict=True):
                if (t := self._results.get(name)) is not None and part is not None:
                    results[name] = Shards([part], partition(t.sharding, t.shape).holding(rank))
        for cell, transform in cells:  # last, so that the host doesn't wait between the launches
            cell.check(transform)
        return results


class _ComputeSettings(NamedTuple):
    transforms: Transforms
    cap: int

    @property
    def half(self) -> int:
        return max(self.cap // 2, 4 * ALIGNMENT)


class _ComputeState:
    def __init__(self, place: torch.device, peaks: Peaks) -> None:
        self.place, self.peaks = place, peaks
        self.gathered: list[Traffic] = []


class TransferProgram:
    """Fills each key of `views`, a tensor of `want`, from `have`. All ranks make the same one."""

    def __init__(
        self,
        views: Mapping[str, View],
        have: Tensors,
        want: Tensors,
        transforms: Transforms,
        cap: int,
    ) -> None:
        uses: _Uses = {}
        plain = dict(views)
        if transforms:
            for key, view in views.items():
                plain[key], computed = divided(view)
                for result, box_map in computed.box_maps:
                    if want[key].sharding.is_partial:
                        raise InvalidValueError(
                            f"rules compute {name_key(key)}, so it can't be partial"
                        )
                    if box_map.source.numel:
                        uses.setdefault(transform_key(result), []).append((key, result, box_map))
        plan = _ComputeSettings(transforms, cap)
        self._direct = _Delivery(plain, have, want, cap)
        batches = _in_batches(_slabs(uses, have, plan), cap // 4)
        self._steps = [_ComputeBatch(slabs, uses, have, want, plan) for slabs in batches]
        self.sources = self._direct.sources
        if uses:
            computed_from = (s for view in views.values() for s in real_sources(view, transforms))
            self.sources = list(dict.fromkeys(computed_from))

    def run(
        self,
        call: Call,
        sources: Local,
        targets: Local,
        way: RunOptions,
        peaks: Peaks | None = None,
    ) -> list[Traffic]:
        """Returns what went to the targets, and then any traffic among the workers. Collective.

        Runs that read the same sources may share `peaks`, which starts empty.
        """
        if not self._steps:
            return [self._direct.run(call, sources, targets, way)]
        place = way.device or accelerator_of(sources.values()) or devices.CPU
        run, delivered = _ComputeState(place, {} if peaks is None else peaks), []
        with torch.inference_mode():
            self._find_peaks(call, sources, way, run)
            for step in self._steps:
                inputs = step.gather(call, sources, way, run)
                with call.refusing(f". {PARTLY_WRITTEN}"):
                    results = step.compute(call.rank, inputs, run)
                call.gather(None)
                delivered.append(step.delivery.run(call, results, targets, way))
                del inputs, results
        delivered.append(self._direct.run(call, sources, targets, way))
        return [Traffic.total(delivered), *run.gathered]

    def _find_peaks(self, call: Call, sources: Local, way: RunOptions, run: _ComputeState) -> None:
        steps = [
            step
            for step in self._steps
            if any(slab.needs_peak and slab.block not in run.peaks for slab in step.slabs)
        ]
        own: Peaks = {}
        for step in steps:
            for block, peak in step.own_peaks(step.gather(call, sources, way, run)):
                own[block] = max(peak, own.get(block, 0))
        kind = list[tuple[tuple[str, Shape], float]]
        if steps:
            for found, _ in call.gather(list(own.items()), kind):
                for block, peak in found:
                    run.peaks[block] = max(peak, run.peaks.get(block, 0))


def _slabs(uses: _Uses, have: Tensors, plan: _ComputeSettings) -> Iterator[_Slab]:
    """Cuts the used part of each transform into slabs. Small slabs go to the workers in turn."""
    turn, rows = 0, dict[Hashable, list[_CellRow]]()
    for key, used in uses.items():
        transform = plan.transforms[key]
        source = next(real_sources(transform.inputs[0], plan.transforms), next(iter(have)))
        ranks = have[source].sharding.mesh.ranks
        blocks = _hull([blocks_under(plan.transforms, result, m.source) for _, result, m in used])
        elements = transform.elements_of(blocks)
        row = math.prod(transform.block[:1]) * math.prod(elements.sizes[1:])
        share = -(-elements.numel // (len(ranks) * row)) * row
        limit = min(max(share, _FEWEST_ELEMENTS, math.prod(transform.block)), cell_limit(plan.cap))
        if transform.kind == "lora":
            limit = _lora_limit(transform, limit)
        shapes = tuple(view.shape for view in transform.inputs)
        alike = transform.kind, transform.shape, shapes, transform.block, blocks, len(ranks)
        if alike not in rows:
            cut = _in_rows(transform, transform.cells(blocks, limit), len(ranks))
            rows[alike] = [_CellRow(transform, cells) for cells in cut]
        for each in rows[alike]:
            count = len(each.cells)
            first, turn = turn % (len(ranks) - count + 1), turn + count
            yield _Slab(key, transform, each, tuple(ranks[first : first + count]))


def _lora_limit(transform: Transform, limit: int) -> int:
    """The most elements in a cell whose factors are no larger than `limit` either.

    A cell of DoRA's has whole rows, however long.
    """
    if limit < transform.lora_rank * transform.shape[-1]:
        limit //= transform.lora_rank
    return max(limit, math.prod(transform.block))


def _hull(boxes: Sequence[Box]) -> Box:
    starts = tuple(map(min, zip(*(box.offsets for box in boxes), strict=True)))
    ends = map(max, zip(*(box.ends for box in boxes), strict=True))
    return Box(starts, tuple(end - start for start, end in zip(starts, ends, strict=True)))


def _in_rows(transform: Transform, cells: Iterable[Box], most: int) -> Iterator[list[Box]]:
    """Cells that follow each other along one dim: whole blocks, or parts of the same one."""

    def home(cell: Box) -> Box | None:
        return transform.blocks_of(cell) if transform.is_part_of_a_block(cell) else None

    for _, alike in itertools.groupby(cells, home):
        row: list[Box] = []
        for cell in alike:
            dim = _row_dim(row[-1], cell) if 0 < len(row) < most else None
            if row and (dim is None or (len(row) > 1 and dim != _row_dim(*row[:2]))):
                yield row
                row = []
            row.append(cell)
        yield row


def _in_batches(slabs: Iterable[_Slab], limit: int) -> Iterator[list[_Slab]]:
    """Slabs whose inputs and results take at most `limit` bytes on any worker."""
    batch: list[_Slab] = []
    used: Counter[int] = Counter()
    for slab in slabs:
        nbytes = slab.nbytes
        if batch and max(map(used.__getitem__, slab.workers)) + nbytes > limit:
            yield batch
            batch, used = [], Counter()
        batch.append(slab)
        used.update(dict.fromkeys(slab.workers, nbytes))
    if batch:
        yield batch
