"""`Peers`: the data-parallel engines of a mixture of experts, which every request passes through.

An engine's experts also compute the other engines' requests. So before any engine writes, all of
them meet, each between two of its steps. If one doesn't come, none writes.

Each then pulls by itself, so one may get a version that another fails to get. After each step of an
update, an engine therefore posts what it has in the store that vLLM gives them all, and it computes
no request until the others have the same. It never blocks for that: another engine may be inside a
forward pass that needs this one's experts.
"""

from __future__ import annotations

import enum
import time
from typing import Any

import msgspec

from anyshard import settings
from anyshard.errors import PeerTimeoutError

_BUSY_PATIENCE = 10.0  # seconds for which engines that are generating wait for each other


class Verdict(enum.Enum):
    """How the other engines' weights compare with this one's."""

    SAME = enum.auto()
    PENDING = enum.auto()  # some have yet to take the latest step
    MIXED = enum.auto()


class _Post(msgspec.Struct, array_like=True):
    steps: int = 0  # of updates, whether they succeeded or not
    version: int | None = None  # None for the weights that it started with
    is_torn: bool = False


class Peers:
    """The view that the engine with this `index` has of all `count`."""

    def __init__(self, store: Any, index: int, count: int) -> None:
        self._store, self._own = store, _Post()
        self._keys = [f"anyshard/weights/{number}" for number in range(count)]
        self._key = self._keys[index]
        self._has_landed = False  # in the latest step
        self._deadline: float | None = None  # None while all are known to have the same
        self._meetings = 0

    def meet(self, is_busy: bool) -> None:
        """Returns once every engine has come to write. Otherwise it raises, on all that came."""
        store, seconds = self._store, settings.timeout()
        deadline = time.monotonic() + (min(seconds, _BUSY_PATIENCE) if is_busy else seconds)
        while True:
            self._meetings += 1
            if not store.check([decision := f"anyshard/meeting/{self._meetings}"]):
                break  # the earlier ones were given up without this engine
        is_last = store.add(f"{decision}/present", 1) == len(self._keys)
        while not (is_last or store.check([decision]) or time.monotonic() > deadline):
            time.sleep(0.002)
        # The first proposal stands, so an engine that gives up can't be overtaken by the last.
        if store.compare_set(decision, "", "write" if is_last else "stop") != b"write":
            raise PeerTimeoutError(
                "the data-parallel engines share their experts, and not all of them came to this "
                "update, so none has changed. Pause generation first, and send the update to all"
            )

    def post(self, landed: int | None, is_torn: bool) -> None:
        """Tells the others of a step. `landed` is the version that it has put in place, if any."""
        self._has_landed = landed is not None
        version = landed if self._has_landed else self._own.version
        self._own = _Post(self._own.steps + 1, version, is_torn)
        self._store.set(self._key, msgspec.msgpack.encode(self._own))
        self._deadline = time.monotonic() + settings.timeout()

    def verdict(self) -> Verdict:
        """Asks the store, unless the engines have been seen to agree since the last `post`."""
        if self._deadline is None:
            return Verdict.SAME
        posts = [_Post()]
        if self._store.check(self._keys):
            found = self._store.multi_get(self._keys)
            posts = [msgspec.msgpack.decode(data, type=_Post) for data in found]
        is_same = all(post.version == self._own.version and not post.is_torn for post in posts)
        is_ahead = any(post.steps < self._own.steps for post in posts)
        if is_ahead and not (is_same and self._has_landed) and time.monotonic() < self._deadline:
            return Verdict.PENDING
        if is_same:
            self._deadline = None
        return Verdict.SAME if is_same else Verdict.MIXED
