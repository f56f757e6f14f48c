"""`GatheredParameters`: all that a unit has only while it is not sharded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.extensions import Assembled
from anyshard.fsdp.plan_entry import PlanEntry
from anyshard.fsdp.runner import Ticket
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.write_tracker import WriteTracker
from anyshard.fsdp.writes import WriteLog
from anyshard.runtime import tensor_private
from anyshard.runtime.tensor_private import get_data
from anyshard.tensor.base import ShardedBase, ShardWrites
from anyshard.tensor.subclasses import plain_tensors


class GatheredParameters:
    """A buffer, and what the shards were like when its gather began."""

    def __init__(self, plan: UnitPlan, buffer: UnitBuffer, shard_writes: ShardWrites) -> None:
        self.plan, self.buffer = plan, buffer
        self.ticket: Ticket | None = None  # of a gather in the background
        self.tracker: WriteTracker | None = None  # once the buffer has been filled
        buffer.sources = plan.parts()
        self._shard_versions = _versions(plan.parameters, buffer.sources)
        self._shard_writes, self._writes_at_first = shard_writes, shard_writes.count
        self._assembled: Assembled | None = None
        self._trapped: list[torch.Tensor] = []
        self._are_all_trapped = False
        self._watched_parts: list[torch.Tensor] = []  # the shards' local tensors at that time

    def finish(self) -> None:
        """Waits for the gather on the current stream, and has extensions make their tensors."""
        self.buffer.wait()
        if self.plan.extensions is not None:
            self._assembled = self.plan.extensions.assemble(self.buffer)

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The unsharded tensor of each entry."""
        return self.buffer.tensors if self._assembled is None else self._assembled.tensors

    @property
    def derived(self) -> Sequence[tuple[int, torch.UntypedStorage]]:
        """The memory that extensions have allocated, each with the index of its entry."""
        return () if self._assembled is None else self._assembled.derived

    def watch_shards(self, also_sharded_tensors: bool = False) -> None:
        """Starts to detect writes to the shards, for a buffer that outlives its pass.

        A ShardedTensor counts its operators' writes. We never see a DTensor's operators, and those
        on its `.data` or on lists leave no version behind, so a trap is set on its memory.
        """
        if self._watched_parts:
            return
        self._watched_parts = self.plan.parts()
        for shard, part in zip(self.plan.parameters, self._watched_parts, strict=True):
            if also_sharded_tensors or not isinstance(shard, ShardedBase):
                self._trapped += plain_tensors(part)
        for tensor in self._trapped:
            tensor_private.set_write_trap(tensor)
        # Then versions would show nothing more.
        self._are_all_trapped = also_sharded_tensors and self._has_same_versions(
            self._watched_parts
        )

    def stop_watching(self) -> None:
        self._watched_parts, self._are_all_trapped = [], False
        while self._trapped:
            tensor_private.remove_write_trap(self._trapped.pop())

    def is_up_to_date(self, heeds_any_write: bool) -> bool:
        """Whether the shards are unchanged since the gather.

        Version counters miss a write to a ShardedTensor's `.data`. With `heeds_any_write`, a write
        to any shard of the job therefore counts.
        """
        if heeds_any_write and self._shard_writes.count != self._writes_at_first:
            return False
        if self._are_all_trapped and self.plan.has_parts(self._watched_parts):
            return tensor_private.are_write_traps_set(self._trapped)
        parts = self.plan.parts()
        for now, before in zip(parts, self._watched_parts, strict=False):
            if now is not before and now.numel():  # the program has replaced it
                return False
        are_untouched = tensor_private.are_write_traps_set(self._trapped)
        return are_untouched and self._has_same_versions(parts)

    def _has_same_versions(self, parts: Sequence[torch.Tensor]) -> bool:
        return self._shard_versions == _versions(self.plan.parameters, parts)

    def write_to_shards(self, writes: Mapping[int, torch.Tensor], log: WriteLog) -> list[PlanEntry]:
        """Copies this rank's part of each written parameter to its shard.

        Returns the entries for which the buffer is no longer right.
        """
        assert self.tracker is not None
        outdated = []
        for index, values in writes.items():
            entry, in_buffer = self.plan.entries[index], self.buffer.tensors[index]
            if self.plan.has_extension(index):
                log.problem = (
                    f"{entry.description} was written to in the form that its all-gather extension "
                    "gives it, which its shard cannot take. Call reshard(), and write to the shard"
                )
                outdated.append(entry)
                continue
            log.keep(entry, values, _version_of(entry) != self._shard_versions[index])
            self._shard_versions[index] = _version_of(entry)
            if values.is_set_to(in_buffer) and values.dtype == in_buffer.dtype:
                continue
            # The parameter was given other memory. The program may have kept the old, to put it
            # back.
            if values.shape == in_buffer.shape and not self.tracker.is_aliased(index):
                get_data(in_buffer).copy_(values)
            else:
                outdated.append(entry)
        return outdated

    def follow_ties(self, writes: Mapping[int, torch.Tensor]) -> None:
        """Copies into this buffer the values that another unit has written to tied shards."""
        for index, values in writes.items():
            in_buffer = self.buffer.tensors[index]
            if in_buffer.shape == values.shape and not self.plan.has_extension(index):
                get_data(in_buffer).copy_(values)
            self._shard_versions[index] = _version_of(self.plan.entries[index])


def _versions(
    shards: Sequence[torch.Tensor], parts: Sequence[torch.Tensor]
) -> list[tuple[int, int]]:
    """Each shard's counts of writes: by operators to it, and by moves to its local part."""
    return list(zip(tensor_private.versions(shards), tensor_private.versions(parts), strict=True))


def _version_of(entry: PlanEntry) -> tuple[int, int]:
    return _versions([entry.parameter], [entry.part()])[0]
