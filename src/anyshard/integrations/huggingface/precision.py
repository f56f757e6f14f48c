"""Which of a checkpoint's tensors transformers would keep in float32, by its config.json."""

from __future__ import annotations

import copy
import json
import logging
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from anyshard.formats import huggingface
from anyshard.formats.stored import Stored
from anyshard.integrations.huggingface import diffusers_models, transformers_private
from anyshard.move.dtypes import named_dtype
from anyshard.rules import Rule, resolve
from anyshard.state import diffusers_private, float32

log = logging.getLogger("anyshard")


def float32_keys(
    keys: Collection[str], dtype: torch.dtype, files: Mapping[str, bytes], model: Any = None
) -> list[str]:
    """Those of `keys` that `from_pretrained(dtype=dtype)` would give float32.

    The model is of the class of `model`, or else the one that config.json among `files` names. Keys
    may be spelled as in memory or as in published files, and may have a prefix.
    """
    if dtype.itemsize > 2:
        return []
    dtype = dtype if dtype in float32.HALF_DTYPES else torch.bfloat16
    declared = [] if model is None else float32.kept_in(model, keys, dtype)
    if (blank := _blank(files, model, dtype)) is None:
        return float32.by_name(keys) if model is None else declared
    state = blank.state_dict(keep_vars=True)
    base = f"{blank.base_model_prefix}."
    kept = {
        _without_peft(key.removeprefix(base))
        for key, t in state.items()
        if t.dtype == torch.float32
    }
    transforms = transformers_private.load_transforms(blank) if kept else []

    def is_kept(key: str) -> bool:
        renamed = transformers_private.renamed(key, transforms)
        for name in {key, transformers_private.converter_of(renamed, transforms)[0]}:
            parts = _without_peft(name).split(".")
            if any(".".join(parts[at:]) in kept for at in range(len(parts))):
                return True
        return False

    return declared + [key for key in keys if kept and is_kept(key)]


def float32_keys_of(stored: Stored, rules: Sequence[Rule], dtype: str, folder: str) -> list[str]:
    """`float32_keys` of a checkpoint, before and after the rules, by config.json in `folder`."""
    keys = {**stored.shapes, **resolve(rules, stored.shapes).views}
    files = huggingface.companions(folder)
    if (settings := huggingface.diffusers_settings(files)) and named_dtype(dtype).itemsize <= 2:
        return diffusers_private.float32_keys(diffusers_models.class_in(settings), keys)
    return float32_keys(keys, named_dtype(dtype), files)


def _without_peft(key: str) -> str:
    """The key without the steps that PEFT adds."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", key)


def _blank(files: Mapping[str, bytes], model: Any, dtype: torch.dtype) -> Any:
    """The model on the meta device, with the dtypes of `from_pretrained`. None if it is unknown."""
    try:
        if model is not None:
            kind, config = type(model), copy.deepcopy(model.config)
        elif "model_type" in (settings := json.loads(files.get(huggingface.CONFIG, b"{}"))):
            import transformers

            config = transformers.AutoConfig.for_model(**settings)
            kind = getattr(transformers, next(iter(config.architectures or ()), "AutoModel"))
        else:
            return None
        with (
            torch.device("meta"),
            torch.random.fork_rng(()),
            warnings.catch_warnings(action="ignore"),
        ):
            return transformers_private.from_config(kind, config, dtype)
    except Exception as error:  # no transformers, or a model that it doesn't ship
        log.debug("transformers cannot say which tensors stay float32: %r", error)
        return None
