"""`RRef`, a handle to a value that stays on one worker, and the counts that say when to free it.

An owner counts each worker's handles, so it can forget those of a worker that dies. A handle that
is passed on stays pinned at the giver until the owner has counted the new one:

    giver --RRef--> receiver --Hold--> owner --Unpin--> giver

Messages between two workers keep their order, so a worker's Drop can't pass its own Hold.
"""

from __future__ import annotations

import itertools
import queue
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import torch

from anyshard.errors import InvalidTypeError, PeerError, PeerTimeoutError
from anyshard.rpc import wire, worker
from anyshard.rpc.connection import Connection
from anyshard.rpc.failures import also_runtime
from anyshard.rpc.futures import Outcome, record_events, wait_events
from anyshard.rpc.pool import Pool, freeing_place
from anyshard.rpc.wire import RefId
from anyshard.rpc.worker import StateError, WorkerInfo
from anyshard.rpc.worker_table import WorkerTable

T = TypeVar("T")
Call = Callable[[Connection, str, Any, Any, float], Any]  # callee, function, args, kwargs, timeout
TimerQueue = queue.SimpleQueue[tuple[Connection, RefId] | None]  # dropped handles; None only wakes


class _RRefAgent(Protocol):
    """What RRefs need of this process's `Agent`."""

    key: int
    members: WorkerTable
    accelerators: list[torch.device]
    numbers: Iterator[int]
    pool: Pool
    rrefs: RRefCounts
    timer_queue: TimerQueue

    def seconds(self, timeout: Any) -> float: ...
    def way(self, kind: str) -> Call: ...
    @property
    def passes(self) -> Any: ...


class RRef(Generic[T]):
    """A handle that can be sent to any worker. The value is freed when no handle is left.

    `RRef(value)` makes this worker the owner of `value`; `rpc.remote` makes the callee the owner.
    """

    __slots__ = ("__weakref__", "_agent", "_creation", "_id", "_owner", "_value")

    _agent: _RRefAgent
    _owner: Connection
    _id: RefId
    _value: Outcome | None  # on the owner
    _creation: Outcome | None  # on the worker that called `remote`

    def __init__(self, value: T, type_hint: Any = None) -> None:
        self._agent = worker.running()
        agent = self._agent
        self._owner, self._id = agent.members.with_key(agent.key), (agent.key, next(agent.numbers))
        self._value, self._creation = agent.rrefs.create(self._id), None
        self._value.events = record_events(agent.accelerators)
        self._value.settle(value)

    @staticmethod
    def _handle(
        agent: _RRefAgent, owner: Connection, id: RefId, value: Outcome | None
    ) -> RRef[Any]:
        ref: RRef[Any] = object.__new__(RRef)
        ref._agent, ref._owner, ref._id, ref._value, ref._creation = agent, owner, id, value, None
        return ref

    def __del__(self) -> None:
        if getattr(self, "_value", self) is None:  # a put is safe in a finalizer, unlike a send
            self._agent.timer_queue.put((self._owner, self._id))

    def owner(self) -> WorkerInfo:
        return self._owner.info

    def owner_name(self) -> str:
        return self._owner.name

    def is_owner(self) -> bool:
        return self._value is not None

    def confirmed_by_owner(self) -> bool:
        """False until the `remote` call that made this handle has succeeded."""
        creation = self._creation
        return creation is None or (creation.is_done and creation.error is None)

    def local_value(self) -> T:
        """On the owner: the value itself, once it is made."""
        if self._value is None:
            raise StateError(
                f"local_value() is for the owner, which is {self._owner.name}: use to_here()"
            )
        return self.to_here()

    def to_here(self, timeout: float = -1.0) -> T:
        """A copy of the value, or the value itself on the owner. Raises the error that made it."""
        limit = self._agent.seconds(timeout)
        deadline = time.monotonic() + limit
        for outcome in filter(None, (self._creation, self._value)):
            if not outcome.is_done:
                with freeing_place():
                    if not outcome.wait(deadline):
                        raise PeerTimeoutError(
                            f"timed out after {limit:g} s waiting for {self._owner.name} to make "
                            "an RRef's value",
                            [self._owner.rank],
                        )
            outcome.result()
        if self._value is None:
            left = max(deadline - time.monotonic(), 1e-3)
            copy: T = self._agent.way("rpc_sync")(self._owner, ".", (self,), {}, left)
            return copy
        wait_events(self._value.events, self._value.value)
        value: T = self._value.value
        return value

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """A backward pass from the value, on its owner. With no context, it is a local one."""
        self._agent.passes.backward_of(self, dist_autograd_ctx_id, bool(retain_graph))

    def rpc_sync(self, timeout: float = -1.0) -> Any:
        """`ref.rpc_sync().method(...)` calls the value's method on its owner."""
        return _Proxy(self, self._agent.way("rpc_sync"), self._agent.seconds(timeout))

    def rpc_async(self, timeout: float = -1.0) -> Any:
        """`ref.rpc_async().method(...)` returns a future."""
        return _Proxy(self, self._agent.way("rpc_async"), self._agent.seconds(timeout))

    def remote(self, timeout: float = -1.0) -> Any:
        """`ref.remote().method(...)` returns an RRef."""
        return _Proxy(self, self._agent.way("rpc_remote"), self._agent.seconds(timeout))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RRef) and (self._agent, self._id) == (other._agent, other._id)

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        return f"RRef(owner={self._owner.name!r}, id={self._id})"

    def __copy__(self) -> RRef[T]:
        return self

    def __deepcopy__(self, memo: Any) -> RRef[T]:
        return self

    def __reduce__(self) -> NoReturn:
        text = "an RRef can't be pickled: pass it in a call, or save its to_here()"
        raise also_runtime(InvalidTypeError(text))


