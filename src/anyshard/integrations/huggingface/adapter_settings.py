"""Checks that an adapter's tensors mean in the live model what they meant when they were saved.

PEFT adds settings with each release. So all must be equal, except those known to be harmless.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from anyshard.errors import CheckpointError, MismatchError, list_problems
from anyshard.formats import huggingface
from anyshard.integrations.huggingface import transformers_private

_HARMLESS = {
    # Notes on where the adapter comes from, and how to run it.
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("inference_mode", "megatron_config", "megatron_core", "runtime_config"),
    # These show in the tensors' keys and shapes, or PEFT sets them by the kind of layer.
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "rank_pattern", "fan_in_fan_out"),
    # These only steer training, or the first values of tensors that the file replaces.
    *("eva_config", "total_step", "tinit", "tfinal", "deltaT", "orth_reg_weight"),
}
_INITIALISERS = ("init_lora_weights", "init_weights")
_PLAIN_INITIALISERS = (True, False, None, "gaussian", "eva", "orthogonal", "nora")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def require_same(live: Any, files: Mapping[str, bytes]) -> None:
    """Raises if the adapter_config.json among `files` describes another adapter than `live`."""
    if huggingface.ADAPTER_CONFIG not in files:
        return
    from peft import PeftConfig  # type: ignore[import-not-found]

    try:
        with transformers_private.folder_of(files) as folder:
            saved = _meaning(PeftConfig.from_pretrained(folder))
    except Exception as error:
        raise CheckpointError(
            f"{huggingface.ADAPTER_CONFIG} is corrupt, or of a newer PEFT: {error!r:.400}"
        ) from None
    own = _meaning(live)
    names = ["peft_type"] if saved["peft_type"] != own["peft_type"] else list(own)
    problems = [
        f"it was saved with {name}={saved.get(name)}, but has {own[name]}"
        for name in names
        if saved.get(name) != own[name]
    ]
    if problems:
        headline = (
            "the adapter would give another model than the one that was saved. Make the model "
            "with get_peft_model(base, PeftConfig.from_pretrained(path)), once base is loaded:"
        )
        raise MismatchError(list_problems(headline, problems))


def base_changing_initialiser(config: Any) -> str | None:
    """The adapter's initialiser, if that takes a part out of the base weights, as PiSSA does."""
    name = str(getattr(config, "init_lora_weights", ""))
    return name if name.lower().startswith(_CHANGING_THE_BASE) else None


def _meaning(config: Any) -> dict[str, Any]:
    """The settings on which the model's outputs may depend."""
    found = {}
    for field in dataclasses.fields(config):
        name, value = field.name, _plain(getattr(config, field.name))
        if name in _INITIALISERS and value in _PLAIN_INITIALISERS:
            found[name] = True
        elif name not in _HARMLESS and "dropout" not in name:
            found[name] = value
    return found


def _plain(value: Any) -> Any:
    """A setting as JSON would give it back."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()} or None
    if isinstance(value, list | tuple | set):
        return list(map(_plain, sorted(value) if isinstance(value, set) else value)) or None
    return getattr(value, "value", value)  # of an enum
