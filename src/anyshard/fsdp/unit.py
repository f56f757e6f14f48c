"""`Unit`: the parameters that one `fully_shard` call took, which are gathered together.

A unit is in one of three states:

| state    | `buffer`                       | the modules hold         | reached by        |
| -------- | ------------------------------ | ------------------------ | ----------------- |
| sharded  | None                           | the shards               | `release`         |
| gathered | unsharded values, or under way | the shards               | `fetch`, `unbind` |
| bound    | unsharded values               | parameters in the buffer | `bind`            |

Releasing only drops references. Memory that the program still refers to stays valid.

A call that puts some parameters on meshes of their own makes a *chain*: a unit for each mesh, each
the only child of the one before.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import nn

from anyshard.errors import InvalidValueError, MismatchError
from anyshard.fsdp import binding
from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.coordinator import current_coordinator
from anyshard.fsdp.gradients import PendingGrads
from anyshard.fsdp.intercepts import intercept_for
from anyshard.fsdp.members import Members
from anyshard.fsdp.parameters import data_parallel_sharding, is_sharded
from anyshard.fsdp.policies import UnitOptions
from anyshard.fsdp.replay import Scripts
from anyshard.fsdp.runner import Ticket
from anyshard.fsdp.slots import ParamSlot
from anyshard.fsdp.unit_plan import PlanEntry, PostForwardShard, UnitPlan
from anyshard.fsdp.watch import Watch
from anyshard.runtime.torch_private import get_data, has_storage, version
from anyshard.tensor.base import ShardWrites

gathered: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
"""The units that have a buffer, by the `id` of its storage."""


@dataclass(eq=False, repr=False)
class Unit:
    """The fields describe the unit, and are all that a copy keeps. A copy starts out sharded."""

    modules: Sequence[nn.Module]
    class_names: str  # of the modules, for messages
    slots: Sequence[ParamSlot]
    options: UnitOptions
    reshard_after_forward: bool | int | None
    members: Members | None = None  # only the first of a chain has them
    ignored: Sequence[nn.Parameter] = ()
    next_in_chain: Unit | None = None
    reshard_after_backward: bool = True
    reduces_unused: bool = False  # so parameters that got no gradient get zeros
    syncs_gradients: bool = True
    name: str = ""  # within the outermost unit
    parent: Unit | None = None
    children: list[Unit] = field(default_factory=list)
    forward_prefetch: list[Unit] = field(default_factory=list)
    backward_prefetch: list[Unit] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.ranks = tuple(sorted(self.options.mesh.ranks))
        self.coordinator = current_coordinator()
        self.number = self.coordinator.enroll(self)
        self.plan = UnitPlan([], self.options._replace(), self.title)  # `refresh` replaces it
        self.pending_grads = PendingGrads()
        self.scripts = Scripts()

        # The unsharded parameters.
        self.buffer: UnitBuffer | None = None
        self.post_forward_shard: PostForwardShard | None = None
        self.is_kept = False  # the program asked for the buffer, so it may serve the next forward
        self.is_held = False  # by a pipeline schedule, until it reshards. See `binding.Leaves`
        self.watch: Watch | None = None  # once the buffer has been filled
        self.receiver: binding.Receiver = lambda plan, gradients: {}  # of the latest `bind`
        self.is_always_audited = False  # since an audit found a write that nothing else showed
        self._audited: set[Hashable] = set()  # the kinds of forward that have had one
        self._leaves: binding.Leaves | None = None
        self._old_watches: list[Watch] = []  # of released parameters that the program still holds
        self._is_bound = False
        self._ticket: Ticket | None = None  # of a gather in the background
        self._shard_versions: list[tuple[int, int]] = []  # when the gather began
        self._shard_writes = 0  # likewise

        # The unit's place in a forward.
        self.is_open = False  # a backward has reached it, and it has been unsharded ever since
        self.depth = 0  # calls of it that are running
        self.uncalled: set[int] = set()  # modules of a list that this forward has yet to reach
        self.before: Unit | None = None  # whose forward ended just before this one's, last time
        self.after: Unit | None = None  # whose forward began next, last time

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def title(self) -> str:
        return f"{self.name!r} ({self.class_names})" if self.name else self.class_names

    @property
    def root(self) -> Unit:
        return self if self.parent is None else self.parent.root

    @property
    def is_root(self) -> bool:
        return self.parent is None or (self.parent.next_in_chain is self and self.parent.is_root)

    def tree(self) -> Iterator[Unit]:
        yield self
        for child in self.children:
            yield from child.tree()

    def chain(self) -> list[Unit]:
        return [self, *(self.next_in_chain.chain() if self.next_in_chain else ())]

    def adopt(self, children: Sequence[tuple[str, Unit]]) -> None:
        """Makes these the units just below, but for those that another has."""
        for gone in set(self.children) - {child for _, child in children}:
            gone.parent = None
        for name, child in children:
            if child.parent is None:
                child.parent = self
                for below in child.tree():
                    below.name = f"{name}.{below.name}".strip(".")
                    below.plan.rename(below.title)
        self.children = [child for _, child in children if child.parent is self]

    def contains(self, other: Unit) -> bool:
        return other is self or (other.parent is not None and self.contains(other.parent))

    def refresh(self) -> None:
        """Catches up with what the program did to the model, such as `to()` or `to_empty()`."""
        self.refuse_late_writes()
        self.keep_writes()
        if self.buffer is not None and not (self.is_kept and self._is_up_to_date()):
            self.release()
        if not self.is_held:
            self.unbind()
        if self.members is not None and self.members.has_changed():
            self._find_members()
        if not self.plan.is_current(self.options):
            if self.members is not None and any(slot.get() is None for slot in self.slots):
                self._find_members()
            self._replan()
        self.post_forward_shard = None
        self.pending_grads.drop_cleared(self.plan)

    def _replan(self) -> None:
        self.release()
        old, self.plan = self.plan, UnitPlan(self.slots, self.options, self.title)
        if list(map(id, old.parameters)) != list(map(id, self.plan.parameters)):
            self.pending_grads.take()
        intercept_for(self.plan, _audit_unit_of)

    def _find_members(self) -> None:
        assert self.members is not None
        chain = self.chain()
        for unit in chain:
            unit.release()
        forms = {id(e.parameter): e.slots[0].form for unit in chain for e in unit.plan.entries}
        members = self.members.as_now(self.modules, forms, self.title)
        homes = [next((u for u in chain if u._fits(slot)), self) for slot in members.slots]
        for unit in chain:
            unit.slots = [s for s, home in zip(members.slots, homes, strict=True) if home is unit]
            unit.options = unit.options._replace()  # so the old plan is not current
            unit._replan()
        self.members = members
        chain[-1].adopt(members.children)

    def _fits(self, slot: ParamSlot) -> bool:
        try:
            return is_sharded(value := slot.get()) and bool(
                data_parallel_sharding(value, self.options.mesh, slot)
            )
        except InvalidValueError:
            return False

    def _versions_now(self) -> list[tuple[int, int]]:
        return list(map(_versions, self.plan.entries))

    def _is_up_to_date(self) -> bool:
        is_unseen = self._shard_writes != ShardWrites.count and not self.is_held
        return not is_unseen and self._shard_versions == self._versions_now()

    def fetch(self, ahead: bool = False) -> None:
        """Gathers the parameters into a buffer. With `ahead`, only starts to. Collective."""
        try:
            if self.buffer is None and self.slots:
                self._request(ahead)
            if self.buffer is not None and not ahead and self.watch is None:
                self.coordinator.wait(self._ticket)
                self.buffer.wait()
                self.watch = Watch(self, self.buffer)
        except BaseException:
            self.release()
            raise

    def _request(self, ahead: bool) -> None:
        if not self.plan.entries:
            self.refresh()
        self.buffer = self.plan.allocate()
        kept, self.post_forward_shard = self.post_forward_shard, None
        gathered[id(self.buffer.storage)] = self
        self._shard_versions, self._shard_writes = self._versions_now(), ShardWrites.count
        self._ticket = self.coordinator.gather(self, self.buffer, kept, ahead)

    def bind(self, receiver: binding.Receiver) -> None:
        """Registers the unsharded parameters. Their gradients will go to `receiver`."""
        if self.buffer is None or self.watch is None:
            return
        plan, self.receiver = self.plan, receiver
        if not self.is_held:
            parameters = binding.bind(plan, dict(enumerate(self.buffer.tensors)), receiver)
        else:
            if self._leaves is None or self._leaves.plan is not plan:
                self._leaves = binding.Leaves(plan, self.buffer)
            parameters = self._leaves.fill(self.buffer)
        self._is_bound = True
        self.watch.add(plan, parameters, self.is_held)
        for unsharded, entry in zip(parameters, plan.entries, strict=True):
            for slot in entry.slots:
                slot.register_unsharded(id(self), unsharded)

    def audit_first(self, kind: Hashable) -> None:
        """Audits the first forward of this kind, which is where weights get initialised."""
        if self.watch is not None and (self.is_always_audited or kind not in self._audited):
            self._audited.add(kind)
            self.watch.audit()

    def drop_if_outdated(self) -> None:
        """For a buffer that was gathered earlier in this forward: the shards may have changed."""
        if self.buffer is not None and not self.depth and not self._is_up_to_date():
            self.release()

    def unbind(self) -> None:
        """Registers the shards again, and keeps the buffer."""
        self.keep_writes()
        self._unregister()

    def _unregister(self) -> None:
        if self._is_bound:
            self.collect_gradients()
            for slot in self.slots:
                slot.unregister_unsharded(id(self))
            self._is_bound = False  # only now, so that it is done again if Ctrl-C cuts it short

    def collect_gradients(self) -> None:
        """Takes the gradients that a pipeline's backwards have left on the unsharded parameters."""
        if self._leaves is not None and self._leaves.plan is self.plan:
            self.pending_grads.add(self.plan, self._leaves.take_gradients(), copy=False)

    def keep_writes(self) -> None:
        """Takes to the shards what the program did to unsharded parameters. See `WriteLog`."""
        if self.watch is None or self.buffer is None:
            return
        self.watch.return_attributes(self.plan)
        if not (writes := self.watch.take_writes()):
            return
        log, is_outdated = self.coordinator.write_log(self.ranks), False
        for index, values in writes.items():
            entry, own = self.plan.entries[index], self.buffer.tensors[index]
            log.keep(entry, values, _versions(entry) != self._shard_versions[index])
            self._shard_versions[index] = _versions(entry)
            if values.is_set_to(own) and values.dtype == own.dtype:
                continue
            # It was given other memory. The program may have kept the old, to put it back.
            if values.shape == own.shape and not self.watch.is_aliased(index):
                get_data(own).copy_(values)
                continue
            is_outdated = True
            if self.is_held:
                log.problem = log.problem or (
                    f"the data of {entry.description} was swapped within a pipeline's step. "
                    "Write to it in place"
                )
        if is_outdated:
            self._drop_buffer()
        by_shard = {id(self.plan.parameters[index]): values for index, values in writes.items()}
        for other in list(gathered.values()):
            if other is not self:
                other._follow_ties(by_shard)

    def _follow_ties(self, written: Mapping[int, torch.Tensor]) -> None:
        """After another unit has kept writes to the shards with these ids."""
        tied = {i: written[id(p)] for i, p in enumerate(self.plan.parameters) if id(p) in written}
        if tied and not self.depth:
            self.release()
        elif self.buffer is not None:
            for index, values in tied.items():
                if (own := self.buffer.tensors[index]).shape == values.shape:
                    get_data(own).copy_(values)
                self._shard_versions[index] = _versions(self.plan.entries[index])

    def refuse_late_writes(self) -> None:
        if not self._old_watches:
            return
        for watch in self._old_watches:
            for entry in filter(None, map(watch.entry, watch.take_writes())):
                self.coordinator.write_log(self.ranks).problem = (
                    f"an unsharded copy of {entry.description} was written to after its unit had "
                    "been resharded, so the model has not changed. Write to what parameters() "
                    "gives now, or clone() the copy"
                )
        self._old_watches = [watch for watch in self._old_watches if watch.is_held()]

    def release(self, neighbours: int | None = None, recycle: bool = False) -> None:
        """Drops the buffer. With `neighbours`, keeps this rank's share of it among that many.

        Only a forward or backward may `recycle` the memory, since it frees the spares at its end.
        """
        self.keep_writes()
        if self.buffer is not None and neighbours is not None:
            self.post_forward_shard = PostForwardShard(self.plan, self.buffer, neighbours)
        if self.buffer is not None and recycle:
            self.buffer.recycle()
        self._drop_buffer()
        self.uncalled.clear()

    def _drop_buffer(self) -> None:
        self._unregister()
        if self.buffer is not None:
            gathered.pop(id(self.buffer.storage), None)
            self.buffer.discard()
            if self._leaves is not None:
                self._leaves.fill(None)
        if self.watch is not None and self.watch.outlive():
            self._old_watches.append(self.watch)
        self.buffer, self._ticket, self.watch = None, None, None
        self.is_kept = self.is_open = False

    def check_plan(self, plan: UnitPlan | None) -> None:
        if plan is not self.plan:
            raise MismatchError(
                f"the parameters of {self.title} were converted or replaced between a forward "
                "and its backward; run the forward again"
            )

    def expectation(self) -> Hashable:
        """What decides, besides the program's path, which requests a pass makes for this unit."""
        kept = self.post_forward_shard
        state = self.buffer is None, kept and kept.count, bool(self.pending_grads)
        return self.plan.digest, self.syncs_gradients, state


def _versions(entry: PlanEntry) -> tuple[int, int]:
    """A shard's counts of writes: by operators to it, and by moves to its part."""
    return version(entry.parameter), version(entry.part())


def _audit_unit_of(view: torch.Tensor) -> None:
    """If this is a view of an unsharded parameter."""
    if gathered and has_storage(view):
        unit = gathered.get(id(view.untyped_storage()))
        if unit is not None and unit.watch is not None:
            unit.watch.audit()
