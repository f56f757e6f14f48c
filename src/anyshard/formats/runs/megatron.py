"""Megatron's `torch_dist` checkpoints: a DCP folder, and `common.pt` with the plain values."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from anyshard.errors import InvalidValueError, MissingFileError, first_few, list_problems
from anyshard.formats import huggingface, pytorch, tree, values
from anyshard.formats.archive import Archive, parsing
from anyshard.formats.runs import rank_files
from anyshard.formats.storage import inside, read_whole, storage_of
from anyshard.formats.stored import Stored, UnreadableError
from anyshard.formats.viewed import viewed
from anyshard.rules import resolve
from anyshard.rules.megatron import EMBEDDING, ModelSizes, rules_to_huggingface

FORMAT = "megatron"

_TRACKER = "latest_checkpointed_iteration.txt"
_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
# Settings that change what a weight means, in ways that its shape doesn't show.
_OTHER_MEANINGS = ("apply_layernorm_1p", "layernorm_zero_centered_gamma", "rotary_interleaved")


def is_iteration(names: Collection[str]) -> bool:
    return "metadata.json" in names and "common.pt" in names


def open_folder(folder: str, names: Collection[str]) -> Stored | None:
    """Takes an iteration's folder, or the one above it, whose tracker names an iteration."""
    if is_iteration(names):
        return read(folder)
    if "mp_rank_00" in names or "mp_rank_00_000" in names:
        raise _unread(folder, "torch")
    if "dist_ckpt" in names:  # as verl has it
        stored = read(os.path.join(folder, "dist_ckpt"))
        has_settings = "huggingface" in names
        return replace(stored, home=os.path.join(folder, "huggingface") if has_settings else None)
    if _TRACKER not in names:
        actor = rank_files.actor_within(folder, names)
        return open_folder(actor, storage_of(actor).names(actor)) if actor else None
    text = read_whole(tracker := os.path.join(folder, _TRACKER), 64).decode("utf-8-sig", "replace")
    number = text.strip()
    for name in (f"iter_{number:0>7}", f"global_step_{number}", number):  # the second is verl's
        if name in names:
            return _open_step(inside(folder, name, tracker))
    raise MissingFileError(f"{tracker} names the iteration {number!r}, whose folder is missing")


def _open_step(folder: str) -> Stored:
    names = storage_of(folder).names(folder)
    if (stored := open_folder(folder, names) or rank_files.open_folder(folder, names)) is None:
        raise MissingFileError(
            f"there is no checkpoint in {folder}; its save may not have finished"
        )
    return stored


def _unread(folder: str, variant: str) -> UnreadableError:
    return UnreadableError(
        f"{folder} is in Megatron's format {variant!r}, and anyshard reads only 'torch_dist'. Have "
        "Megatron convert it, with --ckpt-convert-format torch_dist"
    )


def read(folder: str) -> Stored:
    """An iteration's folder."""
    with parsing(about := os.path.join(folder, "metadata.json")):
        backend = json.loads(read_whole(about, 1 << 20))["sharded_backend"]
    if backend != "torch_dist":
        raise _unread(folder, str(backend))
    stored = replace(pytorch.read_dcp(folder), format=FORMAT)
    common = Stored(folder, FORMAT, files=stored.files)
    Archive.of_file(os.path.join(folder, "common.pt"), common, takes_namespaces=True).add_to(
        common, ()
    )
    stored.tensors |= common.tensors
    stored.values += [(path, value) for path, value in common.values if path]
    if common.blocked:  # such as the enums among the arguments, which every real run has
        keys = first_few(list(common.blocked), 6)
        stored.caveats.append(f"these values of common.pt are not plain, and are left out: {keys}")
    return stored


def has_megatrons_names(stored: Stored) -> bool:
    return stored.format == FORMAT and any(key.endswith(EMBEDDING) for key in stored.tensors)


def as_huggingface(stored: Stored, config: Mapping[str, Any]) -> Stored:
    """The model's weights with the names and shapes of a Hugging Face checkpoint.

    `config` is what its config.json says. If it is empty, the run's own arguments must do.
    """
    saved = {key: values.decode(data) for key, data in tree.plain_values(stored).items()}
    if odd := [name for name in _OTHER_MEANINGS if saved.get(f"args.{name}")]:
        raise UnreadableError(f"{stored.location} was trained with {odd[0]}, which Llama lacks")
    if (family := config.get("model_type", "llama")) not in _FAMILIES:
        raise InvalidValueError(
            f"{stored.location} can be mapped to {', '.join(_FAMILIES)}, but the configuration is "
            f"of {family!r}, whose weights may mean something else. Map them with rules"
        )
    sizes = _sizes(stored.location, config, saved)
    embedding = min((key for key in stored.tensors if key.endswith(EMBEDDING)), key=len)
    prefix = embedding.removesuffix(EMBEDDING)
    names = {
        key: key.removeprefix(prefix)
        for key in stored.tensors
        if key.startswith(prefix) and not key.startswith(("optimizer.", "rng_state", "chained_"))
    }
    shapes = {key: stored.tensors[key].shape for key in names}
    found = resolve(
        rules_to_huggingface({names[k]: s for k, s in shapes.items()}, sizes), shapes, None, names
    )
    unknown = [key for key in found.views if not key.startswith(("model.", "lm_head."))]
    if problems := found.failures + [f"{key!r} has no counterpart" for key in unknown]:
        headline = (
            f"{stored.location} is not a Llama, Qwen or Mixtral model of that configuration. See "
            "that config.json is its own, or map its tensors with rules:"
        )
        raise InvalidValueError(list_problems(headline, problems))
    return replace(viewed(stored, found.views), is_published=True)


def _sizes(location: str, config: Mapping[str, Any], saved: Mapping[str, Any]) -> ModelSizes:
    heads = saved.get("args.num_attention_heads")
    groups = (
        saved.get("args.num_query_groups") if saved.get("args.group_query_attention") else heads
    )
    if given := config.get("num_attention_heads"):
        stated = given, config.get("num_key_value_heads") or given
        if heads is not None and stated != (heads, groups):
            raise InvalidValueError(
                f"{location} has {heads} heads in {groups} groups, but the configuration says "
                f"{stated[0]} in {stated[1]}"
            )
        heads, groups = stated
    if not all(type(count) is int and count > 0 for count in (heads, groups)):
        raise InvalidValueError(
            f"{location} doesn't say how many attention heads the model has. Give it the model's "
            f"{huggingface.CONFIG}, as with --config"
        )
    return ModelSizes(heads, groups, config.get("vocab_size"), config.get("model_type"))  # type: ignore[arg-type]
