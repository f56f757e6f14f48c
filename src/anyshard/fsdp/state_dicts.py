"""The hooks by which `state_dict` and `load_state_dict` see a unit's shards, at any time."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from anyshard.fsdp import hooks
from anyshard.fsdp.flow import clear_up_failure
from anyshard.fsdp.members import UNIT, Members
from anyshard.fsdp.parameters import is_sharded
from anyshard.fsdp.unit import Unit
from anyshard.runtime import devices
from anyshard.tensor import owners
from anyshard.tensor.dtensor import is_dtensor
from anyshard.tensor.local import laid_out_like


class _Load:
    """The latest `load_state_dict`. It keeps no tensor or module alive."""

    keys: list[str] | None = None  # its list of missing keys, which tells it from any other
    shards: dict[tuple[int, str], int]  # the id of each slot's shard beforehand
    first_slots: dict[int, tuple[weakref.ref[nn.Module], str]]  # to be assigned, by such an id


_load = _Load()


def add_hooks(first: Unit, module: nn.Module) -> None:
    module.register_state_dict_pre_hook(partial(register_shards, first))
    module.register_state_dict_post_hook(partial(_put_shards_in_state, first))
    module.register_load_state_dict_pre_hook(partial(_shard_whole_values, first))
    module.register_load_state_dict_post_hook(partial(_claim_assigned, first))


def register_shards(first: Unit, *_: Any) -> None:
    """Reshards a chain unless it is running, since the caller may read or write its shards."""
    clear_up_failure()
    if not first.depth:
        for unit in first.chain():
            unit.release()
        hooks.settle_writes(first)


def _put_shards_in_state(
    first: Unit, module: nn.Module, state: dict[str, Any], prefix: str, _: Any
) -> None:
    """Puts the shards in a state dict that is taken in the middle of a forward."""
    for entry in (e for unit in first.chain() if unit.depth for e in unit.plan.entries):
        for slot in entry.slots:
            if slot.module is module and (key := prefix + slot.attribute) in state:
                is_live = state[key] is slot.registered()
                state[key] = entry.parameter if is_live else entry.parameter.detach()


@torch.no_grad()
def _shard_whole_values(
    first: Unit,
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    *_: Any,
) -> None:
    """Lets whole tensors be loaded into DTensors, and be assigned to either kind of shard."""
    register_shards(first)
    is_assigned = metadata.get("assign_to_params_buffers", False)
    if _load.keys is not missing:
        _load.keys, _load.shards, _load.first_slots = missing, {}, {}
    # A parameter that has moved to a new module is found from the unit's own.
    members = Members([module], lambda _: True).ignored
    for slot in members if UNIT in vars(module) else [s for s in members if s.module is module]:
        whole, shard = state.get(prefix + slot.name), slot.get()
        _load.shards.setdefault(slot.place, id(shard))
        is_whole = type(whole) in (torch.Tensor, nn.Parameter) and is_sharded(shard)
        if is_whole and whole.shape == shard.shape and (is_assigned or is_dtensor(shard)):  # type: ignore[union-attr]
            state[prefix + slot.name] = _sharded_like(shard, whole, first)  # type: ignore[arg-type]


def _claim_assigned(first: Unit, module: nn.Module, _: Any) -> None:
    """Names the shards that a load has assigned, and ties them as the old ones were."""
    for unit in first.chain():
        for slot in (slot for slot in unit.slots if slot.module is module):
            old = _load.shards.get(slot.place)
            if is_sharded(shard := slot.get()) and old not in (None, id(shard)):
                holder, attribute = _load.first_slots.setdefault(
                    old or 0, (weakref.ref(module), slot.attribute)
                )
                slot.set(shard := getattr(holder(), attribute, shard))
                owners.claim(shard, slot.describe(unit.title))


def _sharded_like(shard: torch.Tensor, whole: torch.Tensor, unit: Unit) -> torch.Tensor:
    home = devices.CPU if unit.options.offload else unit.options.device
    device = whole.device if whole.is_meta else home if shard.is_meta else shard.device
    return laid_out_like(shard, whole, device)
