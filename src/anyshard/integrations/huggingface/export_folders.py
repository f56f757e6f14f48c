"""What `save_pretrained` would write for a model: its keys, and its configuration files."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.formats import huggingface
from anyshard.integrations.huggingface import adapters, precision, transformers_private
from anyshard.integrations.huggingface.conversions import Converted, Input
from anyshard.rules import View
from anyshard.runtime import module_private
from anyshard.state import diffusers_private, float32, peft_models
from anyshard.state.describe import GlobalTensor
from anyshard.state.walk import ModuleState, is_wrapper


class ExportFolder(NamedTuple):
    """One folder to write."""

    place: str
    state: Any
    extras: dict[str, bytes]
    single: str = huggingface.SINGLE  # the name of its weights, if they are one file
    model: Any = None  # the transformers model within `state`, as a `bare_copy`
    prefix: str = ""  # of that model's keys
    base: Any = None  # for an adapter, the transformers model that it adapts

    def left_out(self, tensors: Mapping[str, GlobalTensor]) -> list[str]:
        """The keys that `from_pretrained` makes by itself. Any other tie needs a second copy."""
        declared = transformers_private.declared_ties(self.model)
        ties = {self.prefix + key: self.prefix + source for key, source in declared.items()}
        return [self.prefix + key for key in transformers_private.unsaved_keys(self.model)] + [
            key
            for key, source in ties.items()
            if key in tensors and source in tensors and source not in ties
            if tensors[key].owner == tensors[source].owner
        ]

    def require_quantised_config(self) -> None:
        """Raises if transformers would take this folder's quantised values for the weights."""
        config = self.extras.get(huggingface.CONFIG, b"")
        if b'"model_type"' in config and b'"quantization_config"' not in config:
            raise InvalidValueError(
                "the rules quantise weights, but config.json would not say so, and from_pretrained "
                "would ignore their scales; pass config= with a quantization_config"
            )

    def float32_keys(self, keys: Collection[str], dtype: torch.dtype) -> list[str]:
        """Those of `keys` that transformers would keep in float32 if it cast to `dtype`."""
        if dtype.itemsize > 2:
            return []
        found = float32.kept_by_diffusers(self.state, keys)
        models = [("", self.base)] if self.base is not None else float32.models_in(self.state)
        for prefix, model in models or [("", None)]:
            own = [key for key in keys if key.startswith(prefix)]
            model = model if model is None else module_private.bare_copy(model)
            found += precision.float32_keys(own, dtype, self.extras, model)
        return found

    def converted(self, views: Mapping[str, View], dtypes: Mapping[str, torch.dtype]) -> Converted:
        """The tensors under the keys that they have in files."""
        transforms, found = transformers_private.save_transforms(self.model), Converted()
        groups: dict[str, tuple[Any, list[Input]]] = {}
        for key in transformers_private.in_order(views):
            first, converter, pattern = transformers_private.converter_of(
                key.removeprefix(self.prefix), transforms
            )
            if not key.startswith(self.prefix):
                name = key
            elif converter is None:
                name = transformers_private.renamed(first, transforms)
            else:
                entry = Input(key, pattern, views[key], dtypes[key])
                groups.setdefault(first, (converter, []))[1].append(entry)
                continue
            if found.views.setdefault(name, views[key]) is not views[key]:
                found.problems.append(f"two tensors would be called {name!r}; pass rules=")
        for first, (converter, inputs) in groups.items():
            found.add(
                self.model,
                converter,
                first,
                inputs,
                lambda k: transformers_private.renamed(k, transforms),
            )
        return found


def exports(
    state: Any, place: str, config: Any, is_by_hand: bool, merge: bool
) -> list[ExportFolder]:
    """The folders for a model or a dict of tensors. With `merge` it is collective.

    `is_by_hand` says that rules give the keys, which are then not an adapter's.
    """
    is_tuned = isinstance(state, nn.Module) and peft_models.is_peft(state)
    is_tuned = is_tuned and peft_models.is_all_of(state)
    if merge and not is_tuned:
        raise InvalidValueError(
            f"merge=True needs a PEFT model, with no weights around it: got {type(state).__name__}"
        )
    if not isinstance(state, nn.Module):
        extras = _given(config)
        single = huggingface.weights_name(extras)
        return [ExportFolder(place, state, extras, single)]
    opened = ModuleState(state)  # which also puts a sharded model's shards in place
    if is_tuned and (merge or not is_by_hand):
        tuned = module_private.bare_copy(peft_models.tuned(state))
        if merge:
            return exports(peft_models.merged(tuned), place, config, is_by_hand, False)
        return [
            ExportFolder(
                adapters.folder_of(place, name),
                adapters.tensors_of(tuned, name),
                _written(lambda folder: adapters.write_settings(tuned, name, folder)),  # noqa: B023
                huggingface.ADAPTER,
                base=next((model for _, model in transformers_private.models_in(tuned)), None),
            )
            for name in tuned.peft_config
        ]
    outer = state
    while is_wrapper(outer):
        outer = next(outer.children())
    if diffusers_private.is_model(outer) and not peft_models.is_peft(state):
        extras = _given(config) or _written(module_private.bare_copy(outer).save_config)
        return [ExportFolder(place, state, extras, huggingface.DIFFUSERS)]
    inner, own = list(transformers_private.models_in(state)), getattr(outer, "config", None)
    if len(inner) == 1 and not peft_models.is_peft(state):
        prefix, model = opened.bare_prefix(inner[0][0]), module_private.bare_copy(inner[0][1])
        if own is model.config or all(key.startswith(prefix) for key in opened.bare_names.values()):
            extras = _given(config) or _written(lambda folder: _write_settings(model, folder))
            return [ExportFolder(place, state, extras, model=model, prefix=prefix)]
    return [ExportFolder(place, state, _given(config) or _given(own if _is_config(own) else None))]


def _is_config(value: Any) -> bool:
    return hasattr(value, "to_json_string")


def _given(config: Any) -> dict[str, bytes]:
    if isinstance(config, Mapping):
        return {huggingface.CONFIG: huggingface.pretty(dict(config))}
    if _is_config(config):
        return {huggingface.CONFIG: config.to_json_string().encode()}
    if config is not None:
        raise InvalidTypeError(f"config is a transformers configuration or a dict, not {config!r}")
    return {}


def _write_settings(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    transformers_private.save_code(model, folder, config)
    config.to_json_file(os.path.join(folder, huggingface.CONFIG))
    if model.can_generate() and (settings := model.generation_config) is not None:
        try:
            settings.save_pretrained(folder)
        except ValueError:  # for settings that contradict each other, which is no reason to fail
            settings.to_json_file(os.path.join(folder, huggingface.GENERATION))


def _written(write: Callable[[str], None]) -> dict[str, bytes]:
    """The files that `write` puts in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        found = {}
        for name in sorted(os.listdir(folder)):
            with open(os.path.join(folder, name), "rb") as file:
                found[name] = file.read()
        return found
