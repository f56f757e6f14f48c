"""The private names of transformers by which it renames and converts weights."""

from __future__ import annotations

import copy
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from anyshard.state.transformers_private import declared_ties as declared_ties
from anyshard.state.transformers_private import float32_keys
from anyshard.state.transformers_private import models_in as models_in


def load_transforms(model: Any) -> list[Any]:
    """What `from_pretrained` would apply. Before transformers 5 there is no such table."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:
        return []
    return list(get_model_conversion_mapping(model))


def save_transforms(model: Any) -> list[Any]:
    """What `save_pretrained` would apply: the reverse of what loaded the model, or would have."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange
    except ImportError:
        return []
    if (used := getattr(model, "_weight_conversions", None)) is None:
        table = get_model_conversion_mapping(model, add_legacy=False)
        used = [each for each in table if not isinstance(each, PrefixChange)]
    return [each.reverse_transform() for each in reversed(used)]


def remember(model: Any, transforms: Iterable[Any]) -> None:
    """Has a later save undo the transforms that a load has used."""
    model._weight_conversions = [each for each in transforms if each.was_used()]


def in_order(keys: Iterable[str]) -> list[str]:
    """Sorts keys with their numbers by value, which is the order in which experts are stacked."""
    try:
        from transformers.core_model_loading import dot_natural_key
    except ImportError:
        return list(keys)
    return sorted(keys, key=dot_natural_key)


def renamed(key: str, transforms: Iterable[Any]) -> str:
    for each in transforms:
        if not hasattr(each, "operations"):
            key = each.rename_source_key(key)[0]
    return key


def converter_of(key: str, transforms: Iterable[Any]) -> tuple[str, Any, str]:
    """The key of the first result, the converter that takes `key` if any, and by which pattern."""
    for each in transforms:
        if hasattr(each, "operations"):
            result, pattern = each.rename_source_key(key)
            if pattern is not None:
                return result, each, pattern
    return key, None, ""


def convert(
    converter: Any, model: Any, first: str, inputs: Iterable[tuple[str, str, torch.Tensor]]
) -> dict[str, torch.Tensor]:
    """Runs a converter on inputs, each with its key and its pattern."""
    converter = copy.deepcopy(converter)
    for key, pattern, tensor in inputs:
        converter.add_tensor(first, key, pattern, tensor)
    results = converter.convert(first, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"({pattern})" for pattern in patterns) or "(?!)")


def stale_keys(model: Any) -> re.Pattern[str]:
    """Finds the keys that old files have, and that the model has said it does without."""
    buffers = [name for name, _ in model.named_buffers()]
    ends = [
        e for e in ("rotary_emb.inv_freq", "position_ids") if any(n.endswith(e) for n in buffers)
    ]
    declared = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return _any_of([*declared, *(rf"(^|\.){re.escape(end)}$" for end in ends)])


def optional_keys(model: Any) -> re.Pattern[str]:
    """Finds the keys that a file need not have."""
    return _any_of(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def unsaved_keys(model: Any) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_save", None) or ())


def choose_attention(config: Any, implementation: str) -> None:
    config._attn_implementation = implementation


def block_classes(model: Any) -> set[str]:
    """The names of the classes of its repeated blocks."""
    return {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}


def from_config(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """A model of a class, or of what an Auto class picks, with the dtypes of `from_pretrained`."""
    model = (getattr(kind, "from_config", None) or kind._from_config)(config, dtype=dtype)
    kept = float32_keys(model, dtype)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if kept.search(key) and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    return model


@contextmanager
def folder_of(files: Mapping[str, bytes]) -> Iterator[str]:
    """A temporary folder with these files, since transformers reads settings only from files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        yield folder


def generation_settings(model: Any, files: Mapping[str, bytes]) -> Any:
    """The generation settings from generation_config.json, or from an old model's config.json."""
    legacy = {"config_file_name": "config.json", "_from_model_config": True}
    with folder_of(files) as folder:
        options = {} if "generation_config.json" in files else legacy
        return type(model.generation_config).from_pretrained(folder, **options)


def save_code(model: Any, folder: str, config: Any) -> None:
    """Copies the source of a model that transformers doesn't ship."""
    if getattr(model, "_auto_class", None) is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
