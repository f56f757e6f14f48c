"""`SglangModel`: how an SGLang worker keeps its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from anyshard.errors import UnsupportedError
from anyshard.integrations.engines.fit import Fit
from anyshard.integrations.engines.layers import (
    Layer,
    Tensors,
    is_scratch,
    own_tensors,
    with_class_of,
)
from anyshard.integrations.engines.same_memory import in_the_same_memory
from anyshard.integrations.engines.served import ServedModel
from anyshard.integrations.engines.weights import Weights

_raw_forms: WeakKeyDictionary[Any, Tensors] = WeakKeyDictionary()  # by layer


def noting_forms(find_layers: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Notes each layer's tensors just before SGLang first repacks them. It keeps no values."""

    def layers_of(model: Any) -> Iterator[tuple[Any, Any]]:
        for module, method in find_layers(model):
            if module not in _raw_forms:
                _raw_forms[module] = _forms_of(module)
            yield module, method

    return layers_of


def _forms_of(module: Any) -> Tensors:
    return {
        name: with_class_of(torch.empty_like(tensor.data, device="meta"), tensor)
        for name, tensor in own_tensors(module).items()
        if not is_scratch(module, name)
    }


class SglangModel(ServedModel):
    """The model of one SGLang worker. `runner` is its `ModelRunner`."""

    def __init__(self, runner: Any) -> None:
        from sglang.srt.layers.radix_attention import RadixAttention

        _refuse_what_would_be_stale(runner)
        self.model, settings = runner.model, runner.model_config
        self.device, self.checkpoint = next(self.model.parameters()).device, settings.model_path
        # Its loader calls this hook only for the layers whose weights it has been given.
        self.needs_whole = hasattr(self.model, "post_load_weights")
        self.fit = Fit(
            "SGLang", bool(getattr(settings.hf_text_config, "tie_word_embeddings", False))
        )
        modules = self.model.named_modules()
        self.unloaded = {name for name, module in modules if isinstance(module, RadixAttention)}

    def layers(self) -> dict[str, Layer]:
        return {
            name: Layer(
                module, _raw_forms[module], dict(module.named_buffers(recurse=False)).keys()
            )
            for name, module in self.model.named_modules()
            if _raw_forms.get(module) and name not in self.unloaded
        }

    def derive(self) -> None:
        """SGLang's models do that in their loaders."""

    def reload(self, load: Callable[[], None], is_partial: bool) -> list[str]:
        weights = Weights(self, is_partial)
        with in_the_same_memory(self.model.modules()):
            unfilled = weights.load_watched(load)
        weights.repack()
        return unfilled


def _refuse_what_would_be_stale(runner: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    if reason := runner.weight_updater.load_rejection("plugin_weight_update"):
        raise UnsupportedError(reason)
    if (method := runner.model_config.quantization) not in (None, "fp8"):
        raise UnsupportedError(
            f"anyshard can't update SGLang's weights under the quantisation {method!r}. Serve an "
            "unquantised model, or one in fp8"
        )
    if get_parallel().pp_size > 1 or runner.server_args.enable_eplb:
        raise UnsupportedError(
            "anyshard can't update SGLang under pipeline parallelism or expert load balancing; "
            "start it without them"
        )
    layers = [m for m in runner.model.modules() if getattr(m, "quant_method", None) is not None]
    if not any(layer in _raw_forms for layer in layers) or runner.server_args.enable_lora:
        raise UnsupportedError(
            "anyshard can't tell how this engine has packed its weights. Start SGLang from "
            "safetensors files, with its default load_format and without enable_lora"
        )
