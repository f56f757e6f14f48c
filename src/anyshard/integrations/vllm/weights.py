"""`Weights`: a vLLM model as the target and the loader of pulls."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from anyshard.errors import MismatchError, UnsupportedError
from anyshard.integrations.vllm.layers import Layer
from anyshard.sync.learning.lesson import Lesson
from anyshard.sync.learning.regions import Region, counts_within
from anyshard.sync.learning.rehearsal import noting_writes

_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale")
_WHOLE = 'With "whole": true in init_info, vLLM\'s own reload takes whole tensors instead'


class Weights:
    """Call it to load weights into `targets`, and then `repack` for the model to use them."""

    def __init__(
        self, model: Any, dtype: torch.dtype, device: torch.device, is_partial: bool
    ) -> None:
        self._model, self._dtype, self._device, self._is_partial = model, dtype, device, is_partial
        self._attention = {
            name: module
            for name, module in model.named_modules()
            if is_deferred_attention_layer(module)
        }
        self._layers = {
            name: Layer(module)
            for name, module in model.named_modules()
            if isinstance(getattr(module, "quant_method", None), QuantizeMethodBase)
            and name not in self._attention
            and next(module.parameters(recurse=False), None) is not None
        }
        self.targets = [model, {name: layer.raw for name, layer in self._layers.items()}]
        self.is_learned = False
        self._loaded: list[Layer] | None = None  # None until a loader's writes have been seen
        self._thread = threading.current_thread()

    @contextmanager
    def _unpacked(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers.values():
                stack.enter_context(layer.unpacked())
            yield

    def __call__(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        if threading.current_thread() is not self._thread:  # the model may be running
            raise MismatchError("its tensors have changed while the engine serves; update again")
        if not self.is_learned or self._loaded is not None:
            with self._unpacked():
                self._model.load_weights(_checked(weights))
            return
        with self._unpacked(), noting_writes() as written:
            self._model.load_weights(_checked(weights))
        self._loaded = self._judge(written)

    def rehearsing(self) -> None:
        self.is_learned, self._loaded = False, None

    def examine(self, lesson: Lesson) -> None:
        if lesson.error is not None:
            hint = "" if isinstance(lesson.error, MismatchError) else f". {_WHOLE}"
            raise MismatchError(f"vLLM cannot load this publication: {lesson.error!s:.600}{hint}")
        self._loaded = None if lesson.written is None else self._judge(lesson.written)
        self.is_learned = True

    def _judge(self, written: list[Region]) -> list[Layer]:
        """The layers that were loaded. One that is repacked must get all its tensors, or none."""
        with self._unpacked():
            found = dict(self._model.named_parameters(remove_duplicate=False))
        counts = dict(zip(found, counts_within(found.values(), written), strict=True))
        short = {
            name
            for name, tensor in found.items()
            if counts[name] < getattr(tensor, "weight_loader_numel", tensor.numel())
            and name.rpartition(".")[0] not in self._attention
        }
        if short and not self._is_partial:
            raise MismatchError(
                f"the publication doesn't fill {len(short)} of vLLM's parameters, such as "
                f'{min(short)!r}. To leave those as they are, put "partial": true in init_info'
            )
        loaded = []
        for prefix, layer in self._layers.items():
            names = {f"{prefix}.{name}" for name in layer.raw} & counts.keys()
            if names and not any(counts[name] for name in names):
                continue
            if names & short:
                raise MismatchError(
                    f"vLLM repacks {prefix!r} as one, but the publication doesn't fill all of "
                    f"{min(names & short)!r}; publish all of that layer, or none"
                )
            loaded.append(layer)
        return loaded

    @torch.no_grad()
    def repack(self) -> None:
        assert self._loaded is not None
        for layer in self._loaded:
            layer.repack(self._device)
        for module in self._attention.values():  # some keep products of their neighbours' weights
            module.process_weights_after_loading(self._dtype)


def _checked(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in weights:
        if name.endswith(_CACHE_SCALES):  # vLLM's loader would skip it
            raise UnsupportedError(f"{name!r} is a scale of the kv cache, which it has put away")
        yield name, tensor
