"""Reads PEFT's LoRA layers, so that their merge can be computed a block at a time."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from anyshard.move.dtypes import dtype_name
from anyshard.rules.transforms import WIDE
from anyshard.tensor import quantised


class LoraTensors(NamedTuple):
    """As `rules.lora.Lora`, with tensors in the place of keys."""

    a: torch.Tensor
    b: torch.Tensor
    scaling: float
    order: Literal["outputs first", "inputs first"]
    magnitudes: torch.Tensor | None = None


class AdaptedWeight(NamedTuple):
    """A parameter of a module, and the adapters that have yet to be merged into it."""

    module: nn.Module
    name: str
    adapters: list[LoraTensors]


def adapted_weight(layer: Any) -> AdaptedWeight | None:
    """What merging this tuner layer would do, or None if only PEFT itself can tell."""
    kind = type(layer).__name__
    if type(layer).__module__ != "peft.tuners.lora.layer":
        return None
    if kind not in ("Linear", "Embedding", "ParamWrapper"):
        return None
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    weight = getattr(base, name)
    is_plain = dtype_name(weight.dtype) in WIDE and not quantised.is_quantised(weight)
    if not is_plain or hasattr(weight, "quant_storage") or not isinstance(weight, nn.Parameter):
        return None
    own = layer.lora_embedding_A if kind == "Embedding" else layer.lora_A
    names = [each for each in layer.active_adapters if each in own]
    is_alone = len(names) == 1 and not layer.merged_adapters
    adapters = []
    for each in (each for each in names if each not in layer.merged_adapters):
        if (adapter := _adapter(layer, each, weight.ndim, is_alone)) is None:
            return None
        adapters.append(adapter)
    return AdaptedWeight(base, name, adapters)


def _adapter(layer: Any, name: str, ndim: int, is_alone: bool) -> LoraTensors | None:
    scaling, variant = float(layer.scaling[name]), layer.lora_variant.get(name)
    if name in layer.lora_embedding_A:
        a, b = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
        return LoraTensors(a, b, scaling, "inputs first") if variant is None else None
    if layer.lora_bias[name]:
        return None
    is_turned = layer.fan_in_fan_out
    if ndim == 3:
        is_swapped = getattr(layer, "_did_swap_in_out_features", None)
        if is_swapped is None or layer.num_experts == 1:
            return None
        is_turned = not is_swapped
    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
    if variant is None:
        return LoraTensors(a, b, scaling, "inputs first" if is_turned else "outputs first")
    if type(variant).__name__ == "DoraLinearVariant" and is_alone and not is_turned:
        return LoraTensors(a, b, scaling, "outputs first", layer.lora_magnitude_vector[name].weight)
    return None
