"""Whole tensors through vLLM's own reload, which doesn't notice if some are missing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import layerwise, meta, utils

from anyshard.errors import MismatchError


def reload(
    model: Any, config: Any, weights: Iterable[tuple[str, torch.Tensor]], is_partial: bool
) -> None:
    layerwise.initialize_layerwise_reload(model)
    try:
        model.load_weights(weights)
        for name, layer in model.named_modules():
            _check(name, layer, config, is_partial)
    finally:
        layerwise.finalize_layerwise_reload(model, config)


def _check(name: str, layer: Any, config: Any, is_partial: bool) -> None:
    """Raises if a layer got only some of its tensors. vLLM would leave the rest uninitialised."""
    info = layerwise.get_layerwise_info(layer)
    if not info.can_load() or is_deferred_attention_layer(layer):
        return
    own = layer.named_parameters(recurse=False)
    size = sum(utils.get_tensor_load_numel(t) for k, t in own if k not in meta.SKIP_LOAD_TENSORS)
    if info.load_numel:
        is_fine = info.load_numel >= size or isinstance(layer, VocabParallelEmbedding)
    else:
        is_tied = isinstance(layer, ParallelLMHead) and config.hf_text_config.tie_word_embeddings
        is_fine = is_partial or is_tied or not size
    if not is_fine:
        raise MismatchError(f"the publication doesn't fill vLLM's layer {name!r}")
