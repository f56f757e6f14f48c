"""The private names through which PyTorch and others recognise and drive a module of FSDP2's."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed import fsdp

from anyshard.private_names import require

_CONTRACT = "torch.distributed._composable.contract"
STATE_KEY, REGISTRY_KEY = require(f"{_CONTRACT}:STATE_KEY"), require(f"{_CONTRACT}:REGISTRY_KEY")
RegistryItem = require(f"{_CONTRACT}:RegistryItem")
FSDPState: Any = require("torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState")
TrainingState = require("torch.distributed.fsdp._fully_shard._fsdp_common:TrainingState")
_states_by_module = require("torch.distributed._composable_state:_module_state_mapping")

# PyTorch files a module's state under the function that its decorator was given.
_THEIR_FUNCTION: Any = fsdp.fully_shard
while hasattr(_THEIR_FUNCTION, "__wrapped__"):
    _THEIR_FUNCTION = _THEIR_FUNCTION.__wrapped__


def mark_sharded(module: nn.Module, state: Any) -> None:
    vars(module).setdefault(STATE_KEY, {})[_THEIR_FUNCTION] = state
    vars(module).setdefault(REGISTRY_KEY, {})["fully_shard"] = RegistryItem()
    _states_by_module[module] = weakref.ref(state)


def is_replicated_by_pytorch(module: nn.Module) -> bool:
    """Whether DDP, or either `replicate()` of PyTorch's, averages this module's gradients."""
    is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel)
    return is_wrapper or "replicate" in vars(module).get(REGISTRY_KEY, ())


def was_replaced_by_fsdp2(parameter: Any) -> bool:
    """Whether FSDP2, or its `replicate()`, has put a copy in this parameter's place somewhere."""
    return "_fsdp_orig_uid" in vars(parameter)


def state_of(module: nn.Module) -> Any:
    """Its FSDP state, ours or FSDP2's. None if it has not been sharded."""
    return vars(module).get(STATE_KEY, {}).get(_THEIR_FUNCTION)


def mark_managed(modules: Iterable[nn.Module]) -> None:
    """By the first mark, `generate` in transformers keeps all ranks going until the last ends.

    `torch.compile` refuses a module that has it without the second.
    """
    for module in modules:
        vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


def is_rerun_by_hooks(module: Any) -> bool:
    """Whether `torch.distributed._composable.checkpoint` is recomputing this module."""
    states = vars(module).get(STATE_KEY, {}).values()
    return any(getattr(state, "enable_hook", None) is False for state in states)
