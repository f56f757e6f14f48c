"""`from_pretrained`: from a hub name to a sharded, loaded model, with no rank holding the whole."""

from __future__ import annotations

import copy
import inspect
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from anyshard.checkpoint.loading.plan import LoadOptions
from anyshard.checkpoint.loading.run import load_from
from anyshard.checkpoint.source import Source, open_together
from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import (
    CheckpointError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    UnsupportedError,
)
from anyshard.formats import hub, huggingface
from anyshard.formats.runs import model_within
from anyshard.formats.storage import Location
from anyshard.formats.stored import Stored
from anyshard.fsdp import CPUOffloadPolicy, fully_shard, register_fsdp_forward_method
from anyshard.fsdp.meshes import data_parallel
from anyshard.integrations.huggingface import diffusers_models, transformers_private
from anyshard.integrations.huggingface.key_mapping import HubKeyMapping
from anyshard.move.dtypes import named_dtype
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.progress import Progress, checked
from anyshard.runtime import collector
from anyshard.state import casts, diffusers_private
from anyshard.tensor.materialize import materialize
from anyshard.tensor.meta import WithoutInitialisers

log = logging.getLogger("anyshard")

_QUANTISATION = ("quantization_config", "compression_config")


@collector.paused()
def from_pretrained(
    path: Location,
    model_class: Any = None,
    *,
    mesh: Any = None,
    dtype: torch.dtype | str | None = None,
    config: Any = None,
    revision: str | None = None,
    subfolder: str | None = None,
    attn_implementation: str | None = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    progress: Progress = False,
    **options: Any,
) -> Any:
    """A model of transformers or diffusers, sharded by block and loaded, in eval mode.

    Collective over `mesh`. Weights that the files lack, such as a new head's, are initialised, with
    a warning.

    Args:
        path: a hub id, or a folder or URL with config.json and the weights.
        model_class: a class of either library, or an Auto class. By default, config.json's.
        mesh: as for `fully_shard`, which also gets the other `options`.
        dtype: by default that of config.json, or else of the weights.
        config: a configuration to use instead, or a dict of changes to it.
        revision, subfolder, attn_implementation: as in transformers.
    """
    mesh = mesh if "dp_mesh_dims" in options else data_parallel(mesh, None).mesh
    group = as_group(mesh)
    with group.refusing("from_pretrained"):
        chosen = LoadOptions((), True, check_cap(max_buffer_bytes), may_lack=True)
        progress = checked(progress)
        _check_options(options)

    def find(call: Call) -> Source:
        is_name = (
            isinstance(path, str) and re.fullmatch(r"\w[\w.-]*", path) and not os.path.exists(path)
        )
        is_on_hub = all(answer.value for answer in call.gather(bool(is_name), bool))
        with call.refusing():
            location = _within(f"hf://{path}" if is_on_hub else path, subfolder, revision)
        return open_together(call, location)

    source = group.run("from_pretrained", find)

    def build() -> tuple[Any, Source]:
        if (theirs := huggingface.diffusers_settings(source.companions)) is not None:
            model = _of_diffusers(source.stored, theirs, model_class, config, dtype)
            if attn_implementation is not None:
                model.set_attention_backend(attn_implementation)
            model.register_to_config(_name_or_path=str(path))
            weights = source._replace(stored=model_within(source.stored, None))
            blocks = diffusers_private.block_classes(model)
        else:
            settings = _configuration(source, config)
            settings.name_or_path = str(path)
            if attn_implementation is not None:
                transformers_private.choose_attention(settings, attn_implementation)
            weights = source._replace(stored=model_within(source.stored, settings.to_dict()))
            kind, floats = (
                model_class or _class_in(settings),
                _dtype(dtype, settings, weights.stored),
            )
            with torch.device("meta"), WithoutInitialisers():
                model = transformers_private.from_config(kind, settings, floats)
            blocks = transformers_private.block_classes(model)
        return _sharded(model, blocks, mesh, options), weights

    model, weights = group.step("from_pretrained", build)
    loaded = load_from(weights, model, chosen, group, progress, HubKeyMapping)
    if loaded.missing:
        if group.index == 0:
            log.warning(
                "%s lacks these, which are newly initialised: %s", path, loaded.missing[:20]
            )
        materialize(model)
    return model


def _sharded(model: Any, blocks: set[str], mesh: Any, options: Mapping[str, Any]) -> Any:
    for block in _outermost(model, blocks):
        if block not in diffusers_models.shared_blocks(model):
            fully_shard(block, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)
    if diffusers_private.is_model(model):
        for method in diffusers_models.ENTRY_METHODS:
            if hasattr(type(model), method):
                register_fsdp_forward_method(model, method)
    if isinstance(options.get("offload_policy"), CPUOffloadPolicy):
        materialize(model, "cpu")
    return model.eval()


