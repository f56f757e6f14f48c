"""Brings the bytes of an export's files to their writers.

Each file has one writer, and the ranks take files in turn. A writer receives its file's tensors
window by window, so it never holds more of them than the cap allows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from anyshard.comm.call import Call
from anyshard.formats import safetensors
from anyshard.formats.safetensors import Item
from anyshard.formats.stored import DTYPES
from anyshard.geometry.box import Box
from anyshard.geometry.sharding import Sharding
from anyshard.integrations.huggingface.conversions import Converted
from anyshard.move import host_staging
from anyshard.move.dtypes import named_dtype
from anyshard.planner.batches import batches
from anyshard.planner.schedule import ALIGNMENT
from anyshard.progress import Advance
from anyshard.rules import View
from anyshard.rules.transforms import Transforms
from anyshard.runtime import devices, memory
from anyshard.state.describe import GlobalTensor, LocalState
from anyshard.state.transfer_program import Peaks, RunOptions, TransferProgram
from anyshard.tensor.local import as_local

_WINDOW_BYTES = 32 << 20


class ExportFile(NamedTuple):
    """A safetensors file to write."""

    path: str
    header: bytes
    items: list[Item]


class _ItemWindow(NamedTuple):
    item: Item
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.numel * DTYPES[self.item.dtype][0]


class ExportStream:
    """Moves an export's tensors to the ranks that write their files."""

    def __init__(
        self,
        call: Call,
        local: LocalState,
        entries: Mapping[str, GlobalTensor],
        converted: Converted,
        transforms: Transforms,
        cap: int,
    ) -> None:
        self._call, self._cap, self._transforms = call, cap, transforms
        self._peaks: Peaks = {}
        self._shards, self._entries, self._views = local.shards, entries, converted.views
        self._computed = {key: each for each in converted.computations for key in each.outputs}
        self._size = min(cap // 4 - cap // 4 % ALIGNMENT, _WINDOW_BYTES)
        self._buffer = memory.empty((self._size,), torch.uint8, devices.CPU)

    def write(self, files: Sequence[ExportFile], advance: Advance) -> None:
        """Writes the files. Collective."""
        ranks = self._call.ranks
        for first in range(0, len(files), len(ranks)):
            self._write_turn(dict(zip(ranks, files[first:], strict=False)), advance)

    def _write_turn(self, files: Mapping[int, ExportFile], advance: Advance) -> None:
        call, writers = self._call, list[safetensors.Writer]()

        def start() -> None:
            if call.rank in files:
                file = safetensors.writing(*files[call.rank], self._cap // 2)
                writers.append(stack.enter_context(file))

        def append(
            turn: Mapping[int, list[_ItemWindow]], received: dict[str, torch.Tensor]
        ) -> None:
            if batch := turn.get(call.rank):
                writers[0].write(self._bytes_of(batch, received))
            advance(sum(part.nbytes for batch in turn.values() for part in batch))

        with ExitStack() as stack:
            call.step(start)
            queues = [self._batches(file.items) for file in files.values()]
            for some in itertools.zip_longest(*queues, fillvalue=[]):
                turn = dict(zip(files, some, strict=True))
                call.step(partial(append, turn, self._receive(turn)))
            call.step(stack.close)

    def _batches(self, items: list[Item]) -> Iterator[list[_ItemWindow]]:
        """Cuts a file into batches. A tensor that a converter computes is a batch by itself."""
        parts = (
            _ItemWindow(item, box)
            for item in items  # widest first, and so aligned
            if item.nbytes
            for box in Box.whole(item.shape).cut(
                item.nbytes if item.name in self._computed else self._size // DTYPES[item.dtype][0]
            )
        )
        return batches(
            parts, lambda p: self._size if p.item.name in self._computed else p.nbytes, self._size
        )

    def _receive(self, turn: Mapping[int, list[_ItemWindow]]) -> dict[str, torch.Tensor]:
        """Moves a batch into each writer's buffer. Returns what this rank's computation needs."""
        want: dict[str, GlobalTensor] = {}
        views, targets, used, inputs = {}, {}, 0, {}

        def send(view: View, dtype: torch.dtype, writer: int, out: torch.Tensor | None) -> None:
            views[key := str(len(want))] = view
            want[key] = GlobalTensor((key,), key, view.shape, dtype, Sharding.replicated([writer]))
            if out is not None:
                targets[key] = as_local(out, key).shards

        for writer, batch in turn.items():
            is_own = writer == self._call.rank
            for item, box in batch:
                if (computation := self._computed.get(item.name)) is not None:
                    for key, (view, dtype) in computation.inputs.items():
                        if is_own:
                            inputs[key] = memory.empty(view.shape, dtype, devices.CPU)
                        send(view, dtype, writer, inputs[key] if is_own else None)
                    continue
                dtype, out = named_dtype(item.dtype), None
                if is_own:
                    used += (out := host_staging.typed(self._buffer, used, box.sizes, dtype)).nbytes
                send(self._views[item.name].window(box), dtype, writer, out)
        cap = max(self._cap // 4, 4 * ALIGNMENT)
        transfer = TransferProgram(views, self._entries, want, self._transforms, cap)
        transfer.run(self._call, self._shards, targets, RunOptions(), self._peaks)
        return inputs

    def _bytes_of(self, batch: list[_ItemWindow], inputs: Mapping[str, torch.Tensor]) -> memoryview:
        name, dtype, _ = batch[0].item
        if (computation := self._computed.get(name)) is None:
            return memory.bytes_of(self._buffer[: sum(part.nbytes for part in batch)])
        return memory.bytes_of(computation.run(inputs)[name].to(named_dtype(dtype)).contiguous())
