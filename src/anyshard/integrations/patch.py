"""`patch_fsdp`: switches every user of PyTorch's `fully_shard` over to anyshard's, and back."""

import threading
from collections.abc import Callable
from typing import Self

from anyshard import patches
from anyshard.integrations import fsdp2
from anyshard.integrations.fallbacks import warn_of_fallbacks
from anyshard.integrations.fsdp2_private import ORIGINALS
from anyshard.integrations.rebinding import rebind

_PAIRS = [(theirs, getattr(fsdp2, name)) for name, theirs in ORIGINALS.items()]
_lock = threading.RLock()
_active: set["FSDPPatch"] = set()


class FSDPPatch:
    """One call of `patch_fsdp`. As a context manager, it is on until the end of the block."""

    def undo(self) -> None:
        """Gives PyTorch its functions back, unless another call's patch is still on.

        Models that were sharded meanwhile stay anyshard's. Undoing twice does nothing more.
        """
        with _lock:
            _active.discard(self)
            if not _active:
                patches.FSDP2_FUNCTIONS.undo()
                patches.FALLBACK_WARNINGS.undo()

    def __enter__(self) -> Self:
        with _lock:
            if _active:
                rebind(_PAIRS)  # for modules that have got hold of PyTorch's functions since
            patches.FSDP2_FUNCTIONS.install(_switch_to_ours)
            warn_of_fallbacks()
            _active.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _switch_to_ours() -> Callable[[], None]:
    """Returns the function that switches back."""
    rebind(_PAIRS)
    return lambda: rebind((ours, pytorchs) for pytorchs, ours in _PAIRS)


def patch_fsdp() -> FSDPPatch:
    """Makes PyTorch's `fully_shard` anyshard's, with `as_dtensor=True`, in this whole process.

    `register_fsdp_forward_method` and `share_comm_ctx` follow it. Modules that have imported any
    of them already are switched too, whatever they call them. PyTorch's `FSDPModule` and policy
    classes stay as they are.

    It is not collective, but every rank must call it before the model is sharded. It lasts until
    the result's `undo()`, or the end of a `with` block.
    """
    return FSDPPatch().__enter__()