class _Proxy:
    def __init__(self, ref: RRef[Any], call: Call, timeout: float) -> None:
        self.__ref, self.__call, self.__timeout = ref, call, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_Proxy__") or name in ("__deepcopy__", "__wrapped__"):
            raise AttributeError(name)
        ref = self.__ref
        return lambda *args, **kwargs: self.__call(
            ref._owner, f".{name}", (ref, *args), kwargs, self.__timeout
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)


class RRefCounts:
    """One worker's count of who holds the values that it owns, and its pins on others' values.

    A value lives while a handle on its owner, or an entry in `_held`, refers to its Outcome.
    """

    def __init__(self, agent: _RRefAgent) -> None:
        self._agent, self._lock = agent, threading.RLock()
        self._values: weakref.WeakValueDictionary[RefId, Outcome]
        self._values = weakref.WeakValueDictionary()
        self._expected: weakref.WeakValueDictionary[RefId, Outcome]  # named before it was made
        self._expected = weakref.WeakValueDictionary()
        self._held: dict[int, dict[RefId, list[Outcome]]] = defaultdict(dict)  # by holder
        self._pins: dict[int, tuple[int, RRef[Any]]] = {}  # with the receiver's key
        self._numbers = itertools.count()

    def create(self, id: RefId, holder: int | None = None) -> Outcome:
        """The Outcome for a value that this worker will own. `holder` has a handle already."""
        with self._lock:
            value = self._values.setdefault(id, Outcome())
            self._expected.pop(id, None)
            if holder is not None:
                self._held[holder].setdefault(id, []).append(value)
            return value

    def pin(self, refs: Sequence[RRef[Any]], receiver: int) -> list[wire.Ref]:
        """Keeps handles that are about to be sent alive, until `unpin`."""
        if any(ref._agent is not self._agent for ref in refs):
            raise StateError("an RRef from before the last shutdown can't be sent")
        pinned = [wire.Ref(ref._owner.key, ref._id, next(self._numbers)) for ref in refs]
        with self._lock:
            for ref, entry in zip(refs, pinned, strict=True):
                if ref._creation is not None:  # whoever gets the handle may see its error
                    ref._creation.dismiss()
                if ref._owner.peer.gone is None:
                    self._pins[entry.pin] = (receiver, ref)
        return pinned

    def unpin(self, pins: Iterable[int]) -> None:
        with self._lock:
            self._release([self._pins.pop(pin, None) for pin in pins])

    def receive(self, giver: Connection, refs: Sequence[wire.Ref]) -> list[RRef[Any]]:
        """Handles for the RRefs in a message. Tells their owners."""
        agent, handles = self._agent, []
        by_owner = defaultdict(list)
        for ref in refs:
            by_owner[ref.owner].append(ref)
        for owner, some in by_owner.items():
            if owner != agent.key:
                agent.members.with_key(owner).tell(wire.Hold(giver.key, some))
        for ref in refs:
            value = self._find(ref.id, giver) if ref.owner == agent.key else None
            handles.append(RRef._handle(agent, agent.members.with_key(ref.owner), ref.id, value))
        if agent.key in by_owner:
            giver.tell(wire.Unpin([ref.pin for ref in by_owner[agent.key]]))
        return handles

    def hold(self, holder: Connection, note: wire.Hold) -> None:
        giver = self._agent.members.with_key(note.giver)
        with self._lock:
            for ref in note.refs:
                self._held[holder.key].setdefault(ref.id, []).append(self._find(ref.id, giver))
        giver.tell(wire.Unpin([ref.pin for ref in note.refs]))

    def drop(self, holder: Connection, ids: Iterable[RefId]) -> None:
        released = []
        with self._lock:
            held = self._held[holder.key]
            for id in ids:
                if id in held:
                    released.append(held[id].pop())
                    if not held[id]:
                        del held[id]
            self._release(released)

    def forget(self, gone: Connection) -> None:
        """Drops the handles of a worker that has gone, and fails values that awaited its call."""
        with self._lock:
            self._release([self._held.pop(gone.key, None)])
            self.unpin(
                [n for n, (to, ref) in self._pins.items() if gone.key in (to, ref._owner.key)]
            )
            orphans = [value for id, value in self._expected.items() if id[0] == gone.key]
        for value in orphans:
            value.settle(error=gone.lost())

    def close(self) -> None:
        with self._lock:
            held, pins = self._held, self._pins
            self._held, self._pins = defaultdict(dict), {}
            values = list(self._values.values())
        for value in values:
            value.settle(error=StateError("RPC was shut down before the RRef's value was made"))
        del held, pins

    def _find(self, id: RefId, giver: Connection) -> Outcome:
        with self._lock:
            if (value := self._values.get(id)) is None:
                value = self._values[id] = self._expected[id] = Outcome()
                for connection in (giver, self._agent.members.with_key(id[0])):
                    if connection.has_ended:
                        error = f"the RRef's value was lost in passing: {connection.lost()}"
                        value.settle(error=PeerError(error, [connection.rank]))
            return value

    def _release(self, things: list[Any]) -> None:
        """Drops these references on a pool thread, as a value's finalizer may be slow."""
        if things:
            self._agent.pool.submit(("release", -1), things.clear)
