"""The hooks by which `state_dict` and `load_state_dict` see a unit's shards, at any time.

Each takes a weak link to the first unit of a chain, and does nothing once that has gone.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from anyshard.fsdp import module_call
from anyshard.fsdp.backward import clear_up_failure
from anyshard.fsdp.managed_modules import UNIT, ManagedModules
from anyshard.fsdp.parameters import offload_shards
from anyshard.fsdp.unit import Unit
from anyshard.fsdp.weak_link import WeakLink
from anyshard.runtime import devices, module_private
from anyshard.tensor.base import OWNER, ShardedBase
from anyshard.tensor.local import is_sharded, laid_out_like


class _LatestLoad:
    """What a job's latest `load_state_dict` found, so that ties survive `assign=True`.

    It keeps no tensor or module alive.
    """

    def __init__(self, job: object) -> None:
        self._missing_keys: list[str] | None = None
        self.old_shards: dict[tuple[int, str], int] = {}  # the id of each slot's shard beforehand
        self.first_slots: dict[int, tuple[weakref.ref[nn.Module], str]] = {}  # by such an id

    def begin_or_go_on(self, missing_keys: list[str]) -> None:
        """Resets the record for a new `load_state_dict` call, known by its `missing_keys` list."""
        if self._missing_keys is not missing_keys:
            self._missing_keys, self.old_shards, self.first_slots = missing_keys, {}, {}


def add_hooks(first: Unit, modules: Iterable[nn.Module]) -> None:
    link = WeakLink(first)
    before_state, after_state = (
        partial(_before_state_dict, link),
        partial(_put_shards_in_state, link),
    )
    after_load = partial(_claim_assigned, link)
    for module in modules:
        before_load = partial(_shard_whole_values, link, WeakLink(module))
        module_private.add_state_hooks(module, before_state, after_state, before_load, after_load)


def register_shards(first: Unit) -> None:
    """Reshards a module's units, unless they are running, so that the caller sees the shards."""
    clear_up_failure(first)
    if not first.depth:
        for unit in first.chain():
            unit.reshard()
        module_call.settle_writes(first)


def _before_state_dict(link: WeakLink[Unit], *_: Any) -> None:
    if (first := link.get()) is not None:
        register_shards(first)


def _put_shards_in_state(
    link: WeakLink[Unit], module: nn.Module, state: dict[str, Any], prefix: str, _: Any
) -> None:
    """Puts the shards in a state dict that is taken in the middle of a forward."""
    if (first := link.get()) is None:
        return
    running = [unit for unit in first.chain() if unit.depth]
    for entry in (entry for unit in running for entry in unit.plan.entries):
        for slot in entry.slots:
            key = prefix + slot.attribute
            if slot.module is module and key in state:
                keeps_vars = state[key] is slot.registered()
                state[key] = entry.parameter if keeps_vars else entry.parameter.detach()


@torch.no_grad()
def _shard_whole_values(
    link: WeakLink[Unit],
    module_link: WeakLink[nn.Module],
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing_keys: list[str],
    *_: Any,
) -> None:
    """Lets whole tensors be loaded into DTensors, and be assigned to either kind of shard."""
    if (first := link.get()) is None or (module := module_link.get()) is None:
        return
    register_shards(first)
    is_assigned = metadata.get("assign_to_params_buffers", False)
    load = first.coordinator.job.component(_LatestLoad)
    load.begin_or_go_on(missing_keys)
    slots = ManagedModules([module], is_ignored=lambda _: True).ignored
    if UNIT not in vars(module):  # a parameter that has moved is found from the unit's own module
        slots = [slot for slot in slots if slot.module is module]
    for slot in slots:
        whole: Any = state.get(prefix + slot.name)
        shard = slot.get()
        load.old_shards.setdefault(slot.place, id(shard))
        is_whole = isinstance(whole, torch.Tensor) and not is_sharded(whole)
        # A ShardedTensor can copy its part of a whole tensor by itself.
        needs_help = is_assigned or not isinstance(shard, ShardedBase)
        if is_whole and is_sharded(shard) and needs_help and whole.shape == shard.shape:
            state[prefix + slot.name] = _sharded_like(shard, whole, first)


def _claim_assigned(link: WeakLink[Unit], module: nn.Module, _: Any) -> None:
    """Names the shards that a load has assigned, and ties them as the old ones were."""
    if (first := link.get()) is None:
        return
    load = first.coordinator.job.component(_LatestLoad)
    for unit in first.chain():
        for slot in (slot for slot in unit.slots if slot.module is module):
            old, shard = load.old_shards.get(slot.place), slot.get()
            if old is None or old == id(shard) or not is_sharded(shard):
                continue
            own_place = weakref.ref(module), slot.attribute
            holder, attribute = load.first_slots.setdefault(old, own_place)
            shard = getattr(holder(), attribute, shard)
            slot.set(shard)
            vars(shard)[OWNER] = slot.describe(unit.title)
            offload_shards([slot], unit.options.offload)


def _sharded_like(shard: torch.Tensor, whole: torch.Tensor, unit: Unit) -> torch.Tensor:
    device = shard.device
    if whole.is_meta:
        device = whole.device
    elif shard.is_meta:
        device = devices.CPU if unit.options.offload else unit.options.device
    return laid_out_like(shard, whole, device)
