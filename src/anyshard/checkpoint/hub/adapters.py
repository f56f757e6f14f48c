"""PEFT models: the tensors and files of their adapters, and their merged weights."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.hub import transformers_private as theirs
from anyshard.checkpoint.modules import ModuleLoad
from anyshard.errors import InvalidValueError
from anyshard.runtime import module_private
from anyshard.state.transfer import full_state_dict
from anyshard.state.walk import ModuleState
from anyshard.tensor.local import as_local, laid_out_like

_PREFIX = "base_model.model."  # of the keys in an adapter's file


def is_peft(module: nn.Module) -> bool:
    """Whether it is, or wraps, a model with adapters: PEFT's own class, or one of transformers."""
    return "peft" in sys.modules and tuned(module) is not None


def tuned(module: nn.Module) -> Any:
    """The outermost module that has adapters, if any."""
    found = (m for m in module.modules() if "peft_config" in vars(m) or _is_peft_model(m))
    return next(found, None)


def _is_peft_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)


def without_tuner(key: str) -> str:
    """The key that a weight had before an adapter was put around its layer."""
    return key.replace(".base_layer.", ".").replace(".original_module.", ".")


def tensors_of(model: Any, adapter: str, embeddings: bool | str = "auto") -> dict[str, Any]:
    """What an adapter's file holds. `model` is a `bare_copy`."""
    from peft import get_peft_model_state_dict  # type: ignore[import-not-found]

    state = model.state_dict(keep_vars=True)
    stand_ins = {
        key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in state.items()
    }
    real = {id(stand_ins[key]): tensor for key, tensor in state.items()}
    options = {"adapter_name": adapter, "save_embedding_layers": embeddings}
    found = get_peft_model_state_dict(model, stand_ins, **options)
    if all(id(tensor) in real for tensor in found.values()):
        found = {key: real[id(tensor)] for key, tensor in found.items()}
    else:  # this kind of adapter computes what it saves
        found = get_peft_model_state_dict(model, state, **options)
    return {("" if _is_peft_model(model) else _PREFIX) + key: t for key, t in found.items()}


def write_settings(model: Any, adapter: str, folder: str) -> None:
    """Writes the configuration that `save_pretrained` would."""
    config, mapping = copy.deepcopy(model.peft_config[adapter]), None
    if _is_peft_model(model):
        base, config.inference_mode = model.get_base_model(), True
        if config.base_model_name_or_path is None:
            config.base_model_name_or_path = getattr(base, "name_or_path", None) or None
        if config.task_type is None:
            kind = type(base)
            mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    config.save_pretrained(folder, auto_mapping_dict=mapping)


def saved_names(load: ModuleLoad, sources: Collection[str]) -> dict[str, str] | None:
    """If the sources are an adapter's file, the target's key for each. Else None."""
    if not is_peft(load.module) or not all(key.startswith(_PREFIX) for key in sources):
        return None
    if not {load.key(name) for name in load.state.values}.isdisjoint(
        key for key in sources if is_adapters(load, key)
    ):
        return None  # it is the model's state dict
    model = module_private.bare_copy(tuned(load.module))
    keys = {id(tensor): load.key(name) for name, tensor in load.state.values.items()}
    with warnings.catch_warnings(action="ignore"):
        held = tensors_of(model, _active(model), embeddings=True)
    names = {name: keys[id(t)] for name, t in held.items() if name in sources and id(t) in keys}
    return names or None


def is_adapters(load: ModuleLoad, key: str) -> bool:
    """Whether a key is that of a tensor of the active adapter."""
    return _active(tuned(load.module)) in key.split(".")


def _active(model: Any) -> str:
    names = model.active_adapters
    return str((names() if callable(names) else names)[0])


def merged(model: Any, group: Any) -> nn.Module:
    """The base model with its active adapters merged in. `model` is a `bare_copy`. Collective.

    One layer at a time is gathered and merged by PEFT itself, and each rank keeps its part.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer  # type: ignore[import-not-found]

    if not _is_peft_model(model) or not hasattr(model.base_model, "merge_and_unload"):
        raise InvalidValueError(
            "merge=True needs a PeftModel whose adapter changes weights, such as LoRA; export "
            "this one without it"
        )
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for _, inner in theirs.models_in(model):
            inner.config = copy.deepcopy(inner.config)  # in which a merge may undo the ties
        for layer in [each for each in model.modules() if isinstance(each, BaseTunerLayer)]:
            _merge(layer, group)
        for _, inner in theirs.models_in(model):
            state, ties = ModuleState(inner).values, theirs.declared_ties(inner)
            state = {without_tuner(key): tensor for key, tensor in state.items()}
            if any(state.get(key) is not state.get(source) for key, source in ties.items()):
                inner.config.tie_word_embeddings = False
                ties.clear()
        unloaded: nn.Module = model.base_model.merge_and_unload()  # finds all merged
    return unloaded


def _merge(layer: Any, group: Any) -> None:
    places = [
        (slots, key, tensor)
        for module in layer.modules()
        for slots in module_private.tensor_slots(module)
        for key, tensor in slots.items()
        if tensor is not None
    ]
    wholes = full_state_dict([tensor for _, _, tensor in places], None, group=group)
    for (slots, key, tensor), whole in zip(places, wholes, strict=True):
        whole = whole.to(as_local(tensor, key).device)
        slots[key] = nn.Parameter(whole, False) if isinstance(tensor, nn.Parameter) else whole
    layer.merge()
    for slots, key, tensor in places:
        part = laid_out_like(tensor, slots[key])
        slots[key] = nn.Parameter(part, False) if isinstance(tensor, nn.Parameter) else part


def folder_of(place: str, adapter: str) -> str:
    return place if adapter == "default" else os.path.join(place, adapter)
