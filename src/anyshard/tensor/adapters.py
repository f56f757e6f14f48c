"""Installs the patches that make PyTorch's own functions take ShardedTensors, each when it is due.

A program that only moves or saves plain tensors and DTensors gets none of them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch

from anyshard import patches
from anyshard.tensor import base, full_state, sharded
from anyshard.tensor.operators import clipping, fills

_STATE_DICT_MODULE = "torch.distributed.checkpoint.state_dict"


def allow_in_torch_load() -> None:
    """Lets `torch.load` rebuild ShardedTensors, with its default `weights_only=True`."""
    patches.SAFE_GLOBAL.try_install(_add_safe_global)


def _add_safe_global() -> Callable[[], object]:
    allowance = torch.serialization.safe_globals([sharded._rebuild])
    allowance.__enter__()
    return lambda: allowance.__exit__(None, None, None)


def _for_any_tensor() -> None:
    if not patches.DTENSOR_FACTORIES.is_installed:
        adapt_dtensor_functions()
    if _STATE_DICT_MODULE in sys.modules and not patches.STATE_DICT_START.is_installed:
        adapt_state_dict_calls()  # for buffers, of which we learn in no other way
        if patches.TRUNC_NORMAL.is_installed:  # this tensor may be part of such a call already
            patches.FULL_STATE_DICTS.try_install(*full_state.full_state_wrappers())
    if patches.TRUNC_NORMAL.is_installed:  # the last of them; this runs for every new tensor
        return
    allow_in_torch_load()
    patches.FOREACH_TYPES.try_install(sharded.ShardedTensor)
    patches.TRUNC_NORMAL.try_install(fills.trunc_normal_by_tiles)


def _for_accelerator() -> None:
    _for_any_tensor()
    patches.TOTAL_NORM.try_install(clipping.norm_in_one_sum)


def adapt_dtensor_functions() -> None:
    """Has `distribute_tensor` and DTensor's factories take our meshes and placements."""
    if patches.DTENSOR_FACTORIES.is_installed:
        return
    if "torch.distributed.tensor" in sys.modules:  # or else the program cannot be calling them
        patches.DISTRIBUTE_TENSOR.try_install(full_state.taking_our_layouts)
        patches.DTENSOR_FACTORIES.try_install(full_state.converting_placements)


def adapt_state_dict_calls() -> None:
    """Has `get_state_dict` and its kin prepare for sharded models."""
    patches.STATE_DICT_START.try_install(full_state.preparing_the_model)
    if not patches.STATE_DICT_START.is_installed:  # which would install these when they are due
        patches.FULL_STATE_DICTS.try_install(*full_state.full_state_wrappers())


def adapt_staging() -> None:
    patches.SCALAR_STAGING.try_install(full_state.copying_scalars)


base.adapters.on_creation = _for_any_tensor
base.adapters.on_creation_on_accelerator = _for_accelerator
base.adapters.on_becoming_a_parameter = adapt_state_dict_calls
base.adapters.on_layout_read = adapt_dtensor_functions
