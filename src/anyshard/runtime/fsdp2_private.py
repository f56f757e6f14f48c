"""The private names through which PyTorch and others recognise and drive a module of FSDP2's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import nn
from torch.distributed import fsdp

from anyshard.errors import UnsupportedError
from anyshard.private_names import require

_CONTRACT = "torch.distributed._composable.contract"
STATE_KEY, REGISTRY_KEY = require(f"{_CONTRACT}:STATE_KEY"), require(f"{_CONTRACT}:REGISTRY_KEY")
RegistryItem = require(f"{_CONTRACT}:RegistryItem")

# PyTorch files a module's state under the function that its decorator was given.
_THEIR_FUNCTION: Any = fsdp.fully_shard
while hasattr(_THEIR_FUNCTION, "__wrapped__"):
    _THEIR_FUNCTION = _THEIR_FUNCTION.__wrapped__


class _NoParameterGroup:
    """Stands in for FSDP2's parameter groups, which our modules lack.

    PyTorch's methods loop over the groups, so with none they would silently do nothing.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "comm_ctx":  # `share_comm_ctx` only sets their streams
            self.__getattr__(name)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"this reads {name!r} of FSDP2's parameter groups, which a module that anyshard has "
            "sharded lacks. Call its own methods: module.reshard(), not FSDPModule.reshard(module)"
        )


class FSDPStateFacade:
    """What `fully_shard.state(module)` gives: as much of FSDP2's as pipeline schedules use."""

    all_states = ()  # a pipeline goes through these, and then calls the final callback
    _fsdp_param_group = _NoParameterGroup()  # its name up to PyTorch 2.11
    _fsdp_param_groups = (_fsdp_param_group,)

    def __init__(self, reduce: Callable[[], None]) -> None:
        self._comm_ctx = object()
        self._root_post_backward_final_callback = reduce

    @property
    def _state_ctx(self) -> FSDPStateFacade:
        return self

    def _pre_forward(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "PyTorch's register_fsdp_forward_method cannot drive a module that anyshard has "
            "sharded. Use anyshard.register_fsdp_forward_method, or call anyshard.patch_fsdp()"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"anyshard's fully_shard.state has no {name!r}, unlike FSDP2's")


def mark_sharded(module: nn.Module, state: FSDPStateFacade) -> None:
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


def is_rerun_by_hooks(module: Any) -> bool:
    """Whether `torch.distributed._composable.checkpoint` is recomputing this module."""
    states = vars(module).get(STATE_KEY, {}).values()
    return any(getattr(state, "enable_hook", None) is False for state in states)
