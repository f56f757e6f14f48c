"""The second step of a load: allocates what has no memory yet, and fills every tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from anyshard.checkpoint.fill import Filler, GlobalTarget, ReadTarget
from anyshard.checkpoint.loading import meta_tensors
from anyshard.checkpoint.loading.plan import LoadPlan
from anyshard.checkpoint.loading.rank_buffers import RankBuffers
from anyshard.checkpoint.read import Reader, stored_dtype
from anyshard.comm.call import Call
from anyshard.errors import InvalidValueError
from anyshard.formats.stored import is_within
from anyshard.geometry.partition import partition
from anyshard.progress import Progress, reporting
from anyshard.rules import View
from anyshard.runtime import devices, memory
from anyshard.state.describe import (
    TARGET,
    GlobalTensor,
    LocalState,
)
from anyshard.state.walk import name_key
from anyshard.tensor.local import LocalTensor, as_local

_MAX_REPEATED_BYTES = 1 << 30  # that new tensors may take beyond the size of the files


class FilledTensors(NamedTuple):
    """The tensors that one rank fills."""

    local: LocalState  # the caller's tensors, now off the meta device
    in_place: dict[str, ReadTarget]
    private: list[ReadTarget]  # new tensors and copies for hooks, which no other rank knows of
    placeholders: meta_tensors.PlaceholderTensors

    def all(self) -> list[ReadTarget]:
        return [*self.in_place.values(), *self.private]


def read(call: Call, plan: LoadPlan, progress: Progress) -> FilledTensors:
    """Fills the tensors of the plan. Collective."""
    matcher, cap = plan.request.matcher, plan.request.options.cap
    buffers = RankBuffers(plan.stored, plan.request.source.buffers, call.index, len(call.ranks))
    shared = {
        key: GlobalTarget(view, plan.targets[key].sharding, plan.targets[key].dtype)
        for key, view in plan.views.items()
        if not (
            matcher.is_per_rank(key) or is_within(key, plan.hook_scopes) or buffers.differs(view)
        )
    }
    allocated: list[FilledTensors] = []
    with Reader(buffers.stored, cap // 2) as reader:
        call.step(lambda: allocated.append(_allocate(plan, call.rank, buffers)))
        [tensors] = allocated
        total = sum(target.nbytes for target in tensors.all())
        with reporting(
            progress, f"loading {plan.stored.location}", total, not call.index
        ) as advance:
            filler = Filler(call, plan.request.source, reader, cap, advance)
            filler.fill(shared, tensors.in_place, tensors.private)
            _run_computations(call, plan, filler, tensors.local)
    return tensors


def _allocate(plan: LoadPlan, rank: int, buffers: RankBuffers) -> FilledTensors:
    local, modules = plan.local, [m for m in plan.request.matcher.modules if m.scopes]
    below_hooks = {key: t for module in modules for key, t in module.below_hooks().items()}
    direct = [key for key in plan.views if key in local.tensors and key not in below_hooks]
    computed = [key for each in plan.request.mapping.computations for key in each.outputs]
    written = direct + [key for key in computed if key in local.tensors]
    private = _allocate_new_tensors(plan, buffers)
    if meta_tensors.allocate(local, written):
        local = LocalState(local.leaves, TARGET)
    placeholders = meta_tensors.PlaceholderTensors()
    if placeholders.allocate(local, below_hooks):
        local = LocalState(local.leaves, TARGET)

    def read_target(view: View, tensor: LocalTensor, gets_zeros: bool) -> ReadTarget:
        # Only a plain tensor may differ between ranks. A sharded one gets the first rank's buffer.
        is_own = tensor.sharding is None and buffers.differs(view)
        return ReadTarget(buffers.own(view) if is_own else view, tensor.shards, gets_zeros)

    in_place = {
        key: read_target(plan.views[key], local.tensors[key], _gets_zeros(plan.targets[key], rank))
        for key in direct
    }
    for module in modules:
        staged = module.stage(plan.match, plan.request.matcher.whole_keys, plan.stored)
        for key, (view, tensor) in staged.items():
            gets_zeros = key in plan.match.views and _gets_zeros(plan.targets[key], rank)
            private.append(read_target(view, as_local(tensor, key), gets_zeros))
            if tensor is below_hooks.get(key):
                written.append(key)
    local.mark_written(written)
    return FilledTensors(local, in_place, private, placeholders)


def _allocate_new_tensors(plan: LoadPlan, buffers: RankBuffers) -> list[ReadTarget]:
    """Makes the CPU tensors that the load returns. Keys with the same source share a tensor."""
    stored, targets = plan.stored, []
    by_source: dict[Any, torch.Tensor] = {}
    room = sum(file.size for file in stored.files.values()) + _MAX_REPEATED_BYTES
    for key, view in plan.new_views.items():
        source = view.shape, view.origin(stored.tensors)
        if source not in by_source:
            dtype = stored_dtype(stored, key, view)
            room -= torch.Size(view.shape).numel() * dtype.itemsize
            if room < 0:
                raise InvalidValueError(
                    f"{name_key(key)} in {stored.location} repeats the same bytes too "
                    "often; load it into a tensor of your own"
                )
            by_source[source] = memory.empty(view.shape, dtype, devices.CPU)
            targets.append(ReadTarget(buffers.own(view), as_local(by_source[source], key).shards))
        plan.request.matcher.new_tensors[key] = by_source[source]
    return targets


def _run_computations(call: Call, plan: LoadPlan, filler: Filler, local: LocalState) -> None:
    """Runs the key mapping's computations, and keeps this rank's part of each result."""
    computations = plan.request.mapping.computations
    for computation in computations:
        inputs = filler.read_whole(computation.inputs)
        with call.attempt(), torch.no_grad():
            for key, whole in computation.run(inputs).items():
                if key in local.shards:
                    for box, view in local.shards[key].boxes():
                        view.copy_(whole[box.slices])
                for module in plan.request.matcher.modules:
                    if is_within(key, module.scopes):
                        module.staged[key] = local.leaves[key].value.detach().clone()
    for _ in range(plan.computation_rounds - len(computations)):
        filler.read_whole({})  # it is collective, and another rank has more to compute


def _gets_zeros(tensor: GlobalTensor, rank: int) -> bool:
    """Whether the rank holds a term of a partial sum whose values another rank reads."""
    sharding = tensor.sharding
    return sharding.is_partial and not partition(sharding, tensor.shape).holds_values(rank)
