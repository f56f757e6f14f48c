"""`DeviceThread`: autograd's thread for an accelerator, which can outlast a backward that fails.

When a node on the CPU fails, `backward` raises at once, while that thread finishes the node that it
is in. That may be one that delivers gradients, or a checkpoint with a whole backward inside it.

So the program's first use of a gradient cuts the thread off from `.grad`. It waits only for a write
or a hook that is under way, since the thread may be waiting for a rank that has gone on. A forward
or an anyshard call, which those ranks will join, waits for the whole node.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyshard import settings
from anyshard.comm import threads
from anyshard.errors import PeerTimeoutError
from anyshard.runtime import autograd_private

_POLL = 0.001  # seconds


class DeviceThread:
    """The part that an accelerator's thread takes in one backward. That thread makes it.

    `token` refers to an object that only autograd holds, which drops it after the last node.
    Autograd doesn't say which thread has called `backward`: `likely_caller` is the best guess.
    """

    def __init__(
        self, token: weakref.ref[object], likely_caller: int | None, before_call: Callable[[], None]
    ) -> None:
        self.before_call, self.is_cut_off = before_call, False
        self.writing = threading.RLock()  # held while it reads or writes a `.grad`
        self._token, self._likely_caller = token, likely_caller
        seen = threads.calling_backward()
        self._callers = {likely_caller} if likely_caller in seen else seen

    def is_left_behind(self) -> bool:
        """Whether `backward` has returned without it. For threads outside autograd."""
        if self._callers:
            return self._callers.isdisjoint(threads.calling_backward())
        return threading.get_ident() == self._likely_caller

    def before_gradient_use(self) -> None:
        """Cuts the thread off from `.grad`, if it has been left behind."""
        if self.is_cut_off or autograd_private.in_backward() or not self.is_left_behind():
            return
        if not self.writing.acquire(timeout=min(settings.timeout(), threading.TIMEOUT_MAX)):
            raise _still_running()
        self.is_cut_off = True
        self.writing.release()

    def wait(self) -> None:
        """Waits until the thread has finished its last node."""
        deadline = time.monotonic() + settings.timeout()
        while self._token() is not None:
            if time.monotonic() > deadline:
                raise _still_running()
            time.sleep(_POLL)


def _still_running() -> PeerTimeoutError:
    return PeerTimeoutError(
        f"autograd's thread is still in the last backward after {settings.timeout():g} s. A hook "
        "or a custom function there may be waiting for this thread, or for another rank. If it is "
        "only slow, raise ANYSHARD_TIMEOUT"
    )


@contextmanager
def gradient_access() -> Iterator[bool]:
    """For a block that uses shards' `.grad`. Gives False if this thread has been cut off."""
    running = threads.device_backward.thread
    if running is None or not threads.is_native(threading.current_thread()):
        yield True
    else:
        with running.writing:
            yield not running.is_cut_off
