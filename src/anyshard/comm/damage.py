"""What follows once an aborted collective has left garbage that the program may have used.

Nobody can say which tensors were computed from it. So the whole process is held to these rules:

| what | raises |
| --- | --- |
| a collective call | once |
| an optimizer's step | until `barrier` or `load` |
| a save, export or publication | until `load` |

A load vouches only for what it fills. The other tensors that exist then stay *suspect*: they can't
be saved or published, nor take part in an optimizer's step.

A forward or backward that has not ended can't have changed a parameter. So if only its collectives
were aborted, `barrier` vouches for the parameters and the optimizers' state, and for host memory.

An aborted kernel can also pass its garbage on, so the ranks that had launched it are told.
"""

from __future__ import annotations

import copy
import gc
import logging
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec
import torch

from anyshard.comm import votes
from anyshard.comm.connections import Kind
from anyshard.comm.members import Members
from anyshard.errors import AnyshardError

log = logging.getLogger("anyshard")

_ADVICE = (
    "The accelerator had not finished that call, so its results are garbage, and so is whatever "
    "was computed from them. Load a checkpoint, or restart from one"
)


@dataclass
class _Damage:
    error: AnyshardError
    is_contained: bool  # to a forward or backward that has not ended
    is_reported: bool = False
    is_acknowledged: bool = False
    suspects: weakref.WeakValueDictionary[int, torch.UntypedStorage] | None = None  # after a load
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
            if value.layout == torch.strided and not value.is_meta:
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
        is_contained &= not known or known.is_contained
        _found[:] = [_Damage(copy.copy(error), is_contained)]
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
            raise found.as_error(f"{action} is refused: ")
        for key, parts in tensors:
            if found.suspects_any(parts):
                raise found.as_error(f"{action} is refused, as {key!r} has not been loaded since: ")


def acknowledge() -> None:
    """After a barrier, by which the program says that it knows."""
    for found in _found:
        if found.is_contained and found.suspects is None:
            vouch_for(_untouched_by_a_pass())
        elif not found.is_acknowledged:
            log.warning("nothing can be saved until a checkpoint is loaded: %s", found.error)
        found.is_reported = found.is_acknowledged = True


def _untouched_by_a_pass() -> Iterable[object]:
    for value in gc.get_objects():
        if issubclass(type(value), torch.optim.Optimizer):
            yield from _state_of(value)
        elif issubclass(type(value), torch.Tensor):  # noqa: SIM102
            if isinstance(value, torch.nn.Parameter) or value.is_cpu:
                yield value


def _state_of(optimizer: torch.optim.Optimizer) -> list[object]:
    return [value for each in getattr(optimizer, "state", {}).values() for value in each.values()]


def vouch_for(sound: Iterable[object]) -> None:
    """After a load has filled these tensors, and before it makes any others from them."""
    for found in _found:
        found.is_reported = found.is_acknowledged = True
        if found.suspects is None:
            existing = {id(storage): storage for storage in _storages(gc.get_objects())}
            found.suspects = weakref.WeakValueDictionary(existing)
        for storage in _storages(sound):
            found.suspects.pop(id(storage), None)
