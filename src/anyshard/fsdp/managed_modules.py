"""`ManagedModules`: the modules whose parameters one `fully_shard` call took.

A program may go on changing its model. Modules may be wrapped, removed or tied, and frozen
parameters added. A new trainable parameter is refused, since nothing would average its gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anyshard.errors import InvalidValueError
from anyshard.fsdp.slots import OriginalParamSpec, ParamSlot
from anyshard.runtime import (
    fsdp2_private,
    module_private,
)
from anyshard.tensor.local import is_sharded

UNIT = "_anyshard_unit"  # the attribute of a sharded module that holds its unit


class ManagedModules:
    """The modules in and below `modules` that no earlier unit has, as they are now.

    `is_ignored` says of each slot whether the unit leaves it alone.
    """

    def __init__(
        self, modules: Sequence[nn.Module], is_ignored: Callable[[ParamSlot], bool]
    ) -> None:
        self.named: list[tuple[str, nn.Module]] = []
        self.children: list[tuple[str, Any]] = []  # the units just below
        self.replicated: list[nn.Module] = []  # by PyTorch, so the unit leaves their parameters
        seen: set[int] = set()
        for index, module in enumerate(modules):
            self._visit(str(index) if len(modules) > 1 else "", module, seen)
        self._members = [module for _, module in self.named]
        self._outline = module_private.outlines(self._members)
        self.slots: list[ParamSlot] = []
        self.ignored: list[ParamSlot] = []
        self._idle: list[ParamSlot] = []  # those that hold None, or a plain frozen parameter
        for slot in self._all_slots():
            kind = self._idle if slot.get() is None else self.slots
            (self.ignored if is_ignored(slot) else kind).append(slot)

    def ignore(self, parameters: Container[int]) -> None:
        """Leaves alone the parameters with these ids too."""
        self.ignored += [slot for slot in self.slots if id(slot.get()) in parameters]
        self.slots = [slot for slot in self.slots if id(slot.get()) not in parameters]

    def _visit(self, name: str, module: nn.Module, seen: set[int], is_taken: bool = True) -> None:
        seen.add(id(module))
        if fsdp2_private.is_replicated_by_pytorch(module):
            self.replicated.append(module)
            is_taken = False
        if is_taken:
            self.named.append((name, module))
        for step, child in module.named_children():
            path, unit = f"{name}.{step}" if name else step, vars(child).get(UNIT)
            if unit is not None and id(unit) not in seen:
                seen.add(id(unit))
                self.children.append((path, unit))
            elif unit is None and id(child) not in seen:
                self._visit(path, child, seen, is_taken)

    def _all_slots(self) -> Iterator[ParamSlot]:
        for prefix, module in self.named:
            for attribute in module_private.tensor_slots(module)[0]:
                yield ParamSlot(module, attribute, f"{prefix}.{attribute}".lstrip("."))

    def has_changed(self) -> bool:
        return self._outline != module_private.outlines(self._members) or any(
            (value := slot.get()) is not None and (value.requires_grad or is_sharded(value))
            for slot in self._idle
        )

    def as_now(
        self, modules: Sequence[nn.Module], originals: Mapping[int, OriginalParamSpec], unit: str
    ) -> ManagedModules:
        """Finds the modules again after the model was changed.

        `originals` is by the shards' ids.
        """
        places, ids = {s.place for s in self.ignored}, {id(s.get()) for s in self.ignored}
        now = ManagedModules(
            modules, lambda s: s.place in places or id(s.get()) in ids - {id(None)}
        )
        found, now.slots = now.slots, []
        for slot in found:
            value, original = slot.get(), slot.recorded_original()
            if is_sharded(value) or original is not None:
                now.slots.append(
                    slot._replace(
                        original=originals.get(id(value)) or original or OriginalParamSpec()
                    )
                )
            elif not value.requires_grad:
                now._idle.append(slot)
            else:
                raise InvalidValueError(
                    f"the parameter {slot.name!r} of {unit} was added after fully_shard, so each "
                    "rank would train its own copy. Change the model before sharding it, or call "
                    f"fully_shard on the new {type(slot.module).__name__}"
                )
        return now

    def move_buffers(self, device: torch.device) -> None:
        for _, module in self.named:
            for buffer in module_private.tensor_slots(module)[1].values():
                if buffer is not None and not (
                    buffer.is_meta or buffer.device == device or is_sharded(buffer)
                ):
                    buffer.data = buffer.to(device)
