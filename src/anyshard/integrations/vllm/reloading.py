"""Whole tensors through vLLM's own reload, which notices no missing or too large ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import layerwise, meta, utils

from anyshard.errors import MismatchError
from anyshard.integrations.vllm import fit
from anyshard.sync import adapter_keys
from anyshard.sync.loader_tracing.real_run import Part, RealRun

Shapes = dict[str, tuple[int, ...]]


class Reloaded(NamedTuple):
    """What one worker has made of a publication."""

    shapes: Shapes  # of the tensors that were watched
    parts: dict[str, list[Part]]  # that it has read of each
    unfilled: list[str]  # the layers that got nothing


def reload(
    model: Any,
    config: Any,
    weights: Iterable[tuple[str, torch.Tensor]],
    is_partial: bool,
    fitting: Shapes,
) -> Reloaded:
    """Loads `weights`, or raises if they don't fill this worker's layers.

    Watching the loader takes time, so that starts at the first tensor that `fitting` lacks.
    """
    run, shapes = RealRun(), Shapes()

    def followed(stack: ExitStack) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if fitting.get(name) != tensor.shape:
                if name.startswith("base_model.model.") or adapter_keys.among([name]):
                    raise MismatchError(f"vLLM cannot load {name!r}. {adapter_keys.REMEDY}")
                if not shapes:
                    stack.enter_context(run.watching())
                shapes[name] = tuple(tensor.shape)
                run.follow(name, tensor)
            yield name, tensor

    layerwise.initialize_layerwise_reload(model)
    try:
        with ExitStack() as stack:
            model.load_weights(followed(stack))
        layers = model.named_modules()
        unfilled = [name for name, layer in layers if _is_left_out(name, layer, config)]
        if unfilled and not is_partial:
            raise MismatchError(f"the publication doesn't fill vLLM's layer {unfilled[0]!r}")
    except BaseException:
        # vLLM would load these again as it finishes, fail again, and keep them for the next reload.
        for info in map(layerwise.get_layerwise_info, model.modules()):
            info.loaded_weights.clear()
            info.load_numel = 0
        raise
    finally:
        layerwise.finalize_layerwise_reload(model, config)
    return Reloaded(shapes, {key: sorted(own) for key, own in run.parts.items()}, unfilled)


def check_workers(workers: Sequence[Reloaded], config: Any) -> Shapes:
    """Raises if an engine's workers, taken together, have cut a tensor or passed one over.

    Returns the tensors that need no more watching.
    """
    shapes = {key: shape for worker in workers for key, shape in worker.shapes.items()}
    shares = {}
    for key, whole in shapes.items():
        parts = {part for worker in workers for part in worker.parts.get(key, ())}
        shares[key] = sum(math.prod(shape) for _, shape, _ in parts) / max(math.prod(whole), 1)
    fit.check_shares({key: share for key, share in shares.items() if share}, config)
    is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
    unread = [k for k, share in shares.items() if not share and not (is_tied and "lm_head" in k)]
    fit.check_unread(unread, [name for worker in workers for name in worker.unfilled], config)
    return {key: shapes[key] for key in shapes.keys() - unread}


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
