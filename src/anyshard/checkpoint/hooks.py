"""Tensors that a module's state_dict hooks put in place of its own, such as casts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.objects import memory_of
from anyshard.errors import InvalidValueError
from anyshard.formats.stored import StoredTensor
from anyshard.move.dtypes import named_dtype
from anyshard.state.walk import module_leaves


def copies(module: nn.Module, state: Mapping[str, Any]) -> list[str]:
    """The keys of tensors that reach the module only through its `load_state_dict`."""
    live, found = {*map(id, module.parameters()), *map(id, module.buffers())}, []
    for key, leaf in module_leaves(module, state, ()).items():
        if id(leaf.value) in live:
            continue
        if leaf.value.is_meta:
            raise InvalidValueError(
                f"a state_dict hook stands between {key!r} and the module's own tensor, which "
                "would stay on the meta device; call anyshard.materialize(model) before loading"
            )
        if leaf.is_copy or type(leaf.value) not in (torch.Tensor, nn.Parameter):
            found.append(key)
    return found


def widened(module: nn.Module, key: str, copy: torch.Tensor, saved: StoredTensor | None) -> Any:
    """The copy in a dtype that rounds nothing on the way. Rules may hide what is `saved`."""
    own: Any = module
    for step in key.split("."):
        own = getattr(own, step, None)
    dtype = named_dtype(saved.dtype) if saved else own.dtype if torch.is_tensor(own) else copy.dtype
    if dtype.is_floating_point and copy.is_floating_point() and dtype.itemsize >= copy.itemsize:
        return copy.detach().to(dtype)
    return copy


def hand_back(module: nn.Module, state: dict[str, Any], filled: Collection[str]) -> None:
    """Loads `state` into the module, which must take the `filled` copies."""
    result = module.load_state_dict(state, strict=False)
    if not (left := [key for key in getattr(result, "unexpected_keys", ()) if key in filled]):
        return
    again = module.state_dict(keep_vars=True)  # a tensor that it keeps unregistered is no copy
    if lost := [key for key in left if memory_of(again[key], key) != memory_of(state[key], key)]:
        raise InvalidValueError(
            f"{type(module).__name__} is only partly loaded: a state_dict hook makes {lost[:12]}, "
            "and its load_state_dict does not take them back; register a hook that does"
        )
