"""`DeviceThread`: autograd's thread for an accelerator, which can outlast a backward that fails.

When a node on the CPU fails, `backward` raises at once, while that thread finishes the node that it
is in. That may be one that delivers gradients, or a checkpoint with a whole backward inside it. So
the program waits for the node before it uses a shard's `.grad`, the model, or any anyshard call.
"""

from __future__ import annotations

import threading
import time
import weakref

from anyshard import settings
from anyshard.comm import threads
from anyshard.errors import PeerTimeoutError

_POLL = 0.001  # seconds


class DeviceThread:
    """The part that an accelerator's thread takes in one backward.

    `token` refers to an object that only autograd holds, which drops it after the last node.
    `caller` is the thread that has most likely called `backward`. Autograd doesn't say which did.
    """

    def __init__(self, token: weakref.ref[object], caller: int | None) -> None:
        self._token, self._caller = token, caller

    def wait_if_left_behind(self) -> bool:
        """If `backward` has returned, waits for the last node. Call it outside autograd.

        Returns False at once to other threads while the backward runs, as a hook may wait for them.
        """
        if threading.get_ident() != self._caller and threads.is_another_calling_backward():
            return False
        deadline = time.monotonic() + settings.timeout()
        while self._token() is not None:
            if time.monotonic() > deadline:
                raise PeerTimeoutError(
                    f"autograd's thread is still in the last backward after {settings.timeout():g} "
                    "s. A hook or a custom function there may be waiting for this thread, or for "
                    "another rank. If it is only slow, raise ANYSHARD_TIMEOUT"
                )
            time.sleep(_POLL)
        return True
