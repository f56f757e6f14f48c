"""The folders that other trainers write. Each module says which boxes lie where in one format."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from anyshard.formats import pytorch
from anyshard.formats.runs import deepspeed, megatron, rank_files
from anyshard.formats.stored import Stored


def open_run(folder: str, names: Collection[str]) -> Stored | None:
    """The checkpoint in a folder with these files, if it is of one of these formats."""
    for format in (deepspeed, megatron, rank_files):
        if (stored := format.open_folder(folder, names)) is not None:
            found: Stored = stored
            return found
    return None


def open_dcp(folder: str, names: Collection[str]) -> Stored:
    """A DCP folder with these files, which Megatron may have written."""
    return megatron.read(folder) if megatron.is_iteration(names) else pytorch.read_dcp(folder)


def model_within(stored: Stored, config: Mapping[str, Any] | None) -> Stored:
    """Just its weights. Given a Hugging Face `config`, Megatron's get that model's names."""
    if stored.weights_key is not None:
        return stored.entry(stored.weights_key)
    if config is not None and megatron.has_megatrons_names(stored):
        return megatron.as_huggingface(stored, config)
    return stored
