"""`Layer`: a vLLM layer whose kernel wants its weights in another form than a checkpoint's.

vLLM repacks such weights once they are loaded, and its loaders work only on the raw form. So each
layer has raw tensors here, which are swapped in for the loader. One with the shape, strides and
dtype of its packed form lies in that very memory, and the others in host memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize

from anyshard.errors import UnsupportedError
from anyshard.runtime import devices, module_private

Tensors = dict[str, torch.Tensor]


class Layer:
    """One layer's tensors, in both the checkpoint's form and the kernel's."""

    def __init__(self, module: Any) -> None:
        self._module = module
        parameters, buffers = layerwise.get_layerwise_info(module).restore_metadata
        live = _own_tensors(module)
        forms = {**parameters, **{k: b for k, b in buffers.items() if not _is_scratch(module, k)}}
        self._buffers = forms.keys() & buffers.keys()
        self.raw: Tensors = {}  # empty if the live tensors are the raw ones
        is_unquantised = type(module.quant_method) in (
            UnquantizedLinearMethod,
            UnquantizedEmbeddingMethod,
        )
        if is_unquantised and all(_fits(live.get(name), form) for name, form in forms.items()):
            return
        for name, form in (forms | {k: live[k] for k in live.keys() & {"bias"}}).items():
            if _fits(packed := live.get(name), form) and packed.stride() == form.stride():  # type: ignore[union-attr]
                data = live[name].data
            else:
                data = torch.zeros(form.shape, dtype=form.dtype, device=devices.CPU)
            self.raw[name] = raw = sanitize.restore_layer_refs(_with_class_of(data, form), module)
            if hasattr(raw, "weight_loader"):  # which online quantisation wraps
                raw.weight_loader = layerwise._get_original_loader(raw)

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        with self._swapped(self.raw):
            yield
            if any(getattr(self._module, name, None) is not t for name, t in self.raw.items()):
                raise UnsupportedError(
                    f"the loader replaces tensors of a {type(self._module).__name__}"
                )

    def repack(self, device: torch.device) -> None:
        """Converts the weights to the kernel's form, at the addresses that CUDA graphs read."""
        module = self._module
        vars(module).pop("_already_called_process_weights_after_loading", None)
        if not self.raw:
            module.quant_method.process_weights_after_loading(module)
            return
        before = _own_tensors(module)
        attributes = {k: value for k, value in vars(module).items() if torch.is_tensor(value)}
        with self._swapped({k: _with_class_of(t.data.to(device), t) for k, t in self.raw.items()}):
            module.quant_method.process_weights_after_loading(module)
            for name, old in (before | attributes).items():
                new = getattr(module, name, None)
                if new is not None and _fits(new, old):
                    if (new.data_ptr(), new.stride()) != (old.data_ptr(), old.stride()):
                        old.data.copy_(new.data)
                elif name in before:
                    raise UnsupportedError(
                        f"repacking a {type(module).__name__} gave another {name!r} than at first"
                    )
                else:
                    del attributes[name]
        vars(module).update(attributes)

    @contextmanager
    def _swapped(self, tensors: Tensors) -> Iterator[None]:
        module = self._module
        parameters, buffers = slots = module_private.tensor_slots(module)
        before = [dict(slot) for slot in slots]
        if tensors:
            for name in _own_tensors(module).keys() - meta.SKIP_LOAD_TENSORS:
                if not _is_scratch(module, name):
                    del (parameters if name in parameters else buffers)[name]
        hidden = {name: vars(module).pop(name) for name in tensors.keys() & vars(module).keys()}
        for name, tensor in tensors.items():
            (buffers if name in self._buffers else parameters)[name] = tensor
        try:
            yield
        finally:
            for slot, old in zip(slots, before, strict=True):
                slot.clear()
                slot.update(old)
            vars(module).update(hidden)


def _own_tensors(module: Any) -> Tensors:
    slots = module_private.tensor_slots(module)
    return {name: t for slot in slots for name, t in slot.items() if t is not None}


def _is_scratch(module: Any, name: str) -> bool:
    """Whether it is a buffer that no checkpoint has."""
    return name in module._non_persistent_buffers_set


def _fits(tensor: torch.Tensor | None, form: torch.Tensor) -> bool:
    return tensor is not None and (tensor.shape, tensor.dtype) == (form.shape, form.dtype)


def _with_class_of(data: torch.Tensor, like: torch.Tensor) -> Any:
    """`data`, with the class and attributes by which vLLM's loaders know what to do."""
    tensor = data.detach()
    tensor.__class__, tensor.__dict__ = type(like), dict(vars(like))
    return tensor
