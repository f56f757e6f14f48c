"""Builds a diffusers model from its config.json, with no memory for its parameters."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.formats.huggingface import DIFFUSERS_CLASS
from anyshard.state import diffusers_private

ENTRY_METHODS = ("encode", "decode")  # by which pipelines use an autoencoder, instead of forward
# Blocks whose weights the model itself uses too, and which must therefore be in its own unit.
_SHARED_BLOCKS = {"DiTTransformer2DModel": "transformer_blocks.0"}


def shared_blocks(model: Any) -> list[nn.Module]:
    paths = (_SHARED_BLOCKS.get(kind.__name__) for kind in type(model).__mro__)
    return [model.get_submodule(path) for path in paths if path]


def class_in(settings: Mapping[str, Any]) -> Any:
    """The class that a config.json names."""
    try:
        import diffusers
    except ImportError:
        raise UnsupportedError("this is a diffusers model, so it needs that package") from None
    kind = getattr(diffusers, name := str(settings.get(DIFFUSERS_CLASS)), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise InvalidValueError(f"diffusers has no model class {name!r}; pass model_class=")
    return kind


def from_config(kind: Any, settings: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """A model with the dtypes of diffusers' `from_pretrained`."""
    with _parameters_on_meta(dtype):
        model = kind.from_config(dict(settings))
    state = model.state_dict(keep_vars=True)
    kept = set(diffusers_private.float32_keys(model, state))
    for key, tensor in state.items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if key in kept else dtype)
    return model


@contextmanager
def _parameters_on_meta(dtype: torch.dtype) -> Iterator[None]:
    """Buffers stay real: these models compute them as they are built, and can't do so again."""
    builder, before = threading.current_thread(), torch.get_default_dtype()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or threading.current_thread() is not builder:
            return parameter
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)
