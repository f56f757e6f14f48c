"""`Layer`: an engine's layer whose kernel wants its weights in another form than a checkpoint's.

Engines repack such weights once they are loaded, and their loaders work only on the raw form. So
each layer has raw tensors here, which are swapped in for the loader. One with the shape, strides
and dtype of its packed form lies in that very memory, and the others in host memory.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from anyshard.errors import UnsupportedError
from anyshard.integrations.engines.same_memory import fits, in_the_same_memory, move_back
from anyshard.runtime import devices, module_private

Tensors = dict[str, torch.Tensor]


class Layer:
    """One layer's tensors, in both the checkpoint's form and the kernel's.

    Args:
        forms: its tensors as they were before any repacking, with no memory. Empty if the live
            tensors are the raw ones.
        buffers: those of `forms` that are buffers.
        lasting: live tensors that the loader needs, though no checkpoint has them.
    """

    def __init__(
        self, module: Any, forms: Tensors, buffers: Collection[str], lasting: Collection[str] = ()
    ) -> None:
        self._module, self._buffers, self._lasting = module, buffers, lasting
        self.raw: Tensors = {}
        live = own_tensors(module)
        for name, form in forms.items():
            if fits(live.get(name), form) and live[name].stride() == form.stride():
                data = live[name].data
            else:
                data = torch.zeros(form.shape, dtype=form.dtype, device=devices.CPU)
            self.raw[name] = with_class_of(data, form)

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
        module, method = self._module, self._module.quant_method
        vars(module).pop("_already_called_process_weights_after_loading", None)
        if not self.raw:
            self.process()
            return
        before = own_tensors(module)
        raw = {name: with_class_of(each.data.to(device), each) for name, each in self.raw.items()}
        with in_the_same_memory([method, module]), self._swapped(raw):
            self.process()
            pairs = []
            for name, old in before.items():
                new = getattr(module, name, None)
                if new is None or not fits(new, old):
                    raise UnsupportedError(
                        f"repacking a {type(module).__name__} gave another {name!r} than at first"
                    )
                pairs.append((old, new))
            move_back(pairs)
        for old, new in pairs:  # packing may note what it has found, such as the kind of the scales
            vars(old).update({k: v for k, v in vars(new).items() if type(v) in (bool, int, float)})

    def process(self) -> None:
        """Has the engine pack the tensors that the module has now."""
        self._module.quant_method.process_weights_after_loading(self._module)

    @contextmanager
    def _swapped(self, tensors: Tensors) -> Iterator[None]:
        module = self._module
        parameters, buffers = slots = module_private.tensor_slots(module)
        before = [dict(slot) for slot in slots]
        if tensors:
            for name in own_tensors(module):
                if name not in self._lasting and not is_scratch(module, name):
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


def own_tensors(module: Any) -> Tensors:
    slots = module_private.tensor_slots(module)
    return {name: t for slot in slots for name, t in slot.items() if t is not None}


def is_scratch(module: Any, name: str) -> bool:
    """Whether it is a buffer that no checkpoint has."""
    return name in module._non_persistent_buffers_set


def with_class_of(data: torch.Tensor, like: torch.Tensor) -> Any:
    """`data`, with the class and attributes by which an engine's loaders know what to do."""
    tensor = data.detach()
    tensor.__class__, tensor.__dict__ = type(like), dict(vars(like))
    return tensor
