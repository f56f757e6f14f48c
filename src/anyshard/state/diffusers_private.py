"""The private names of diffusers that describe a live model. It never imports diffusers."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

# The names that attention's layers had in early releases, as Stable Diffusion's VAEs have them.
_OLD_LAYERS = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def is_model(value: Any) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(value, modeling.ModelMixin)


def has_models(module: nn.Module) -> bool:
    return "diffusers" in sys.modules and any(map(is_model, module.modules()))


def block_classes(model: Any) -> set[str]:
    """The names of the classes of its repeated blocks."""
    return {*(model._no_split_modules or ()), *(getattr(model, "_repeated_blocks", None) or ())}


def float32_keys(model: Any, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that a model, or its class, keeps in float32 whatever its dtype."""
    declared = model._keep_in_fp32_modules or ()
    names = {declared} if isinstance(declared, str) else set(declared)
    return [key for key in keys if names.intersection(key.split("."))]


def renamed_tensors(module: nn.Module) -> list[tuple[str, str, str]]:
    """Each submodule's path, with a tensor's name within it in old files, and now."""
    return [
        (path, f"{old}.{kind}", f"{new}.{kind}")
        for path, each in module.named_modules()
        if getattr(each, "_from_deprecated_attn_block", False)
        for old, new in _OLD_LAYERS.items()
        for kind in ("weight", "bias")
    ]
