"""The private names through which PyTorch and others recognise and drive a module of FSDP2's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY, RegistryItem

from anyshard.errors import UnsupportedError

# PyTorch files a module's state under the function that its decorator was given.
_THEIR_FUNCTION: Any = fsdp.fully_shard
while hasattr(_THEIR_FUNCTION, "__wrapped__"):
    _THEIR_FUNCTION = _THEIR_FUNCTION.__wrapped__


class State:
    """What `fully_shard.state(module)` gives: as much of FSDP2's as pipeline schedules use."""

    all_states = ()  # a pipeline goes through these, and then calls the final callback

    def __init__(self, reduce: Callable[[], None]) -> None:
        self._comm_ctx = object()
        self._root_post_backward_final_callback = reduce

    @property
    def _state_ctx(self) -> State:
        return self

    @property
    def _fsdp_param_groups(self) -> tuple[()]:
        _refuse_groups(sys._getframe(1).f_code.co_name)
        return ()

    @property
    def _fsdp_param_group(self) -> None:
        """Its name up to PyTorch 2.11."""
        _refuse_groups(sys._getframe(1).f_code.co_name)

    def _pre_forward(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "PyTorch's register_fsdp_forward_method cannot drive a module that anyshard has "
            "sharded. Use anyshard.register_fsdp_forward_method, or call anyshard.patch_fsdp()"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"anyshard's fully_shard.state has no {name!r}, unlike FSDP2's")


def _refuse_groups(caller: str) -> None:
    """PyTorch's methods loop over the groups, so with none they would silently do nothing."""
    if caller != "share_comm_ctx":  # which only sets their streams
        raise UnsupportedError(
            f"{caller} reads FSDP2's parameter groups, which a module that anyshard has sharded "
            "lacks. Call its own methods: module.reshard(), not FSDPModule.reshard(module)"
        )


def mark_sharded(module: nn.Module, state: State) -> None:
    vars(module).setdefault(STATE_KEY, {})[_THEIR_FUNCTION] = state
    vars(module).setdefault(REGISTRY_KEY, {})["fully_shard"] = RegistryItem()


def state_of(module: nn.Module) -> Any:
    """Its FSDP state, ours or FSDP2's. None if it has not been sharded."""
    return vars(module).get(STATE_KEY, {}).get(_THEIR_FUNCTION)


def mark_managed(modules: Iterable[nn.Module]) -> None:
    """By the first mark, `generate` in transformers keeps all ranks going until the last ends.

    `torch.compile` refuses a module that has it without the second.
    """
    for module in modules:
        vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


def is_called_by_schedule() -> bool:
    """Whether the caller's caller is one of PyTorch's pipeline schedules."""
    return sys._getframe(2).f_globals.get("__name__") == "torch.distributed.pipelining.schedules"


def is_rerun_by_hooks(module: Any) -> bool:
    """Whether `torch.distributed._composable.checkpoint` is recomputing this module."""
    states = vars(module).get(STATE_KEY, {}).values()
    return any(getattr(state, "enable_hook", None) is False for state in states)
