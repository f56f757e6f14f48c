"""Refuses a model in which two parameters share memory (`a.data = b.data`): shards would not.

The two may be in different units, and the first unit's call frees the memory. So each unit keeps a
note of where its parameters were, and the call for the module around both compares those.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from anyshard.errors import InvalidValueError
from anyshard.fsdp import replaced
from anyshard.fsdp.slots import ParamSlot


class FormerMemory(NamedTuple):
    """The bytes that a parameter had before it was sharded."""

    storage: int  # a number that, unlike an address, is never used again
    start: int
    stop: int
    parameter: int  # its id
    is_trainable: bool
    name: str


class StorageNumbers:
    """A job's numbers for the storages that parameters have had."""

    def __init__(self, job: object) -> None:
        self._numbers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._unused = itertools.count(secrets.randbits(62))  # a model may come from another job

    def memory_of(self, slots: Iterable[ParamSlot]) -> list[FormerMemory]:
        found = []
        for slot in slots:
            if replaced.successor_of(p := slot.get()) is not None:  # an earlier unit has it
                continue
            is_plain = type(p).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            if is_plain and p.layout == torch.strided and p.numel() and not p.is_meta:
                number = self._numbers.setdefault(p.untyped_storage(), next(self._unused))
                start = p.storage_offset() * p.itemsize
                # Strided views may interleave, so for those only the first element counts.
                stop = start + (p.nbytes if p.is_contiguous() else p.itemsize)
                found.append(FormerMemory(number, start, stop, id(p), p.requires_grad, slot.name))
        return found


def refuse_overlaps(memory: Sequence[FormerMemory]) -> None:
    """Raises if a trainable parameter's memory overlaps another parameter's."""
    furthest = None  # of those so far on this storage, the one that ends last
    for each in sorted(memory):
        if furthest is None or furthest.storage != each.storage:
            furthest = each
        is_overlap = each.start < furthest.stop and each.parameter != furthest.parameter
        if is_overlap and (each.is_trainable or furthest.is_trainable):
            first, second = sorted((furthest, each), key=memory.index)
            raise InvalidValueError(
                f"the parameters {first.name!r} and {second.name!r} share their memory, which "
                "their shards would not. Assign one Parameter to both modules, or clone one"
            )
        furthest = max(furthest, each, key=lambda one: one.stop)
