"""`WeakLink`: a weak reference that survives `copy.deepcopy` and pickling.

A unit's parent, its neighbours and the hooks on its modules refer to it in this way. Otherwise one
module that the program keeps would keep every shard of its model alive.
"""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class WeakLink(Generic[T]):
    """`get` gives its target, or None if that has been freed."""

    __slots__ = ("_reference",)

    def __init__(self, target: T | None = None) -> None:
        self._reference = None if target is None else weakref.ref(target)

    def get(self) -> T | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> Any:
        return WeakLink, (self.get(),)  # so a copy's link leads to the copy of the target


NO_LINK: WeakLink[Any] = WeakLink()
