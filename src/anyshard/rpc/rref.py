"""`RRef`: a handle to a value that stays on one worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from anyshard.errors import InvalidTypeError, PeerTimeoutError
from anyshard.rpc import pool, streams, worker
from anyshard.rpc.futures import Outcome
from anyshard.rpc.worker import StateError, WorkerInfo

if TYPE_CHECKING:
    from anyshard.rpc.agent import Agent
    from anyshard.rpc.link import Link
    from anyshard.rpc.wire import RefId

T = TypeVar("T")


class RRef(Generic[T]):
    """A handle that can be sent to any worker. The value is freed when no handle is left.

    `RRef(value)` makes this worker the owner of `value`; `rpc.remote` makes the callee the owner.
    """

    __slots__ = ("__weakref__", "_agent", "_creation", "_id", "_owner", "_value")

    _agent: Agent
    _owner: Link
    _id: RefId
    _value: Outcome | None  # on the owner
    _creation: Outcome | None  # on the worker that called `remote`

    def __init__(self, value: T, type_hint: Any = None) -> None:
        agent = self._agent = worker.running()
        self._owner, self._id = agent.links[agent.rank], (agent.rank, next(agent.numbers))
        self._value, self._creation = agent.ledger.create(self._id), None
        self._value.marks = streams.mark(agent.accelerators)
        self._value.settle(value)

    @staticmethod
    def _handle(agent: Agent, owner: Link, id: RefId, value: Outcome | None) -> RRef[Any]:
        ref: RRef[Any] = object.__new__(RRef)
        ref._agent, ref._owner, ref._id, ref._value, ref._creation = agent, owner, id, value, None
        return ref

    def __del__(self) -> None:
        if getattr(self, "_value", self) is None:
            self._agent.chores.put((self._owner, self._id))  # safe in a finalizer, unlike a send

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
                with pool.standing_aside():
                    if not outcome.wait(deadline):
                        raise PeerTimeoutError(
                            f"timed out after {limit:g} s waiting for {self._owner.name} to make "
                            "an RRef's value",
                            [self._owner.rank],
                        )
            outcome.result()
        if self._value is None:
            left = max(deadline - time.monotonic(), 1e-3)
            copy: T = self._agent.call(self._owner, ".", (self,), {}, left)
            return copy
        streams.follow(self._value.marks)
        value: T = self._value.value
        return value

    def rpc_sync(self, timeout: float = -1.0) -> Any:
        """`ref.rpc_sync().method(...)` calls the value's method on its owner."""
        return _Proxy(self, self._agent.call, self._agent.seconds(timeout))

    def rpc_async(self, timeout: float = -1.0) -> Any:
        """`ref.rpc_async().method(...)` returns a future."""
        return _Proxy(self, self._agent.call_async, self._agent.seconds(timeout))

    def remote(self, timeout: float = -1.0) -> Any:
        """`ref.remote().method(...)` returns an RRef."""
        return _Proxy(self, self._agent.call_remote, self._agent.seconds(timeout))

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
        raise InvalidTypeError("an RRef can't be pickled: pass it in a call, or save its to_here()")


class _Proxy:
    def __init__(self, ref: RRef[Any], call: Callable[..., Any], timeout: float) -> None:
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
