"""`Unit`: the parameters that one `fully_shard` call took, which are gathered together.

A *shard* is a parameter at rest: a ShardedTensor or a DTensor, which the optimizer updates. An
*unsharded parameter* is a whole copy of one, on the unit's *buffer*, which exists only while the
unit is in use. To *bind* is to register the unsharded parameters on the modules, in place of the
shards.

                start_unshard             unshard              bind
        SHARDED ------------> GATHERING ----------> GATHERED <--------> BOUND
           ^                                                  unbind
           +------------------------- reshard, from any state

Resharding only drops references, so memory that the program still refers to stays valid.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import nn

from anyshard.comm import abort_state
from anyshard.comm.group_state import TrainingProgress
from anyshard.errors import InvalidValueError, MismatchError
from anyshard.fsdp import binding
from anyshard.fsdp.coordinator import current_coordinator
from anyshard.fsdp.gathered import GatheredParameters
from anyshard.fsdp.managed_modules import ManagedModules
from anyshard.fsdp.optimizer_steps import watch_optimizer_steps
from anyshard.fsdp.parameters import layout_in_unit, offload_shards
from anyshard.fsdp.pending_gradients import PendingGrads
from anyshard.fsdp.policies import UnitOptions
from anyshard.fsdp.replay import RecordedOrders
from anyshard.fsdp.shared_memory import FormerMemory
from anyshard.fsdp.slots import ParamSlot
from anyshard.fsdp.spans import Activity
from anyshard.fsdp.unit_moves import PostForwardShard
from anyshard.fsdp.unit_plan import UnitPlan
from anyshard.fsdp.unit_tree import TreeNode
from anyshard.fsdp.weak_link import NO_LINK, WeakLink
from anyshard.fsdp.write_tracker import WriteTracker
from anyshard.tensor.local import is_sharded


class ShardState(enum.Enum):
    """Where a unit's parameters are. The module's docstring has the transitions."""

    SHARDED = enum.auto()  # there is no buffer. A unit with no parameters is always in this state
    GATHERING = enum.auto()  # the buffer is being filled, and must not be read yet
    GATHERED = enum.auto()  # the buffer has the whole values, but the modules hold the shards
    BOUND = enum.auto()  # the modules hold unsharded parameters


class KeptBy(enum.Enum):
    """Who wants the buffer to outlast the present forward or backward."""

    NOBODY = enum.auto()
    USER = enum.auto()  # by `unshard()`, or `set_reshard_after_backward(False)`
    FORWARD = enum.auto()  # one without gradients, for the next, as when decoding token by token
    PIPELINE = enum.auto()  # a pipeline's schedule, until it reshards. See `binding.Leaves`


@dataclass
class UnitSettings:
    """What the methods of `FSDPModule` may change at any time, with no need for a new plan."""

    reshard_after_forward: bool | int | None
    reshard_after_backward: bool = True
    unshards_in_backward: bool = True  # if not, only when autograd reads a saved parameter
    syncs_gradients: bool = True
    all_reduces: bool = True  # if not, gradients are only reduce-scattered. See `scattered.py`
    reduces_unused: bool = False  # so parameters that got no gradient get zeros
    forward_prefetch: list[WeakLink[Unit]] = field(default_factory=list)
    backward_prefetch: list[WeakLink[Unit]] = field(default_factory=list)


@dataclass(eq=False, repr=False, kw_only=True)
class Unit(TreeNode):
    """One group of parameters that is gathered, resharded and reduced together.

    The dataclass fields describe the unit. A deep copy keeps only those, and starts out sharded.
    """

    modules: Sequence[nn.Module]
    slots: Sequence[ParamSlot]
    options: UnitOptions
    settings: UnitSettings
    managed: ManagedModules | None = None  # only the first unit of a chain has them
    ignored: Sequence[nn.Parameter] = ()
    former_memory: Sequence[FormerMemory] = ()

    def __post_init__(self) -> None:
        self.ranks = tuple(sorted(self.options.mesh.ranks))
        self.coordinator, self.link = current_coordinator(), WeakLink(self)
        self.number = self.coordinator.enroll(self)
        self.plan = UnitPlan([], self.options._replace(), self.title)  # `refresh` replaces it
        self.pending_grads = PendingGrads(self.plan)
        self._held_during: TrainingProgress | None = None
        self.recorded_orders = RecordedOrders()
        self.has_left_units = False  # whether its last forward as the outermost kept some gathered
        watch_optimizer_steps(self, self.coordinator.job)
        abort_state.flag.sharded_modules.update(self.modules)

        # Only the transitions below change these.
        self._state, self._kept_by = ShardState.SHARDED, KeptBy.NOBODY
        self._gathered: GatheredParameters | None = None
        self.post_forward_shard: PostForwardShard | None = None
        self.receiver: binding.Receiver = lambda plan, gradients: {}  # of the latest `bind`
        self.depth = 0  # how many calls of its modules are running
        self.in_backward = False  # a backward has reached it, and it has been unsharded ever since
        self._uncalled: set[int] = set()  # the ids of its modules that this forward has yet to call
        self._leaves: binding.Leaves | None = None
        self._bound: Sequence[torch.Tensor] = ()  # what the modules hold, in the state BOUND

        # For finding writes to unsharded parameters.
        self.writes_without_sign = False  # whether it has had one that only checksums showed
        self._checksummed_forwards: set[Hashable] = set()  # by their kinds
        self._old_trackers: list[WriteTracker] = []  # of parameters that the program still holds

        # Its neighbours in the last forward, which say what to prefetch.
        self.next_in_backward: WeakLink[Unit] = NO_LINK
        self.next_in_forward: WeakLink[Unit] = NO_LINK

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def state(self) -> ShardState:
        return self._state

    @property
    def kept_by(self) -> KeptBy:
        return self._kept_by

    @property
    def is_sharded(self) -> bool:
        return self._state is ShardState.SHARDED

    @property
    def gathered(self) -> GatheredParameters | None:
        return self._gathered

    @property
    def defers_all_reduce(self) -> bool:
        """Whether a backward only reduce-scatters the gradients, for a later one to finish."""
        if self.settings.all_reduces or not self.settings.syncs_gradients:
            return False
        return any(0 in self.plan.entries[index].replicated_axes for index in self.plan.replicated)

    @property
    def holds_back(self) -> bool:
        """Whether it is set to keep gradients for a later backward."""
        if self.settings.syncs_gradients and not self.defers_all_reduce:
            return False
        return any(shard.requires_grad for shard in self.plan.parameters)

    @property
    def tracker(self) -> WriteTracker | None:
        """The tracker of writes to the unsharded parameters, or None until they are gathered."""
        return None if self._gathered is None else self._gathered.tracker

    @property
    def neighbours(self) -> int:
        """Among how many ranks it stays sharded after a forward, or 0 if that is not a number."""
        policy = self.settings.reshard_after_forward
        return policy if type(policy) is int else 0

    def is_between_passes(self) -> bool:
        return self.coordinator.is_between_passes()

    def rename(self, name: str) -> None:
        super().rename(name)
        self.plan.rename(self.title)

    def replay_key(self) -> Hashable:
        """The settings and live state that decide which steps a pass requests for this unit.

        A pass can replay an earlier one only if every unit's key is as it was then.
        """
        kept = self.post_forward_shard
        state = self.is_sharded, kept and kept.count, bool(self.pending_grads)
        return self.plan.digest, self.settings.syncs_gradients, self.settings.all_reduces, state

    # The transitions between states.

    def start_unshard(self) -> None:
        """From SHARDED to GATHERING. In any other state it does nothing. Collective."""
        if self._state is ShardState.SHARDED and self.slots:
            with self.coordinator.span(Activity.PREFETCH, self):
                self._start_gather(in_background=True)

    def _start_gather(self, in_background: bool) -> None:
        if not self.plan.entries:  # as in a copy
            self.refresh()
        coordinator = self.coordinator
        try:
            buffer = self.plan.allocate(coordinator.spares)
            kept, self.post_forward_shard = self.post_forward_shard, None
            gathered = GatheredParameters(self.plan, buffer, coordinator.shard_writes)
            self._gathered, self._state = gathered, ShardState.GATHERING
            coordinator.gathered[id(buffer.storage)] = self.link
            gathered.ticket = coordinator.gather(self, buffer, kept, in_background)
        except BaseException:
            self.reshard()
            raise

    def unshard(self) -> None:
        """From SHARDED or GATHERING to GATHERED. Collective."""
        if self._state is ShardState.GATHERING:
            with self.coordinator.span(Activity.WAIT_FOR_PREFETCH, self):
                self._finish_gather()
        elif self._state is ShardState.SHARDED and self.slots:
            with self.coordinator.span(Activity.GATHER, self):
                self._start_gather(in_background=False)
                self._finish_gather()

    def _finish_gather(self) -> None:
        gathered = self._gathered
        assert gathered is not None
        try:
            self.coordinator.wait(gathered.ticket)
            gathered.finish()
            for _, storage in gathered.derived:
                self.coordinator.gathered[id(storage)] = self.link
            gathered.tracker = WriteTracker(self, gathered.buffer)
            self._state = ShardState.GATHERED
        except BaseException:
            self.reshard()
            raise

    def bind(self, receiver: binding.Receiver) -> None:
        """From GATHERED or BOUND to BOUND. The new parameters' gradients will go to `receiver`."""
        if (gathered := self._gathered) is None or gathered.tracker is None:
            return
        plan, tensors, tracker = self.plan, gathered.tensors, gathered.tracker
        self.receiver, are_leaves = receiver, self._kept_by is KeptBy.PIPELINE
        if are_leaves:
            if self._leaves is None or self._leaves.plan is not plan:
                self._leaves = binding.Leaves(plan, tensors)
            parameters = self._leaves.fill(tensors)
        else:
            parameters = binding.bind(plan, range(len(plan.entries)), tensors, receiver)
        self._state, self._bound = ShardState.BOUND, parameters
        tracker.add(plan, parameters, are_leaves)
        key = id(self)
        for slot, index in plan.entry_of_slots:
            slot.register_unsharded(key, parameters[index])

    def unbind(self) -> None:
        """From BOUND to GATHERED. What the program has written goes to the shards first."""
        self.flush_writes()
        self._register_shards()

    def reshard(self, neighbours: int = 0, recycle: bool = False) -> None:
        """From any state to SHARDED. What the program has written goes to the shards first.

        Args:
            neighbours: keeps this rank's share of the buffer among that many ranks.
            recycle: offers the memory to the next gather. Only a forward or a backward may do so,
                since those free the spare memory at their end.
        """
        self.flush_writes()
        if self._gathered is not None:
            buffer = self._gathered.buffer
            if neighbours:
                self.post_forward_shard = PostForwardShard(self.plan.options, buffer, neighbours)
            if recycle:
                self.coordinator.spares.offer(buffer)
        self._drop_buffer()
        self._uncalled.clear()

    def _register_shards(self) -> None:
        if self._state is ShardState.BOUND:
            self.collect_leaf_gradients()
            for slot in self.slots:
                slot.unregister_unsharded(id(self))
            # Only now, so that it is done again if Ctrl-C cuts it short.
            self._state, self._bound = ShardState.GATHERED, ()

    def _drop_buffer(self) -> None:
        if (gathered := self._gathered) is not None:
            self._register_shards()
            self.coordinator.gathered.pop(id(gathered.buffer.storage), None)
            for _, storage in gathered.derived:
                self.coordinator.gathered.pop(id(storage), None)
            gathered.stop_watching()
            gathered.buffer.discard()
            if self._leaves is not None:
                self._leaves.fill(None)
            if gathered.tracker is not None and gathered.tracker.release_buffer():
                self._old_trackers.append(gathered.tracker)
        self._gathered, self._state, self.in_backward = None, ShardState.SHARDED, False
        if self._kept_by is not KeptBy.PIPELINE:
            self._kept_by = KeptBy.NOBODY

    def keep_for_user(self) -> None:
        """Keeps the gathered buffer for the next forward, until the unit is resharded."""
        if self._kept_by is not KeptBy.PIPELINE and not self.is_sharded:
            self._kept_by = KeptBy.USER

    def keep_for_next_forward(self) -> None:
        """After a forward without gradients: keeps the buffer for as long as the shards stay."""
        if self._gathered is not None and self._kept_by is KeptBy.NOBODY:
            self._kept_by = KeptBy.FORWARD
            self._gathered.watch_shards(also_sharded_tensors=True)

    @property
    def is_bound_for_inference(self) -> bool:
        """Whether the last forward's unsharded parameters will do for the running one too."""
        is_left_bound = self._kept_by is KeptBy.FORWARD and self._state is ShardState.BOUND
        return is_left_bound and not torch.is_grad_enabled()

    def watch_shards(self) -> None:
        """Starts to detect writes to the shards, while the unit stays unsharded between passes."""
        is_filled = self._state in (ShardState.GATHERED, ShardState.BOUND)
        if self._gathered is not None and is_filled and self._kept_by is not KeptBy.PIPELINE:
            self._gathered.watch_shards()

    def keep_for_pipeline(self) -> None:
        self._kept_by = KeptBy.PIPELINE

    def reshard_and_stop_keeping(self, recycle: bool = False) -> None:
        """As `reshard`, and also ends a pipeline's hold on the unit."""
        self.reshard(recycle=recycle)
        self._kept_by = KeptBy.NOBODY

    # The transitions within a pass.

    def is_first_call(self, module: object) -> bool:
        """Whether a call of `module` begins a use of the unit, which may have several modules."""
        return not self.depth and id(module) not in self._uncalled

    def enter_call(self, module: object) -> None:
        if self.is_first_call(module):
            self._uncalled = set(map(id, self.modules))
        self._uncalled.discard(id(module))
        self.depth += 1

    def leave_call(self) -> None:
        self.depth -= 1

    @property
    def awaits_calls(self) -> bool:
        """Whether this forward has yet to call some of the unit's modules."""
        return bool(self._uncalled)

    def leave_forward(self) -> None:
        self._uncalled.clear()

    def enter_backward(self) -> None:
        self.in_backward = True

    def leave_backward(self) -> None:
        self.in_backward = False
        self.collect_leaf_gradients()

    def drop_post_forward_shard(self) -> None:
        self.post_forward_shard = None

    def show_held_back(self) -> None:
        self.pending_grads.show(self.holds_back)
        if self.pending_grads.is_shown:
            self._held_during = self.coordinator.job.group(self.ranks).progress

    def take_restart(self) -> bool:
        """Whether the program has cleared held-back gradients since the last call.

        Those from before a barrier that ended a failure don't count.
        """
        was_cleared, self.pending_grads.was_cleared = self.pending_grads.was_cleared, False
        return was_cleared and self._held_during is self.coordinator.job.group(self.ranks).progress

    def collect_leaf_gradients(self) -> None:
        """Takes the gradients that a pipeline's backwards have left on the unsharded parameters."""
        if self._leaves is not None and self._leaves.plan is self.plan:
            self.pending_grads.add(self._leaves.take_gradients(), copy=False)

    # Changes that the program makes to its model.

    def refresh(self) -> None:
        """Catches up with what the program did between passes, such as `to()` or `to_empty()`."""
        self.refuse_late_writes()
        self.flush_writes(is_quick=self.is_bound_for_inference)
        if self.is_bound_for_inference and self._can_run_as_it_is():
            return
        if not self.is_sharded and (self._kept_by is KeptBy.NOBODY or self._is_outdated()):
            self.reshard()
        if self._kept_by is KeptBy.FORWARD and (
            torch.is_grad_enabled() or self._state is ShardState.BOUND
        ):
            self._kept_by = KeptBy.NOBODY  # the forward that is beginning decides anew
        if self._gathered is not None and self._kept_by is not KeptBy.FORWARD:
            self._gathered.stop_watching()
            if self._kept_by is not KeptBy.PIPELINE:
                self._register_shards()
        if self.managed is not None and self.managed.has_changed():
            self._find_modules_again()
        if not self.plan.is_current(self.options):
            if self.managed is not None and any(slot.get() is None for slot in self.slots):
                self._find_modules_again()
            self._replan()
        self.post_forward_shard = None
        self.pending_grads.drop_cleared()

    def _can_run_as_it_is(self) -> bool:
        """For a forward without gradients, which needs only the right values in the modules."""
        is_same = self.options is self.plan.options and self.plan.are_registered(self._bound)
        return is_same and not self._is_outdated()

    def reshard_if_outdated(self) -> None:
        """Reshards if the shards have changed since an earlier gather in this forward."""
        if not self.depth and self._is_outdated():
            self.reshard()

    def _is_outdated(self) -> bool:
        # A pipeline's other stages may be stepped while this one is kept.
        heeds_any_write = self._kept_by is not KeptBy.PIPELINE
        return self._gathered is not None and not self._gathered.is_up_to_date(heeds_any_write)

    def _replan(self) -> None:
        self.reshard()
        offload_shards(self.slots, self.options.offload)
        self.show_held_back()
        tied, self.plan = self.plan.tied, UnitPlan(self.slots, self.options, self.title)
        self.plan.tied = tied.intersection(map(id, self.plan.parameters))
        self.pending_grads.follow(self.plan)
        self.coordinator.note_plan(self)

    def _find_modules_again(self) -> None:
        """Reassigns parameters to the module's units, after modules were wrapped or removed."""
        assert self.managed is not None
        chain = self.chain()
        for unit in chain:
            unit.reshard()
        entries = [entry for unit in chain for entry in unit.plan.entries]
        originals = {id(entry.parameter): entry.slots[0].original for entry in entries}
        managed = self.managed.as_now(self.modules, originals, self.title)
        homes = [next((u for u in chain if u._fits(slot)), self) for slot in managed.slots]
        for unit in chain:
            unit.slots = [s for s, home in zip(managed.slots, homes, strict=True) if home is unit]
            unit.options = unit.options._replace()  # so the old plan is not current
            unit._replan()
        self.managed = managed
        chain[-1].adopt(managed.children)

    def _fits(self, slot: ParamSlot) -> bool:
        """Whether the slot holds a shard on this unit's mesh."""
        if not is_sharded(slot.get()):
            return False
        try:
            layout_in_unit(slot.get(), self.options.mesh, slot)
        except InvalidValueError:
            return False
        return True

    def check_plan(self, plan: UnitPlan | None) -> None:
        """Raises in a backward whose forward had another plan."""
        if plan is not self.plan:
            raise MismatchError(
                f"the parameters of {self.title} were converted or replaced between a forward "
                "and its backward; run the forward again"
            )

    # Writes to unsharded parameters.

    def checksum_buffer(self, can_wait: bool = False) -> None:
        """Checksums the buffer, so that `flush_writes` also finds writes by raw pointers."""
        if (tracker := self.tracker) is not None:
            tracker.checksum_buffer(can_wait)

    @property
    def has_checksums(self) -> bool:
        return (tracker := self.tracker) is not None and tracker.has_buffer_checksums

    def checksum_first_forward(self, kind: Hashable) -> None:
        """Checksums the buffer in the first forward of each kind, which may repack weights."""
        if self.writes_without_sign or kind not in self._checksummed_forwards:
            self._checksummed_forwards.add(kind)
            self.checksum_buffer()

    def flush_writes(self, is_quick: bool = False) -> None:
        """Copies the program's writes to unsharded parameters into the shards. See `WriteLog`.

        With `is_quick` the buffer is staying, so attributes, and writes that only checksums show,
        may wait in it.
        """
        gathered = self._gathered
        if gathered is None or gathered.tracker is None:
            return
        if not is_quick:
            gathered.tracker.return_attributes(self.plan)
        writes = gathered.tracker.take_writes(is_quick)
        if not writes:
            return
        log = self.coordinator.write_log(self.ranks)
        if outdated := gathered.write_to_shards(writes, log):
            if self._kept_by is KeptBy.PIPELINE and not log.problem:
                log.problem = (
                    f"the data of {outdated[0].description} was swapped within a pipeline's step. "
                    "Write to it in place"
                )
            self._drop_buffer()
        by_shard = {id(self.plan.parameters[index]): values for index, values in writes.items()}
        for other in self.coordinator.gathered_units():
            if other is not self:
                other._follow_ties(by_shard)

    def _follow_ties(self, by_shard: Mapping[int, torch.Tensor]) -> None:
        """Updates this unit's buffer after another unit has written to shards that both have."""
        shards = enumerate(self.plan.parameters)
        tied = {index: by_shard[id(shard)] for index, shard in shards if id(shard) in by_shard}
        if tied and not self.depth:
            self.reshard()
        elif self._gathered is not None:
            self._gathered.follow_ties(tied)

    def refuse_late_writes(self) -> None:
        """Notes writes to parameters of a buffer that has been dropped. The next vote raises."""
        if not self._old_trackers:
            return
        for tracker in self._old_trackers:
            for entry in filter(None, map(tracker.entry, tracker.take_writes())):
                self.coordinator.write_log(self.ranks).problem = (
                    f"an unsharded copy of {entry.description} was written to after its unit had "
                    "been resharded, so the model has not changed. Write to what parameters() "
                    "gives now, or clone() the copy"
                )
        self._old_trackers = [tracker for tracker in self._old_trackers if tracker.is_held()]
