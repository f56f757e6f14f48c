"""Tells, by its keys, a PEFT model that was published to an engine with no place for adapters."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from anyshard.rules import Resolution, View
from anyshard.rules.transforms import real_sources

REMEDY = (
    "The publication has a PEFT adapter, and the subscriber has no place for it. "
    "publish(model, merge=True) serves the base weights with the adapter merged in"
)

_LORA = re.compile(r"(^|\.)lora_(embedding_)?[AB]\b")


def among(keys: Iterable[str]) -> list[str]:
    """The keys of adapters' tensors: LoRA's, and all that lie beside a `base_layer`."""
    listed = list(keys)
    layers = {key.partition(".base_layer.")[0] for key in listed if ".base_layer." in key}

    def is_beside_a_base_layer(key: str) -> bool:
        dots = (at for at, mark in enumerate(key) if mark == ".")
        return ".base_layer." not in key and any(key[:at] in layers for at in dots)

    return [key for key in listed if _LORA.search(key) or (layers and is_beside_a_base_layer(key))]


def after_rules(
    published: Iterable[str], views: Mapping[str, View], found: Resolution
) -> list[str]:
    """Those of `views` that the rules have made of an adapter's tensors, under whatever name."""
    if not (adapters := set(among(published))):
        return []
    return [
        key
        for key, view in views.items()
        if not adapters.isdisjoint(real_sources(view, found.transforms))
    ]
