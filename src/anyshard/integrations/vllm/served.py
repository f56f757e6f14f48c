"""`VllmModel`: how a vLLM worker keeps its weights, and what it derives from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize, utils

from anyshard.errors import MismatchError, UnsupportedError
from anyshard.integrations.engines.fit import Fit
from anyshard.integrations.engines.layers import Layer, is_scratch, own_tensors
from anyshard.integrations.engines.same_memory import fits, in_the_same_memory
from anyshard.integrations.engines.served import ServedModel

_HOOK = "process_weights_after_loading"


class VllmModel(ServedModel):
    """The model of one vLLM worker."""

    def __init__(self, model: Any, config: Any, device: torch.device) -> None:
        settings, parallel = config.model_config, config.parallel_config
        if parallel.enable_eplb or config.offload_config.prefetch.offload_group_size:
            raise UnsupportedError(
                "weights can't be updated while vLLM moves them about; start it without expert "
                "load balancing and without prefetch offloading"
            )
        _refuse_stale_copies(model)
        self.model, self.device, self.checkpoint = model, device, settings.model
        self.needs_whole = hasattr(model, _HOOK) or settings.quantization == "torchao"
        self.fit = Fit(
            "vLLM",
            bool(getattr(settings.hf_text_config, "tie_word_embeddings", False)),
            parallel.data_parallel_size if settings.is_moe else 1,
            parallel.data_parallel_index,
        )
        modules = dict(model.named_modules())
        self.unloaded = {
            name for name, each in modules.items() if is_deferred_attention_layer(each)
        }
        self._settings = settings
        self._deriving = [module for module in modules.values() if hasattr(module, _HOOK)]

    def layers(self) -> dict[str, Layer]:
        return {
            name: _layer(module)
            for name, module in self.model.named_modules()
            if isinstance(getattr(module, "quant_method", None), QuantizeMethodBase)
            and name not in self.unloaded
            and next(module.parameters(recurse=False), None) is not None
        }

    def derive(self) -> None:
        with in_the_same_memory(self._deriving):
            if hasattr(weight_utils, "finalize_model_weights"):  # from vLLM 0.34 on
                weight_utils.finalize_model_weights(self.model, self.device)
            else:
                for module in filter(is_deferred_attention_layer, self._deriving):
                    module.process_weights_after_loading(self._settings.dtype)

    def reload(self, load: Callable[[], None], is_partial: bool) -> list[str]:
        """Goes through vLLM's own reload."""
        model, settings = self.model, self._settings
        methods = [getattr(module, "quant_method", None) for module in model.modules()]
        with (
            in_the_same_memory([*filter(None, methods), *self._deriving]),
            _rebuilding_experts(methods),
        ):
            layerwise.initialize_layerwise_reload(model)
            try:
                load()
                layers = model.named_modules()
                unfilled = [name for name, layer in layers if _is_left_out(name, layer, settings)]
                if unfilled and not is_partial:
                    raise MismatchError(
                        f"the publication doesn't fill vLLM's layer {unfilled[0]!r}"
                    )
            except BaseException:
                # vLLM would load these again as it finishes, fail, and keep them for the next time.
                for info in map(layerwise.get_layerwise_info, model.modules()):
                    info.loaded_weights.clear()
                    info.load_numel = 0
                raise
            finally:
                layerwise.finalize_layerwise_reload(model, settings)
        return unfilled


class _VllmLayer(Layer):
    def process(self) -> None:
        with _rebuilding_experts([self._module.quant_method]):
            super().process()


@contextmanager
def _rebuilding_experts(methods: Iterable[Any]) -> Iterator[None]:
    """Has vLLM pack unquantised experts as it did at first.

    Once a layer has its kernel, vLLM leaves out the step in which some kernels pack the weights.
    """
    kernels = {
        method: method.moe_kernel
        for method in methods
        if isinstance(method, UnquantizedFusedMoEMethod) and _packs_by_itself(method.moe_kernel)
    }
    for method in kernels:
        method.moe_kernel = None
    try:
        yield
    finally:
        for method, kernel in kernels.items():
            method.moe_kernel = method.moe_kernel or kernel


def _packs_by_itself(kernel: Any) -> bool:
    if kernel is None:
        return False
    return getattr(type(kernel.fused_experts), _HOOK) is not getattr(FusedMoEExperts, _HOOK)


def _refuse_stale_copies(model: Any) -> None:
    """Before vLLM 0.34, a few layers copy weights in their first forward, and never again."""
    for name, module in model.named_modules():
        has_copy = hasattr(module, "_merged_conv_weight") or hasattr(module, "_wp_fp32")
        if (has_copy or getattr(module, "_fse_fuse_gate", False)) and not hasattr(module, _HOOK):
            raise UnsupportedError(
                f"this release of vLLM keeps a copy of the weights of {name!r} that no update "
                "reaches. Use vLLM 0.34 or later for this model"
            )


def _layer(module: Any) -> Layer:
    parameters, buffers = layerwise.get_layerwise_info(module).restore_metadata
    forms = {**parameters, **{k: b for k, b in buffers.items() if not is_scratch(module, k)}}
    live = own_tensors(module)
    is_unquantised = type(module.quant_method) in (
        UnquantizedLinearMethod,
        UnquantizedEmbeddingMethod,
    )
    if is_unquantised and all(fits(live.get(name), form) for name, form in forms.items()):
        return Layer(module, {}, ())
    forms |= {name: live[name] for name in live.keys() & {"bias"}}
    layer = _VllmLayer(module, forms, buffers.keys(), meta.SKIP_LOAD_TENSORS)
    for raw in layer.raw.values():
        sanitize.restore_layer_refs(raw, module)
        if hasattr(raw, "weight_loader"):  # which online quantisation wraps
            raw.weight_loader = layerwise._get_original_loader(raw)
    return layer


def _is_left_out(name: str, layer: Any, config: Any) -> bool:
    """Whether a layer got none of its tensors. Raises for some: the rest would be uninitialised."""
    info = layerwise.get_layerwise_info(layer)
    if not info.can_load() or is_deferred_attention_layer(layer):
        return False
    own = layer.named_parameters(recurse=False)
    size = sum(utils.get_tensor_load_numel(t) for k, t in own if k not in meta.SKIP_LOAD_TENSORS)
    if not info.load_numel:
        is_tied = isinstance(layer, ParallelLMHead) and config.hf_text_config.tie_word_embeddings
        return bool(size) and not is_tied
    if info.load_numel < size and not isinstance(layer, VocabParallelEmbedding):
        raise MismatchError(f"the publication doesn't fill vLLM's layer {name!r}")
    return False
