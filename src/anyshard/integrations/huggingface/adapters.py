"""PEFT models: the tensors and files of their adapters."""

from __future__ import annotations

import copy
import os
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.loading.module_hooks import ModuleLoader
from anyshard.errors import MismatchError, UnsupportedError
from anyshard.formats.stored import Stored
from anyshard.integrations.huggingface import adapter_settings
from anyshard.runtime import module_private
from anyshard.state.peft_models import is_peft_model, tuned

_PREFIX = "base_model.model."  # of the keys in an adapter's file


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
    return {("" if is_peft_model(model) else _PREFIX) + key: t for key, t in found.items()}


def write_settings(model: Any, adapter: str, folder: str) -> None:
    """Writes the configuration that `save_pretrained` would."""
    config, mapping = copy.deepcopy(model.peft_config[adapter]), None
    if is_peft_model(model):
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
    adapter_settings.require_same(model.peft_config[adapter := _active(model)], settings)
    _require_unmerged(model)
    with warnings.catch_warnings(action="ignore"):
        own, possible = (tensors_of(model, adapter, embeddings) for embeddings in (False, True))
    if not all(id(tensor) in keys for tensor in own.values()):
        raise UnsupportedError(
            "this kind of adapter computes what it saves; load it with PEFT's own load_adapter"
        )
    names = {name: keys[id(t)] for name, t in possible.items() if name in sources}
    base = {id(t) for t in model.state_dict(keep_vars=True).values()} - set(map(id, own.values()))
    return names, [load.key(name) for name, t in load.state.values.items() if id(t) in base]


def check_base_load(module: nn.Module) -> None:
    """Raises if a base model's own weights would undo what an adapter has done to this one's."""
    _require_unmerged(module)
    for config in tuned(module).peft_config.values():
        if name := adapter_settings.base_changing_initialiser(config):
            raise MismatchError(
                f"init_lora_weights={name!r} has changed this model's base weights to go with its "
                "adapter, and the file's would undo that. Load the base model first, and call "
                "get_peft_model afterwards"
            )


def _require_unmerged(model: nn.Module) -> None:
    if any(vars(layer).get("merged_adapters") for layer in model.modules()):
        raise MismatchError(
            "the model's adapter is merged into its base weights, so neither can be loaded alone; "
            "call unmerge_adapter() first"
        )


def _active(model: Any) -> str:
    names = model.active_adapters
    return str((names() if callable(names) else names)[0])


def folder_of(place: str, adapter: str) -> str:
    return place if adapter == "default" else os.path.join(place, adapter)
