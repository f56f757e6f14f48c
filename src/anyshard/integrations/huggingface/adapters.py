"""PEFT models: the tensors and files of their adapters, and their merged weights."""

from __future__ import annotations

import copy
import json
import os
import re
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.loading.module_hooks import ModuleLoader
from anyshard.errors import CheckpointError, InvalidValueError, MismatchError, UnsupportedError
from anyshard.formats import huggingface
from anyshard.formats.stored import Stored
from anyshard.integrations.huggingface import transformers_private
from anyshard.runtime import module_private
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


def copied_from(key: str) -> str:
    """For a key within a module that an adapter trains a copy of, the original's key."""
    return re.sub(r"\.modules_to_save\.[^.]+\.", ".", key)


def is_saved_adapter(stored: Stored, load: ModuleLoader) -> bool:
    """Whether a checkpoint is an adapter's file, and not the model's state dict."""
    if os.path.basename(stored.location).startswith("adapter_model."):
        return True
    keys = set(map(load.key, load.state.values))
    return all(key.startswith(_PREFIX) for key in stored.tensors) and keys.isdisjoint(
        stored.tensors
    )


def saved_names(
    load: ModuleLoader, sources: Collection[str], settings: Mapping[str, bytes]
) -> tuple[dict[str, str], list[str]]:
    """The target's key for each tensor of an adapter's file, and the keys that no such file has."""
    model = module_private.bare_copy(tuned(load.module))
    keys = {id(tensor): load.key(name) for name, tensor in load.state.values.items()}
    _require_same_settings(model.peft_config[adapter := _active(model)], settings)
    with warnings.catch_warnings(action="ignore"):
        own, possible = (tensors_of(model, adapter, embeddings) for embeddings in (False, True))
    if not all(id(tensor) in keys for tensor in own.values()):
        raise UnsupportedError(
            "this kind of adapter computes what it saves; load it with PEFT's own load_adapter"
        )
    names = {name: keys[id(t)] for name, t in possible.items() if name in sources}
    base = {id(t) for t in model.state_dict(keep_vars=True).values()} - set(map(id, own.values()))
    return names, [load.key(name) for name, t in load.state.values.items() if id(t) in base]


def _require_same_settings(config: Any, settings: Mapping[str, bytes]) -> None:
    """Raises if the file and the model differ in settings that scale an adapter, such as alpha."""
    try:
        saved = dict(json.loads(settings.get(huggingface.ADAPTER_CONFIG, b"{}")))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{huggingface.ADAPTER_CONFIG} is corrupt: {error}") from None
    for name in ("lora_alpha", "alpha", "alpha_pattern", "use_rslora"):
        if (live := getattr(config, name, None)) != saved.get(name, live):
            raise MismatchError(f"the adapter was saved with {name}={saved[name]}, but has {live}")


def is_all_of(module: nn.Module) -> bool:
    """Whether a module that `is_peft` has no state besides that of the model with the adapters."""
    return len(module.state_dict()) == len(tuned(module).state_dict())


def _active(model: Any) -> str:
    names = model.active_adapters
    return str((names() if callable(names) else names)[0])


def merged(model: Any) -> nn.Module:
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
        for _, inner in transformers_private.models_in(model):
            inner.config = copy.deepcopy(inner.config)  # in which a merge may undo the ties
        for layer in [each for each in model.modules() if isinstance(each, BaseTunerLayer)]:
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
    for slots, key, tensor in places:
        is_sharded = as_local(tensor, key).sharding is not None
        whole = (tensor.full_tensor() if is_sharded else tensor).detach().clone()
        slots[key] = nn.Parameter(whole, False) if isinstance(tensor, nn.Parameter) else whole
    layer.merge()
    for slots, key, tensor in places:
        part = laid_out_like(tensor, slots[key])
        slots[key] = nn.Parameter(part, False) if isinstance(tensor, nn.Parameter) else part


def folder_of(place: str, adapter: str) -> str:
    return place if adapter == "default" else os.path.join(place, adapter)
