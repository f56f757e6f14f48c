"""The tensors that a `dtype=` of 16 bits must leave in float32, as transformers does.

A router's bias of 8, 8.005 and 8.01 is three times 8 in bfloat16, and the router is then another.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from anyshard.state import diffusers_private, transformers_private
from anyshard.state.walk import ModuleState, children_of

HALF_DTYPES = (torch.bfloat16, torch.float16)

_ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


def kept_in(state: Any, keys: Iterable[str], dtype: torch.dtype) -> list[str]:
    """Those of a state's `keys`, spelled without wrappers, that its models keep in float32.

    If it has no transformers model, it goes `by_name`.
    """
    if not (models := models_in(state)):
        return by_name(keys := list(keys)) + kept_by_diffusers(state, keys)
    patterns = [(at, transformers_private.float32_keys(model, dtype)) for at, model in models]
    return [
        key
        for key in keys
        if any(key.startswith(at) and kept.search(key.removeprefix(at)) for at, kept in patterns)
    ]


def kept_by_diffusers(state: Any, keys: Collection[str]) -> list[str]:
    """Those of a state's `keys` that the diffusers models in it keep in float32."""
    if not isinstance(state, nn.Module):
        children = (children_of(state) or {}).values()
        return [key for child in children for key in kept_by_diffusers(child, keys)]
    models = filter(diffusers_private.is_model, state.modules())
    return [key for model in models for key in diffusers_private.float32_keys(model, keys)]


def by_name(keys: Iterable[str]) -> list[str]:
    """The routers' biases among `keys`, for weights that come with nothing to say what they are."""
    return [key for key in keys if key.endswith(_ROUTER_BIASES)]


def models_in(state: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """The transformers models in a state, each with the prefix of its keys."""
    if not isinstance(state, nn.Module):
        children = (children_of(state) or {}).items()
        return [each for name, child in children for each in models_in(child, f"{prefix}{name}.")]
    if not (found := list(transformers_private.models_in(state))):
        return []
    opened = ModuleState(state)
    return [(prefix + opened.bare_prefix(name), model) for name, model in found]
