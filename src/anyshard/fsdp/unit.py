"""`Unit`: the parameters that one `fully_shard` call took, which are gathered together.

A unit is in one of three states:

| state    | `buffer`                       | the modules hold         | reached by        |
| -------- | ------------------------------ | ------------------------ | ----------------- |
| sharded  | None                           | the shards               | `release`         |
| gathered | unsharded values, or under way | the shards               | `fetch`, `unbind` |
| bound    | unsharded values               | parameters in the buffer | `bind`            |

Releasing only drops references. Memory that the program still refers to stays valid.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import nn

from anyshard.errors import MismatchError
from anyshard.fsdp.buffer import UnitBuffer
from anyshard.fsdp.coordinator import current_coordinator
from anyshard.fsdp.parameters import ParamSlot
from anyshard.fsdp.policies import UnitOptions
from anyshard.fsdp.replay import Scripts
from anyshard.fsdp.runner import Ticket
from anyshard.fsdp.unit_plan import Gradients, PlanEntry, PostForwardShard, UnitPlan
from anyshard.geometry.layout import row_major_strides
from anyshard.runtime import torch_private

Receiver = Callable[[UnitPlan, Gradients], Gradients]

gathered: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
"""The units that have a buffer, by the `id` of its storage."""


class _Bind(torch.autograd.Function):
    """Tells autograd that the unsharded parameters were computed from the shards.

    Autograd runs its backward when it has all of their gradients, by whatever route those came.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: UnitPlan, buffer: UnitBuffer, receiver: Receiver, *shards: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.receiver = weakref.ref(plan), receiver
        parameters = tuple([torch_private.as_parameter(tensor) for tensor in buffer.tensors])
        ctx.mark_non_differentiable(
            *(
                unsharded
                for unsharded, s in zip(parameters, shards, strict=True)
                if not s.requires_grad
            )
        )
        return parameters

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        found = {index: g for index, g in enumerate(gradients) if g is not None}
        returned = ctx.receiver(ctx.plan(), found)
        return None, None, None, *map(returned.get, range(len(gradients)))


class PendingGrads:
    """A unit's unsharded gradients that have yet to be reduced, by the number of their entry."""

    def __init__(self) -> None:
        self._gradients: Gradients = {}
        self._owned: set[int] = set()  # those that nothing else refers to, which we may add to
        self._grads_at_failure: dict[int, tuple[torch.Tensor, int]] = {}  # `.grad` and its version

    def __bool__(self) -> bool:
        return bool(self._gradients)

    def add(self, plan: UnitPlan, gradients: Gradients, copy: bool) -> None:
        """Autograd may give the same tensors to others, so `copy` those that are to stay long."""
        for index, gradient in gradients.items():
            dtype = plan.entries[index].reduce_dtype
            if index in self._owned:
                self._gradients[index].add_(gradient)
            elif index in self._gradients:
                self._gradients[index] = self._gradients[index].to(dtype, copy=True).add_(gradient)
                self._owned.add(index)
            elif copy:
                self._gradients[index] = gradient.to(dtype, copy=True)
                self._owned.add(index)
            else:
                self._gradients[index] = gradient

    def take(self) -> Gradients:
        """Returns the gradients, and forgets them."""
        taken = dict(sorted(self._gradients.items()))
        self._gradients, self._owned, self._grads_at_failure = {}, set(), {}
        return taken

    def note_failure(self, plan: UnitPlan) -> None:
        """Notes each parameter's `.grad` after an exception, for `drop_cleared`.

        The program may retry or start afresh, and an optimizer's `zero_grad` doesn't tell us.
        """
        with torch.inference_mode(False):
            for index in self._gradients:
                parameter = plan.entries[index].parameter
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self._grads_at_failure[index] = (
                    parameter.grad,
                    torch_private.version(parameter.grad),
                )

    def drop_cleared(self, plan: UnitPlan) -> None:
        """Drops the gradients of parameters whose `.grad` has been cleared since a failure."""
        for index, (grad, version) in self._grads_at_failure.items():
            now = plan.entries[index].parameter.grad
            if now is not grad or torch_private.version(grad) != version:
                self._gradients.pop(index, None)
                self._owned.discard(index)
        self._grads_at_failure = {}


