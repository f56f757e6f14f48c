"""`GatheredParameters`: all that a unit has only while it is not sharded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.plan_entry import PlanEntry
from anyshard.fsdp.runner import Ticket
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.write_tracker import WriteTracker
from anyshard.fsdp.writes import WriteLog
from anyshard.runtime import tensor_private
from anyshard.runtime.tensor_private import get_data, version
from anyshard.tensor.base import ShardedBase, ShardWrites


class GatheredParameters:
    """A buffer, and what the shards were like when its gather began."""

    def __init__(self, plan: UnitPlan, buffer: UnitBuffer, shard_writes: ShardWrites) -> None:
        self.plan, self.buffer = plan, buffer
        self.ticket: Ticket | None = None  # of a gather in the background
        self.tracker: WriteTracker | None = None  # once the buffer has been filled
        self._shard_versions = _versions(plan.entries)
        self._shard_writes, self._writes_at_first = shard_writes, shard_writes.count
        self._trapped: list[PlanEntry] = []

    def watch_dtensor_shards(self) -> None:
        """Starts to detect writes to DTensor shards, for a buffer that outlives its pass.

        A ShardedTensor counts every write to it. We never see a DTensor's operators, and those on
        its `.data` or on lists leave no version behind, so a trap is set on its memory.
        """
        self._trapped = [e for e in self.plan.entries if not isinstance(e.parameter, ShardedBase)]
        for entry in self._trapped:
            tensor_private.set_write_trap(entry.part())

    def stop_watching(self) -> None:
        while self._trapped:
            tensor_private.remove_write_trap(self._trapped.pop().part())

    def is_up_to_date(self, heeds_any_write: bool) -> bool:
        """Whether the shards are unchanged since the gather.

        Version counters miss a write to a ShardedTensor's `.data`. With `heeds_any_write`, a write
        to any shard of the job therefore counts.
        """
        if heeds_any_write and self._shard_writes.count != self._writes_at_first:
            return False
        if not all(tensor_private.is_write_trap_set(entry.part()) for entry in self._trapped):
            return False
        return self._shard_versions == _versions(self.plan.entries)

    def write_to_shards(self, writes: Mapping[int, torch.Tensor], log: WriteLog) -> list[PlanEntry]:
        """Copies this rank's part of each written parameter to its shard.

        Returns the entries for which the buffer is no longer right.
        """
        assert self.tracker is not None
        outdated = []
        for index, values in writes.items():
            entry, in_buffer = self.plan.entries[index], self.buffer.tensors[index]
            log.keep(entry, values, _versions([entry]) != [self._shard_versions[index]])
            (self._shard_versions[index],) = _versions([entry])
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
            if in_buffer.shape == values.shape:
                get_data(in_buffer).copy_(values)
            (self._shard_versions[index],) = _versions([self.plan.entries[index]])


def _versions(entries: Sequence[PlanEntry]) -> list[tuple[int, int]]:
    """Each shard's counts of writes: by operators to it, and by moves to its local part."""
    return [(version(entry.parameter), version(entry.part())) for entry in entries]
