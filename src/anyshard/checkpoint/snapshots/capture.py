"""Copies a rank's state into a slot. On an accelerator the host does not wait for that.

What only an optimizer writes to is copied on a side stream, beside the next forward and backward,
and the next step of any optimizer is ordered after the copy. All else, such as BatchNorm's
statistics, is copied on the program's own stream, and so comes before any later write.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Iterable, Sequence

import torch

from anyshard import patches, settings
from anyshard.checkpoint.contents import StateToSave
from anyshard.checkpoint.snapshots.plan import PlacedBox
from anyshard.checkpoint.snapshots.slots import Slot
from anyshard.errors import CheckpointError
from anyshard.move import host_staging
from anyshard.runtime import devices, memory, tensor_private
from anyshard.tensor.local import local_part

_POLL_SECONDS = 0.001


class Downloads:
    """One snapshot's copies from accelerators. They land in pinned memory, and go on from there."""

    def __init__(self, nbytes: int) -> None:
        self._slabs = host_staging.PinnedSlabs(nbytes)
        self._pieces: list[tuple[int, list[torch.Tensor]]] = []  # by their address in the slot
        self._events: list[tuple[torch.device, torch.Event]] = []
        self._sources: list[torch.Tensor] = []  # whose memory must not be used again meanwhile
        self._watched: list[tuple[torch.Tensor, int | None]] = []  # each with its version
        self._is_torn = False
        self._lock = threading.Lock()

    def start(self, boxes: Iterable[tuple[int, torch.Tensor]]) -> None:
        """Launches the copies on the current stream."""
        for address, view in boxes:
            self._pieces.append((address, self._slabs.start_download(view)))
            self._sources.append(view)

    def mark_end(self, device: torch.device) -> None:
        self._events.append((device, torch.accelerator.current_stream(device).record_event()))

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        self._watched = [(tensor, tensor_private.version(tensor)) for tensor in tensors]

    def order_writes_after(self) -> None:
        """Has the current stream wait for the copies. The host doesn't."""
        self._stop_watching()
        for device, event in self._events:
            torch.accelerator.current_stream(device).wait_event(event)

    def _stop_watching(self) -> None:
        with self._lock:
            watched, self._watched = self._watched, []
            self._is_torn |= any(tensor_private.version(t) != version for t, version in watched)

    def finish(self) -> bool:
        """Waits, and fills the slot. Returns False if the program wrote to a source too early."""
        deadline = time.monotonic() + settings.timeout()
        for device, event in self._events:
            devices.prepare_to_poll(device)
            while not event.query():
                if time.monotonic() > deadline:
                    raise CheckpointError(f"{device} has not finished its copies in time")
                time.sleep(_POLL_SECONDS)
        self._stop_watching()
        for address, pieces in self._pieces:
            for piece in pieces:
                ctypes.memmove(address, piece.data_ptr(), piece.nbytes)
                address += piece.nbytes
        self._pieces, self._sources = [], []
        self._slabs = host_staging.PinnedSlabs()
        return not self._is_torn


class StepFence:
    """Orders optimizers' steps after the latest downloads. See `patches.OptimizerHooks`."""

    def __init__(self) -> None:
        self.downloads: Downloads | None = None

    def before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if self.downloads is not None:
            self.downloads.order_writes_after()

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        pass


class Copier:
    """Captures the states of one run."""

    def __init__(self) -> None:
        self.may_overlap = True  # until the program is seen to write outside an optimizer's step
        self._fence: StepFence | None = None

    @torch.no_grad()
    def capture(
        self,
        walked: StateToSave,
        boxes: Sequence[PlacedBox],
        views: Sequence[torch.Tensor],
        slot: Slot,
    ) -> Downloads | None:
        """Copies what is in host memory, and launches the copies of the rest, if there is any."""
        far: list[tuple[PlacedBox, int, torch.Tensor]] = []
        for box, address, view in zip(boxes, slot.addresses, views, strict=True):
            is_plain = memory.is_plain_memory(view)
            if is_plain and memory.move_bytes(address, view.data_ptr(), view.nbytes):
                continue
            if view.is_cpu:
                host_staging.copy(slot.view(box), view)
            else:
                far.append((box, address, view))
        return self._download(walked, far) if far else None

    def _download(
        self, walked: StateToSave, far: list[tuple[PlacedBox, int, torch.Tensor]]
    ) -> Downloads:
        downloads = Downloads(sum(view.nbytes for _, _, view in far))
        stepped = _stepped_addresses(walked) if self.may_overlap else set()
        watched: list[torch.Tensor] = []
        for device in {view.device for _, _, view in far}:
            in_order, beside = [], []
            for box, address, view in (each for each in far if each[2].device == device):
                state = walked.own if box.is_own else walked.local
                if state.addresses[box.key] in stepped:
                    beside.append((address, view))
                    watched += (state.leaves[box.key].value, view)
                else:
                    in_order.append((address, view))
            downloads.start(in_order)
            with devices.on_side_stream(device, "snapshot"):
                downloads.start(beside)
                downloads.mark_end(device)
        if watched:
            downloads.watch(watched)
            if self._fence is None:
                patches.OPTIMIZER_HOOKS.install(self, fence := StepFence())
                self._fence = fence
            self._fence.downloads = downloads
        return downloads


def _stepped_addresses(walked: StateToSave) -> set[int]:
    """Where the parameters and the state of the state's optimizers lie."""
    tensors: list[object] = []
    for optimizer in walked.optimizers:
        for group in optimizer.param_groups:
            if not group.get("capturable"):  # the replay of a CUDA graph runs no hooks
                for parameter in group["params"]:
                    tensors += (parameter, *optimizer.state.get(parameter, {}).values())
    return {local_part(t).data_ptr() for t in tensors if isinstance(t, torch.Tensor)}
