"""Everything that anyshard changes for the whole process. The manual has the same list.

Changes to PyTorch and to the interpreter are made here:

- `admit_tensor_class`, when ShardedTensor is imported: optimizers and clipping may use their
  `foreach` operators on it, and `torch.load` accepts its pickles.
- `wrap_trunc_normal`, at the same time: `nn.init.trunc_normal_` draws a ShardedTensor tile by tile.
- `wrap_total_norm`, likewise: `clip_grad_norm_` sums one number over accelerators, not one for each
  ShardedTensor.
- `runtime/dtensor_patches.py` has what makes PyTorch's code for DTensors take ShardedTensors, and
  what watches DTensor parameters.
- `after_optimizer_steps`, at the first `fully_shard`: a hook runs after every optimizer's step.
- `before_optimizer_steps`, then, and at the first collective on an accelerator: others run first.
- `collector_paused`, during calls on whole state dicts: Python's cycle collector is off. It also
  stands still for the instant in which `other_stacks` looks at the threads.
- `all_objects`, after an abort on an accelerator: the collector runs, and is frozen anew if it was.

These are made beside the state that they look after, and a test keeps this list complete:

- `runtime/interrupts.py` puts a handler in front of the program's for SIGINT, and makes that
  `signal.default_int_handler` if the program's was.
- `runtime/terminations.py` does so for SIGTERM, while a `CheckpointManager` is open, and blocks it
  in the DataLoader workers that are forked meanwhile.
- `runtime/torch_private.py` sets TORCH_NCCL_BLOCKING_WAIT while it makes a communicator, and enters
  a mesh's groups in c10d's registry, with a marker that shows when that is cleared.
- `fsdp/intercepts.py`, at the first `fully_shard`, wraps `data`, `grad`, `requires_grad` and eight
  methods on the classes of a unit's parameters, `data` and `numpy` on Tensor, and
  `share_memory_` and `storage` on DTensor.
- `net/forks.py`, `formats/drafts/folder.py`, `checkpoint/save.py` and `rpc/worker.py` have a forked
  child drop its parent's sockets, locks, saves and RPC worker.
- `comm/background.py`, `comm/flights.py`, `sync/publisher.py`, `sync/subscriber.py` and
  `rpc/api.py` end their threads' work at exit.
- `rpc/autograd/leaves.py`, at the first distributed backward pass, wraps what makes a DDP, and
  what starts autograd's engine.
- `sync/learning/assignments.py` wraps `Module.__setattr__` and `swap_tensors` during a rehearsal.
- `integrations/patch.py`, from `patch_fsdp` until it is undone, replaces FSDP2's functions in every
  module, and `integrations/fallbacks.py` wraps the constructors of FSDP1 and DDP, to warn.
- `integrations/vllm/core.py`, in vLLM's processes, wraps three methods of its `EngineCore`.
"""

from __future__ import annotations

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from anyshard.runtime import torch_private

_LONGEST_PAUSE = 2.0
_pauses: list[float] = []  # when the collector's present pause began
_looking = threading.RLock()


def admit_tensor_class(cls: type[torch.Tensor], rebuild: Callable[..., Any]) -> None:
    """`rebuild` is the function that its pickles name."""
    torch_private.allow_foreach(cls)
    torch.serialization.add_safe_globals([rebuild])


def wrap_trunc_normal(decorator: Callable[[Any], Any]) -> None:
    torch_private.wrap_trunc_normal(decorator)


def wrap_total_norm(decorator: Callable[[Any], Any]) -> None:
    torch_private.wrap_total_norm(decorator)


@cache
def after_optimizer_steps(hook: Callable[..., None]) -> None:
    """Registers `hook`, once."""
    register_optimizer_step_post_hook(hook)


@cache
def before_optimizer_steps(hook: Callable[..., None]) -> None:
    register_optimizer_step_pre_hook(hook)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Holds off Python's cycle collector, until the end or `limit_pause`.

    Thousands of short-lived objects set off full collections, which can cost more than the move.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    _pauses.append(time.monotonic())
    try:
        yield
    finally:
        _pauses.clear()
        gc.enable()


def other_stacks() -> dict[int, FrameType]:
    """The innermost frame of every other thread, by its ident.

    Before Python 3.11.9, a collection within `_current_frames` can deadlock the interpreter. A
    threshold of 0 prevents one, even if another thread enables the collector meanwhile.
    """
    with _looking:
        thresholds = gc.get_threshold()
        try:
            gc.set_threshold(0)
            frames = sys._current_frames()
        finally:
            gc.set_threshold(*thresholds)
    del frames[threading.get_ident()]  # a cycle with this frame would keep all their locals alive
    return frames


def all_objects() -> list[Any]:
    """Every live object that the collector tracks, those that `gc.freeze` has hidden included."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    try:
        gc.collect()
        return gc.get_objects()
    finally:
        if was_frozen:
            gc.freeze()


def limit_pause() -> None:
    """For long waits: other threads may be making garbage meanwhile."""
    if any(time.monotonic() > start + _LONGEST_PAUSE for start in _pauses[:1]):
        _pauses.clear()
        gc.enable()
