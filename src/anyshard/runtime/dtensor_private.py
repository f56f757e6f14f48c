"""The private PyTorch names behind DTensor's dispatch and its checkpoints' state dicts."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch._library.simple_registry import GenericTorchDispatchRuleHolder as _Rules

Decorator = Callable[[Any], Any]

# The frames between an operator's caller and the lookup of its rule.
RULE_LOOKUP_DEPTH = 2


def wrap_rule_lookup(decorator: Decorator) -> None:
    """Decorates `find(rules, cls)`, the only Python code that sees every operator on a DTensor.

    `rules` stands for the operator. The result is None, or a function of `(cls, func, types, args,
    kwargs)` that runs in the operator's place.
    """
    rules: Any = _Rules
    rules.find = decorator(rules.find)


def frameless(func: Any) -> Callable[..., Any]:
    """An operator, to be called with no Python frame of its own."""
    run: Callable[..., Any] = func._op
    return run


def wrap_start(api: ModuleType, decorator: Decorator) -> None:
    """Decorates `start(model, ...)`, with which every call that gets or sets a state begins."""
    _wrap(api, "_verify_options", decorator)


def wrap_gather(api: ModuleType, decorator: Decorator) -> None:
    """Decorates `gather(state, *, cpu_offload, ranks_only)`, which makes a full state dict."""
    _wrap(api, "_gather_state_dict", decorator)


def wrap_broadcast(api: ModuleType, decorator: Decorator) -> None:
    """Decorates `broadcast(full, local, ...)`, which puts rank 0's values in `local`."""
    _wrap(api, "_broadcast_state_dict", decorator)


def wrap_arrival(decorator: Decorator) -> None:
    """Decorates `arrival(local, keys, ...)`, which `broadcast` calls when some keys have come."""
    from torch.distributed import _state_dict_utils

    _wrap(_state_dict_utils, "_distribute_tensors", decorator)


def wrap_distribute(api: ModuleType, decorator: Decorator) -> None:
    """Decorates `distribute(full, local, ...)`, which puts this rank's own values in `local`."""
    _wrap(api, "_distribute_state_dict", decorator)


def wrap_allocate(staging: ModuleType, decorator: Decorator) -> None:
    """Decorates `allocate(state, ...)`, which makes the tensors that `async_save` copies to."""
    _wrap(staging, "_create_cpu_state_dict", decorator)


def wrap_factory(package: ModuleType, decorator: Decorator) -> None:
    """Decorates `make(..., placements=)`, which `zeros`, `randn` and the like call."""
    _wrap(package._api, "_dtensor_init_helper", decorator)


def _wrap(module: ModuleType, name: str, decorator: Decorator) -> None:
    setattr(module, name, decorator(getattr(module, name)))


def is_in_function() -> bool:
    """Whether this is the forward of a custom autograd Function, which runs without gradients."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def is_parameter(subclass: torch.Tensor) -> bool:
    """As `isinstance(subclass, nn.Parameter)`, but quick."""
    return "_is_param" in vars(subclass)
