"""What follows once an aborted collective has left garbage that the program may have used.

Nobody can say which tensors were computed from it. So the whole process is held to these rules:

| what | raises |
| --- | --- |
| a collective call | once |
| an optimizer's step | until `barrier` or `load` |
| a save, export or publication | until every trainable parameter has been loaded |

The other tensors that exist by then stay *suspect*, unless they were loaded too: they can't be
saved or published, nor take part in an optimizer's step.

A forward or backward that has not ended can't have changed a parameter. So if only its collectives
were aborted, `barrier` vouches for the parameters and the optimizers' state, as a load would.

An aborted kernel can also pass its garbage on, so the ranks that had launched it are told.
"""

from __future__ import annotations

import copy
import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import torch

from anyshard.comm import votes
from anyshard.comm.connections import Kind
from anyshard.comm.members import Members
from anyshard.errors import AnyshardError
from anyshard.runtime import patches

T = TypeVar("T")

log = logging.getLogger("anyshard")

_ADVICE = (
    "The accelerator had not finished that call, so its results are garbage, and so is whatever "
    "was computed from them. Load a checkpoint, or restart from one"
)


_Storages = weakref.WeakValueDictionary[int, torch.UntypedStorage]  # by their ids


@dataclass
class _Damage:
    error: AnyshardError
    is_contained: bool  # to a forward or backward that has not ended
    is_reported: bool = False
    is_acknowledged: bool = False
    sound: _Storages = field(default_factory=weakref.WeakValueDictionary)
    unloaded: str = ""  # which trainable parameters are not among those
    suspects: _Storages | None = None  # once there are no such parameters
    earlier: _Storages | None = None  # the suspects of the damage before this
    cleared: weakref.WeakSet[torch.optim.Optimizer] = field(default_factory=weakref.WeakSet)

    def as_error(self, prefix: str = "") -> AnyshardError:
        error = copy.copy(self.error)
        error.args = (f"{prefix}{self.error}. {_ADVICE}",)
        return error

    def suspects_any(self, tensors: Iterable[object]) -> bool:
        return any(id(storage) in (self.suspects or ()) for storage in _storages(tensors))


def _storages(values: Iterable[object]) -> Iterable[torch.UntypedStorage]:
    """Those of the tensors among `values`, and of the tensors that those wrap."""
    for value in values:
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            assert isinstance(value, torch.Tensor)
            if value.layout == torch.strided and value.numel() and not value.is_meta:
                try:
                    yield value.untyped_storage()
                except RuntimeError:  # such as one that `torch.func` has made
                    continue
        elif issubclass(type(value), torch.Tensor) and hasattr(value, "__tensor_flatten__"):
            yield from _storages(getattr(value, name) for name in value.__tensor_flatten__()[0])


class _Notice(msgspec.Struct, array_like=True):
    refusal: votes.Refusal
    ranks: list[int]  # that are to blame


_found: list[_Damage] = []  # one at most
_decode = msgspec.msgpack.Decoder(_Notice).decode


def declare(members: Members, number: int, error: AnyshardError, is_exposed: bool) -> None:
    """Says that the group's launches from call `number` on have failed, here and to the others."""
    members.last_failure, members.is_broken = copy.copy(error), True
    known, is_contained = next(iter(_found), None), number > members.last_escaped
    if is_exposed and (not known or known.is_acknowledged or known.is_contained > is_contained):
        is_contained &= not known or known.is_contained or known.suspects is not None
        _found[:] = [
            _Damage(copy.copy(error), is_contained, earlier=known.suspects if known else None)
        ]
        log.error("rank %d: %s", members.rank, _found[0].as_error())
    if number not in members.aborted:
        members.aborted.add(number)
        notice = _Notice(votes.Refusal.of(error), list(getattr(error, "ranks", ())))
        members.tell_all(Kind.ABORTED, number, votes.encode(notice))


