"""The names, shapes and dtypes that tensors get in a file, after the rules and a cast."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from anyshard.checkpoint.read import check_cast, common_dtype
from anyshard.errors import InvalidTypeError, MismatchError, list_problems
from anyshard.formats.model_writer import with_stated_dtype
from anyshard.formats.safetensors import Item
from anyshard.move.dtypes import dtype_name, named_dtype
from anyshard.rules import Rule, View, resolve
from anyshard.rules.transforms import Transforms, is_quantised, real_sources
from anyshard.state import casts
from anyshard.state.transforms import infer_dtypes, result_specs


def checked_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise InvalidTypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    return dtype_name(dtype)


def output_items(
    tensors: Mapping[str, Any],
    rules: Sequence[Rule],
    cast: str | None,
    uncast: Container[str] = (),
    float32: Container[str] = (),
) -> tuple[dict[str, View], list[Item], Transforms]:
    """What the rules and the cast make of tensors, each with a `shape`, `dtype` and `owner`.

    Keys in `float32`, as they are before or after the rules, are cast to that instead.
    """
    found = resolve(rules, {key: tensor.shape for key, tensor in tensors.items()})
    if found.problems:
        raise MismatchError(list_problems("the rules do not fit:", found.problems))
    transforms = infer_dtypes(
        found.transforms, tensors, [(view, None) for view in found.views.values()]
    )
    sources = {**tensors, **result_specs(transforms)}
    dtypes = {k: {dtype_name(sources[s].dtype) for s in v.sources} for k, v in found.views.items()}
    quantised = casts.quantised({key: min(each, default="") for key, each in dtypes.items()})
    at_source = casts.quantised({key: tensor.dtype for key, tensor in tensors.items()})
    items = []
    for key, view in found.views.items():
        is_kept = key in uncast or key in quantised or is_quantised(view, transforms)
        is_kept = is_kept or not at_source.isdisjoint(view.sources)
        wanted, before = None if is_kept else cast, dtypes[key]
        if wanted and any(name in float32 for name in (key, *real_sources(view, transforms))):
            wanted = "float32"
        after = common_dtype(key, {wanted if wanted and _is_castable(d) else d for d in before})
        items.append(Item(key, after, view.shape))
        for name in before:
            check_cast(key, named_dtype(name), named_dtype(after))
    return found.views, items, transforms


def _is_castable(name: str) -> bool:
    return named_dtype(name).is_floating_point


def with_dtype(
    extras: Mapping[str, bytes], items: Sequence[Item], cast: str | None
) -> dict[str, bytes]:
    """`extras` with a config.json that agrees with the dtypes of these tensors."""
    is_quantised = bool(casts.quantised({item.name: item.dtype for item in items}))
    return with_stated_dtype(extras, items, cast, is_quantised)
