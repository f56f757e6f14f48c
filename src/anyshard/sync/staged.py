"""`Staged`: a version that has been fetched, and waits beside the one in use."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping

import torch

from anyshard.errors import InvalidValueError
from anyshard.move.dtypes import as_bits
from anyshard.move.packing import copy_all
from anyshard.move.shards import Shards
from anyshard.runtime import devices, memory

Local = Mapping[str, Shards]


class Staged:
    """What `Subscriber.stage` returns. Its memory is freed by `commit`, or along with it."""

    def __init__(self, version: int, apply: Callable[[], None]) -> None:
        self.version = version
        self._apply: Callable[[], None] | None = apply

    def commit(self) -> int:
        """Copies the version into the target, and returns its number.

        It waits for no other process, so each rank must call it between the same two steps of its
        engine. On an accelerator, the copies are queued on the current stream.
        """
        if self._apply is None:
            raise InvalidValueError(f"version {self.version} has been committed already")
        self._apply()
        spent, self._apply = [self._apply], None
        # Giving host memory back takes a tenth as long as the copy, which the engine needn't wait.
        threading.Thread(target=spent.clear, name="anyshard-free").start()
        return self.version


def buffers_like(targets: Local, device: torch.device | None, has_values: bool) -> Local:
    """New shards on `device`, or on those of `targets`, with their values if need be."""
    buffers = {
        key: s._replace(parts=[memory.empty(p.shape, p.dtype, device or p.device) for p in s.parts])
        for key, s in targets.items()
    }
    if has_values:
        copy(buffers, targets)
    return buffers


def keep_for_this_stream(tensors: Iterable[torch.Tensor]) -> None:
    """Keeps their memory from reuse until it has been read, if another stream made them."""
    for tensor in tensors:
        if devices.is_accelerator(tensor.device):
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))


@torch.inference_mode()
def copy(targets: Local, sources: Local) -> None:
    for key, shards in sources.items():
        for target, source in zip(targets[key].parts, shards.parts, strict=True):
            copy_all([as_bits(target)], [as_bits(source)])
