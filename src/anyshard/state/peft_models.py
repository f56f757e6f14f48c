"""Finds PEFT models, and merges their adapters into copies of their sharded weights."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard.errors import InvalidValueError
from anyshard.runtime import module_private
from anyshard.state import transformers_private
from anyshard.state.lora_layers import AdaptedWeight, LoraTensors, adapted_weight
from anyshard.state.walk import ModuleState
from anyshard.tensor.local import as_local, laid_out_like


def is_peft(module: nn.Module) -> bool:
    """Whether it is, or wraps, a model with adapters: PEFT's own class, or one of transformers."""
    return "peft" in sys.modules and tuned(module) is not None


def tuned(module: nn.Module) -> Any:
    """The outermost module that has adapters, if any."""
    found = (m for m in module.modules() if "peft_config" in vars(m) or is_peft_model(m))
    return next(found, None)


def is_peft_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)


def without_tuner(key: str) -> str:
    """The key that a weight had before an adapter was put around its layer."""
    return key.replace(".base_layer.", ".").replace(".original_module.", ".")


def is_all_of(module: nn.Module) -> bool:
    """Whether a module that `is_peft` has no state besides that of the model with the adapters."""
    own, inner = module.state_dict(keep_vars=True), tuned(module)
    return inner is module or len(own) == len(inner.state_dict(keep_vars=True))


def merged(model: Any, put_off: list[AdaptedWeight] | None = None) -> nn.Module:
    """The base model with its active adapters merged in. `model` is a `bare_copy`. Collective.

    One layer at a time is gathered and merged by PEFT itself, and each rank keeps its part. Given
    the list `put_off`, LoRA's layers are added to that instead, and keep their base weights.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer  # type: ignore[import-not-found]

    if not is_peft_model(model) or not hasattr(model.base_model, "merge_and_unload"):
        raise InvalidValueError(
            "merge=True needs a PeftModel whose adapter changes weights, such as LoRA; leave "
            "it out for this one"
        )
    layers = [each for each in model.modules() if isinstance(each, BaseTunerLayer)]
    if any(
        each.merged and set(each.active_adapters) - set(each.merged_adapters) for each in layers
    ):
        raise InvalidValueError(
            "one of the model's adapters is merged, so it doesn't compute with the others that are "
            "active, but merge=True would add them. Call unmerge_adapter() first"
        )
    if any(layer.disable_adapters for layer in layers):
        raise InvalidValueError(
            "the model's adapters are disabled, so merge=True would give weights that it doesn't "
            "compute with. Enable them first"
        )
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for _, inner in transformers_private.models_in(model):
            inner.config = copy.deepcopy(inner.config)  # in which a merge may undo the ties
        for layer in layers:
            if put_off is not None and (weight := adapted_weight(layer)) is not None:
                layer.merged_adapters += layer.active_adapters
                put_off.append(weight)
            else:
                _merge(layer)
        for _, inner in transformers_private.models_in(model):
            state, ties = ModuleState(inner).values, transformers_private.declared_ties(inner)
            state = {without_tuner(key): tensor for key, tensor in state.items()}
            if any(state.get(key) is not state.get(source) for key, source in ties.items()):
                inner.config.tie_word_embeddings = False
                ties.clear()
        unloaded: nn.Module = model.base_model.merge_and_unload()  # finds all merged
    return unloaded


def _merge(layer: Any) -> None:
    places = [
        (slots, key, tensor)
        for module in layer.modules()
        for slots in module_private.tensor_slots(module)
        for key, tensor in slots.items()
        if tensor is not None
    ]
    if any(hasattr(tensor, "quant_storage") for _, _, tensor in places):
        raise InvalidValueError(
            "merge=True cannot merge into the 4-bit weights of bitsandbytes. Export the adapter, "
            "and load it onto a base model that is not quantised"
        )
    for slots, key, tensor in places:
        is_sharded = as_local(tensor, key).sharding is not None
        whole = (tensor.full_tensor() if is_sharded else tensor).detach().clone()
        slots[key] = nn.Parameter(whole, False) if isinstance(tensor, nn.Parameter) else whole
    layer.merge()
    for slots, key, tensor in places:
        part = laid_out_like(tensor, slots[key])
        slots[key] = nn.Parameter(part, False) if isinstance(tensor, nn.Parameter) else part


def merged_state(state: Any) -> tuple[Any, dict[str, list[LoraTensors]]]:
    """`state` with each PEFT model in it `merged`, while its own stay as they are. Collective.

    LoRA adapters are not merged yet. They come with it, by the keys of their weights.
    """
    count, adapters = 0, dict[str, list[LoraTensors]]()

    def visit(value: Any, prefix: str) -> Any:
        nonlocal count
        if isinstance(value, Mapping):
            return {key: visit(item, f"{prefix}{key}.") for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(visit(item, f"{prefix}{at}.") for at, item in enumerate(value))
        if not isinstance(value, nn.Module) or not is_peft(value):
            return value
        count += 1
        if not is_all_of(value):  # which also puts a sharded model's shards in place
            raise InvalidValueError(
                f"merge=True needs a PEFT model with no weights around it: got a "
                f"{type(value).__name__}. Pass its parts in a dict"
            )
        put_off: list[AdaptedWeight] = []
        base = merged(module_private.bare_copy(tuned(value)), put_off)
        paths = {module: path for path, module in base.named_modules()}
        for module, name, some in put_off:
            if some and module in paths:  # or it lay in a module that has been replaced
                adapters.setdefault(f"{prefix}{paths[module]}.{name}", []).extend(some)
        return base

    result = visit(state, "")
    if not count:
        raise InvalidValueError(f"merge=True needs a PEFT model: got {type(state).__name__}")
    return result, adapters
