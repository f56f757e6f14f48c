"""The private names of transformers that say what a live model ties, and keeps in float32."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def models_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost transformers models, each with its prefix. It never imports transformers."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return
    if isinstance(module, modeling.PreTrainedModel):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from models_in(child, f"{prefix}{name}.")


def declared_ties(model: Any) -> dict[str, str]:
    """For each key that `from_pretrained` ties, the key of its source."""
    tied = getattr(model, "all_tied_weights_keys", None)
    return tied if isinstance(tied, dict) else {}


def float32_keys(model: Any, dtype: torch.dtype) -> re.Pattern[str]:
    """Finds the keys that `from_pretrained(dtype=dtype)` keeps in float32."""
    plan = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else {}
    return re.compile("|".join(pattern.replace("*", ".*") for pattern in plan) or "(?!)")