def _of_diffusers(
    stored: Stored, settings: dict[str, Any], kind: Any, given: Any, dtype: Any
) -> Any:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidTypeError(f"for a diffusers model, config is a dict of changes, not {given!r}")
    settings = settings | dict(given or {})
    if _is_quantised(settings):
        raise UnsupportedError(f"{stored.location} is quantised; load a model that is not")
    kind = kind or diffusers_models.class_in(settings)
    return diffusers_models.from_config(kind, settings, _dtype(dtype, None, stored))


def _check_options(options: Mapping[str, Any]) -> None:
    """Raises, before anything is downloaded, for what `fully_shard` does not take."""
    if "token" in options:
        raise InvalidTypeError("from_pretrained takes no token=; set HF_TOKEN")
    if unknown := sorted(options.keys() - inspect.signature(fully_shard).parameters.keys()):
        raise InvalidTypeError(
            f"neither from_pretrained nor fully_shard takes {', '.join(unknown)}. Changes to the "
            "model's configuration go in config={...}"
        )


def _within(path: Location, subfolder: str | None, revision: str | None) -> Location:
    """The location of a subfolder of `path`, at a revision."""
    if not (subfolder or revision):
        return path
    if (model := hub.hub_id(path)) is None:
        if revision:
            raise InvalidValueError(f"revision= is for a model on the hub, which {path} is not")
        return os.path.join(path, subfolder or "")
    if revision and model.revision not in (None, revision):
        raise InvalidValueError(f"{path} names another revision than {revision!r}")
    if subfolder and "/" not in model.repo:
        raise InvalidValueError(f"with subfolder=, name the model as owner/{model.repo}")
    revision = revision or model.revision
    url = "hf://" + "/".join(filter(None, (model.repo, model.path, subfolder)))
    return f"{url}@{revision}" if revision else url


def _configuration(source: Source, given: Any) -> Any:
    stored, files = source.stored, source.companions
    if huggingface.ADAPTER_CONFIG in files:
        raise UnsupportedError(
            f"there is a PEFT adapter beside {stored.location}. Load the base model from a folder "
            "of its own, and the adapter into the PEFT model with anyshard.load"
        )
    try:
        import transformers
    except ImportError:
        raise UnsupportedError("from_pretrained needs the transformers package") from None
    if isinstance(given, transformers.PretrainedConfig):
        settings = copy.deepcopy(given)
    elif given is not None and not isinstance(given, Mapping):
        raise InvalidTypeError(f"config is a transformers configuration or a dict, not {given!r}")
    elif huggingface.CONFIG not in files:
        raise MissingFileError(f"there is no config.json beside {stored.location}; pass config=")
    else:
        try:
            with transformers_private.folder_of(files) as folder:
                settings, unknown = transformers.AutoConfig.from_pretrained(
                    folder, trust_remote_code=False, return_unused_kwargs=True, **dict(given or {})
                )
        except Exception as error:
            raise CheckpointError(
                f"transformers cannot use the config.json beside {stored.location} "
                f"({error!r:.400}); pass config= and model_class="
            ) from None
        for name, value in (given or {}).items():
            if name in unknown:
                setattr(settings, name, value)
    dtypes = {key: tensor.dtype for key, tensor in stored.tensors.items()}
    # A configuration of the caller's may be for an unquantised part; the load checks that.
    has_scales = not isinstance(given, transformers.PretrainedConfig) and casts.quantised(dtypes)
    if has_scales or _is_quantised(settings.to_dict()):
        raise UnsupportedError(f"{stored.location} is quantised; load a model that is not")
    return settings


def _is_quantised(settings: Mapping[str, Any]) -> bool:
    """Whether a configuration says so, or one within it, such as its `text_config`."""
    return any(
        bool(value)
        if name in _QUANTISATION
        else isinstance(value, Mapping) and _is_quantised(value)
        for name, value in settings.items()
    )


def _class_in(settings: Any) -> Any:
    import transformers

    name = next(iter(settings.architectures or ()), "AutoModel")
    if not (isinstance(kind := getattr(transformers, name, None), type)):
        raise InvalidValueError(f"transformers has no class {name!r}; pass model_class=")
    return kind


def _dtype(given: Any, settings: Any, stored: Stored) -> torch.dtype:
    if given in (None, "auto"):
        found = (named_dtype(tensor.dtype) for tensor in stored.tensors.values())
        floats = (each for each in found if each.is_floating_point and each.itemsize > 1)
        given = getattr(settings, "dtype", None) or next(floats, torch.float32)
    dtype = named_dtype(given) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise InvalidTypeError(f"dtype must be a floating-point torch.dtype, not {given!r}")
    return dtype


def _outermost(module: torch.nn.Module, names: set[str]) -> list[torch.nn.Module]:
    """The blocks in lists. A module outside one may have its weights used by its parent."""
    found = []
    for child in module.children():
        is_listed = isinstance(module, torch.nn.ModuleList) and not isinstance(
            child, torch.nn.ModuleList
        )
        is_block = is_listed and (type(child).__name__ in names or not names)
        found += (
            [child]
            if is_block and any(True for _ in child.children())
            else _outermost(child, names)
        )
    return list(dict.fromkeys(found))