def heard_by(members: Members) -> AnyshardError | None:
    """Takes in what other ranks have declared, and returns the error if any of it is new."""
    connections, error = members.shared.connections, None
    for frame in connections.aborted.pop(members.key, ()) if connections else ():
        if frame.call not in members.aborted and members.history.is_recent(frame.call):
            notice = _decode(frame.payload)
            error = notice.refusal.rebuilt(notice.refusal.text, notice.ranks)
            declare(members, frame.call, error, members.last_exposed >= frame.call)
    return error


def take_news() -> AnyshardError | None:
    """The error for a call to raise, if no call has yet."""
    if not _found or _found[0].is_reported:
        return None
    _found[0].is_reported = True
    return _found[0].as_error()


def refuse_to_step(optimizer: torch.optim.Optimizer) -> None:
    for found in _found:
        if not found.is_acknowledged:
            raise found.as_error("the optimizer cannot step: ")
        if found.suspects and optimizer not in found.cleared:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            if found.suspects_any(p.grad for p in parameters):
                raise found.as_error(
                    "call zero_grad(set_to_none=True), as a gradient predates this: "
                )
            if found.suspects_any([*parameters, *_state_of(optimizer)]):
                raise found.as_error("the optimizer or its model has not been loaded since this: ")
            found.cleared.add(optimizer)


def refuse_to_keep(action: str, tensors: Iterable[tuple[str, Iterable[torch.Tensor]]]) -> None:
    for found in _found:
        found.is_reported = True
        if found.suspects is None:
            raise found.as_error(f"{action} is refused{found.unloaded}: ")
        for key, parts in tensors:
            if found.suspects_any(parts):
                raise found.as_error(f"{action} is refused, as {key!r} has not been loaded since: ")


def acknowledge() -> None:
    """After a barrier, by which the program says that it knows."""
    for found in _found:
        if found.is_contained and found.suspects is None:
            untouched = _storages(_parameters_and_optimizer_state())
            _vouch(found, [each for each in untouched if id(each) not in (found.earlier or ())])
        elif not found.is_acknowledged:
            log.warning("nothing can be saved until a checkpoint is loaded: %s", found.error)
        found.is_reported = found.is_acknowledged = True


@contextmanager
def restoring(
    filled: Iterable[torch.Tensor], optimizers: Sequence[torch.optim.Optimizer]
) -> Iterator[None]:
    """For the end of a load that has `filled` these tensors, and now gives objects their state."""
    if (found := next(iter(_found), None)) is None:
        yield
        return

    def state() -> dict[int, torch.UntypedStorage]:
        return {id(s): s for each in optimizers for s in _storages(_state_of(each))}

    found.is_reported = found.is_acknowledged = True
    _vouch(found, _storages(filled))
    before = state()
    yield
    _vouch(found, [storage for key, storage in state().items() if key not in before])


def _vouch(found: _Damage, storages: Iterable[torch.UntypedStorage]) -> None:
    found.sound.update((id(storage), storage) for storage in storages)
    if found.suspects is None:
        tensors = _all_of(torch.Tensor)
        leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        if unloaded := [
            tuple(leaf.shape)
            for leaf in leaves
            if isinstance(leaf, torch.nn.Parameter)
            and any(id(each) not in found.sound for each in _storages([leaf]))
        ]:
            found.unloaded = (
                f", as {len(unloaded)} trainable parameter(s), such as one of shape {unloaded[0]}, "
                "have been neither loaded nor deleted since"
            )
            return
        existing = _storages([*tensors, *(leaf.grad for leaf in leaves)])
        found.suspects = weakref.WeakValueDictionary((id(each), each) for each in existing)
    for key in found.sound:
        found.suspects.pop(key, None)


def _all_of(kind: type[T]) -> list[T]:
    return [value for value in patches.all_objects() if issubclass(type(value), kind)]


def _parameters_and_optimizer_state() -> Iterable[object]:
    yield from (each for each in _all_of(torch.Tensor) if isinstance(each, torch.nn.Parameter))
    for optimizer in _all_of(torch.optim.Optimizer):
        yield from _state_of(optimizer)


def _state_of(optimizer: torch.optim.Optimizer) -> list[object]:
    dicts = [*getattr(optimizer, "state", {}).values(), *getattr(optimizer, "param_groups", ())]
    return [value for each in dicts for value in each.values()]