@dataclass(eq=False, repr=False)
class Unit:
    """The fields describe the unit, and are all that a copy keeps. A copy starts out sharded."""

    modules: Sequence[nn.Module]
    class_names: str  # of the modules, for messages
    slots: Sequence[ParamSlot]
    ignored: Sequence[nn.Parameter]
    options: UnitOptions
    reshard_after_forward: bool | int | None
    reshard_after_backward: bool = True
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
        self._is_bound = False
        self._ticket: Ticket | None = None  # of a gather in the background
        self._shard_versions: list[tuple[int, int]] = []  # when the gather began
        self._unsharded_versions: list[int] = []  # when it ended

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

    def tree(self) -> Iterator[Unit]:
        yield self
        for child in self.children:
            yield from child.tree()

    def contains(self, other: Unit) -> bool:
        return other is self or (other.parent is not None and self.contains(other.parent))

    def refresh(self) -> None:
        """Catches up with what the program did to the shards, such as `to()` or `to_empty()`."""
        if self.buffer is not None and not (
            self.is_kept and self._shard_versions == self._versions()
        ):
            self.release()
        self.unbind()
        if not self.plan.is_current(self.options):
            self.release()
            old, self.plan = self.plan, UnitPlan(self.slots, self.options, self.title)
            if [id(e.parameter) for e in old.entries] != [
                id(e.parameter) for e in self.plan.entries
            ]:
                self.pending_grads.take()
        self.post_forward_shard = None
        self.pending_grads.drop_cleared(self.plan)

    def _versions(self) -> list[tuple[int, int]]:
        """Each shard's counts of writes: by operators to it, and by moves to its part."""
        version = torch_private.version
        return [(version(p), version(p._shards[0][0])) for p in self.plan.parameters]

    def fetch(self, ahead: bool = False) -> None:
        """Gathers the parameters into a buffer. With `ahead`, only starts to. Collective."""
        try:
            if self.buffer is None and self.slots:
                self._request(ahead)
            if self.buffer is not None and not ahead and not self._unsharded_versions:
                self.coordinator.wait(self._ticket)
                self.buffer.wait()
                self._unsharded_versions = list(map(torch_private.version, self.buffer.tensors))
        except BaseException:
            self.release()
            raise

    def _request(self, ahead: bool) -> None:
        if not self.plan.entries:
            self.refresh()
        self.buffer = self.plan.allocate()
        kept, self.post_forward_shard = self.post_forward_shard, None
        gathered[id(self.buffer.storage)] = self
        self._shard_versions = self._versions()
        self._ticket = self.coordinator.gather(self, self.buffer, kept, ahead)

    def bind(self, receiver: Receiver) -> None:
        """Registers the unsharded parameters. Their gradients will go to `receiver`."""
        if self.buffer is None:
            return
        entries = self.plan.entries
        with torch_private.inference_mode(False):  # which also turns gradients on
            parameters = _Bind.apply(self.plan, self.buffer, receiver, *map(_input, entries))  # type: ignore[no-untyped-call]
            self._is_bound = True
            for unsharded, entry in zip(parameters, entries, strict=True):
                value = _as_dtensor(unsharded, entry) if entry.slots[0].parallel else unsharded
                for slot in entry.slots:
                    slot.register_unsharded(id(self), value)

    def unbind(self) -> None:
        """Registers the shards again, and keeps the buffer."""
        if self._is_bound:
            for slot in self.slots:
                slot.unregister_unsharded(id(self))
            self._is_bound = False  # only now, so that it is done again if Ctrl-C cuts it short
            assert self.buffer is not None
            if self._unsharded_versions != list(map(torch_private.version, self.buffer.tensors)):
                self.coordinator.note_escape(self.ranks)
                self._keep_writes()

    @torch.no_grad()
    def _keep_writes(self) -> None:
        """Copies to the shards what was written in place to the unsharded parameters."""
        assert self.buffer is not None
        for i, (entry, unsharded) in enumerate(
            zip(self.plan.entries, self.buffer.tensors, strict=True)
        ):
            if (version := torch_private.version(unsharded)) != self._unsharded_versions[i]:
                self._unsharded_versions[i] = version
                if torch_private.version(entry.parameter) == self._shard_versions[i][0]:
                    for box, view in entry.shards().boxes():
                        new = unsharded[box.slices].to(view.device)
                        # Elements that were only cast, not written, keep their precision.
                        view.copy_(torch.where(new == view.to(new.dtype), view, new))

    def release(self, neighbours: int | None = None, recycle: bool = False) -> None:
        """Drops the buffer. With `neighbours`, keeps this rank's share of it among that many.

        Only a forward or backward may `recycle` the memory, since it frees the spares at its end.
        """
        self.unbind()
        if self.buffer is not None:
            gathered.pop(id(self.buffer.storage), None)
            self.buffer.discard()
            if neighbours is not None:
                self.post_forward_shard = PostForwardShard(self.plan, self.buffer, neighbours)
            if recycle:
                self.buffer.recycle()
        self.buffer, self._ticket, self._unsharded_versions = None, None, []
        self.is_kept = self.is_open = False
        self.uncalled.clear()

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


def _input(entry: PlanEntry) -> torch.Tensor:
    """What `_Bind` takes for a shard: a dummy if it has hooks, which must not run here."""
    if entry.parameter.requires_grad and torch_private.has_gradient_hooks(entry.parameter):
        return torch.empty(0, device="cpu", requires_grad=True)
    return entry.parameter


def _as_dtensor(unsharded: torch.Tensor, entry: PlanEntry) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    shape, parallel = entry.parameter.shape, entry.slots[0].parallel
    assert parallel is not None
    result = DTensor.from_local(unsharded, *parallel, shape=shape, stride=row_major_strides(shape))
    torch_private.mark_as_parameter(result)
    return result
