"""The flag that is set when an accelerator's collective is aborted, and the actions that it blocks.

The host does not wait for an accelerator's collectives. So when one is aborted, its results are
garbage that the program may have computed with already, and nobody can say in which tensors. The
flag therefore covers the whole process, and outlasts the job:

| what | raises |
| --- | --- |
| a collective call | once |
| an optimizer's step, a save, an export or a publication | until a `load` clears the flag |

An aborted kernel can also pass its garbage on, so the other ranks that had launched it are told.
A barrier spreads the flag to all of its ranks.
"""

from __future__ import annotations

import copy
import logging
import weakref
from collections.abc import Iterable

import msgspec
import torch

from anyshard.comm import votes
from anyshard.comm.connections import Kind
from anyshard.comm.group_state import GroupState
from anyshard.errors import AnyshardError

log = logging.getLogger("anyshard")

_ADVICE = (
    "The accelerator had not finished that call, so its results are garbage, and so is whatever "
    "was computed from them. Load a checkpoint of the model and its optimizer, or restart from one"
)


class AbortNotice(msgspec.Struct, array_like=True):
    """An abort's error, as it is sent to other ranks."""

    refusal: votes.Refusal
    ranks: list[int]  # that are to blame

    @staticmethod
    def of(error: AnyshardError) -> AbortNotice:
        return AbortNotice(votes.Refusal.of(error), list(getattr(error, "ranks", ())))

    def error(self) -> AnyshardError:
        return self.refusal.rebuilt(self.refusal.text, self.ranks)


class AbortFlag:
    """Set when a collective is aborted, which may leave garbage in tensors. A load clears it.

    Garbage gets into a model through an optimizer's step. So a load clears the flag once every
    optimizer that has stepped, and still exists, has been loaded, and so have its parameters.
    """

    def __init__(self) -> None:
        self._error: AnyshardError | None = None
        self._is_reported = False
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.sharded_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._loaded: weakref.WeakValueDictionary[int, object]  # optimizers and storages, by id
        self._loaded = weakref.WeakValueDictionary()

    def set(self, error: AnyshardError, rank: int) -> None:
        self._loaded.clear()
        if self._error is None:
            self._error, self._is_reported = copy.copy(error), False
            log.error("rank %d: %s", rank, self._as_error(""))

    def notice(self) -> AbortNotice | None:
        """What a barrier tells the other ranks, which then set their flags too."""
        return None if self._error is None else AbortNotice.of(self._error)

    def raise_if_unreported(self) -> None:
        """Raises the abort's error in the first collective call that follows it."""
        if self._error is not None and not self._is_reported:
            self._is_reported = True
            raise self._as_error("")

    def mark_reported(self) -> None:
        """Lets collective calls run again.

        A barrier calls this, as the program has seen the error.
        """
        self._is_reported = True

    def check(self, action: str) -> None:
        """Raises if the flag is set. `action` is such as "saving"."""
        if self._error is not None:
            self._is_reported = True
            raise self._as_error(f"{action} is refused: ")

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.add(optimizer)
        if self._error is not None:
            raise self._as_error("the optimizer cannot step: ")

    def note_load(self, filled: Iterable[torch.Tensor], owners: Iterable[object]) -> None:
        """Records what a load has restored, and may clear the flag. `owners` have gradients."""
        if self._error is None:
            return
        for loaded in (*owners, *(tensor.untyped_storage() for tensor in filled)):
            self._loaded[id(loaded)] = loaded
        if all(map(self._is_restored, self._optimizers)):
            # No checkpoint replaces gradients, and the abort may have come before the first step.
            for owner in (*self._optimizers, *self.sharded_modules, *self._loaded.values()):
                if isinstance(owner, torch.optim.Optimizer | torch.nn.Module):
                    owner.zero_grad(set_to_none=True)
            self._error = None

    def _is_restored(self, optimizer: torch.optim.Optimizer) -> bool:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        trained = [part for p in parameters if p.requires_grad for part in _local_parts(p)]
        needed: list[object] = [part.untyped_storage() for part in trained if part.numel()]
        if any(optimizer.state.values()):
            needed.append(optimizer)
        return all(id(value) in self._loaded for value in needed)

    def _as_error(self, prefix: str) -> AnyshardError:
        assert self._error is not None
        error = copy.copy(self._error)
        error.args = (f"{prefix}{self._error}. {_ADVICE}",)
        return error


flag = AbortFlag()


def _local_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold a ShardedTensor's or a DTensor's values on this rank."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [value for value in inner if isinstance(value, torch.Tensor)]


_decode = msgspec.msgpack.Decoder(AbortNotice).decode


def declare(group: GroupState, number: int, error: AnyshardError, is_exposed: bool) -> None:
    """Records that the group's collectives from call `number` on have failed, and tells its ranks.

    `is_exposed` says whether this rank's program was given their results before they were done.
    """
    group.last_failure, group.is_broken = copy.copy(error), True
    if is_exposed:
        flag.set(error, group.rank)
    if number not in group.aborted:
        group.aborted.add(number)
        group.tell_all(Kind.ABORTED, number, votes.encode(AbortNotice.of(error)))


def read_notices(group: GroupState) -> AnyshardError | None:
    """Takes in the aborts that other ranks have declared. Returns the error if one is new."""
    connections, error = group.shared.connections, None
    if connections is None:
        return None
    for frame in connections.aborted.pop(group.key, ()):
        if frame.call not in group.aborted and group.history.is_recent(frame.call):
            error = _decode(frame.payload).error()
            declare(group, frame.call, error, group.last_exposed >= frame.call)
    return error
