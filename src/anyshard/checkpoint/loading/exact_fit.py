"""The short way for one process whose dict of plain tensors is just what a file holds.

Then there is nothing to match, to cast or to agree on, and those are most of the cost of a small
tensor. Whatever else a load meets takes the steps in `run.py`.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch

from anyshard.comm import abort_state
from anyshard.formats import whole_reads
from anyshard.formats.storage import is_url
from anyshard.formats.stored import OneBox, Stored
from anyshard.move.dtypes import named_dtype
from anyshard.progress import Progress, reporting
from anyshard.runtime import memory
from anyshard.tensor.local import has_memory


def stretches(stored: Stored, into: Any) -> list[whole_reads.Stretch] | None:
    """What fills each tensor of `into`, or None unless they all fit exactly."""
    if type(into) not in (dict, OrderedDict) or into.keys() != stored.tensors.keys():
        return None
    if stored.values or stored.blocked or is_url(stored.location):
        return None
    found, addresses = [], set()
    for key, (path, shape, dtype, boxes, _) in stored.tensors.items():
        tensor = into[key]
        is_plain = type(tensor) is torch.Tensor and not tensor.__dict__ and not tensor.is_nested
        if not (is_plain and type(boxes) is OneBox and len(path) == 1):
            return None
        if tensor.shape != shape or tensor.dtype != named_dtype(dtype) or 0 in shape:
            return None
        is_memory = tensor.layout == torch.strided and memory.is_plain_memory(tensor)
        if not (is_memory and has_memory(tensor) and boxes.extent.is_dense(shape)):
            return None
        if boxes.extent.record is not None and boxes.extent.record.nbytes != boxes.extent.nbytes:
            return None
        addresses.add(tensor.data_ptr())
        found.append((boxes.extent, 0, memory.bytes_of(tensor)))
    return found if len(addresses) == len(found) else None  # ties have rules of their own


def fill(stored: Stored, into: Any, found: list[whole_reads.Stretch], progress: Progress) -> None:
    torch.autograd.graph.increment_version(list(into.values()))
    total = sum(extent.nbytes for extent, _, _ in found)
    with reporting(progress, f"loading {stored.location}", total, True) as advance:
        whole_reads.read_all(stored, found, torch.get_num_threads(), advance)
    abort_state.flag.note_load(into.values(), ())
