"""`PendingCollective`: work that has been launched on an accelerator, and may never finish."""

from __future__ import annotations

import copy
import threading
import time
from typing import Any, Protocol

import torch

from anyshard.comm import abort_state
from anyshard.comm.call_channel import CallChannel
from anyshard.comm.connections import GRACE
from anyshard.errors import AnyshardError, PeerError
from anyshard.runtime import devices

TICK = 0.1  # seconds between two looks at a pending collective


class Communicators(Protocol):
    """The NCCL or XCCL communicators of one group. Any thread may end them, in either way."""

    device: torch.device

    def abort(self) -> None:
        """Ends them at once, and leaves garbage in the results that were under way."""

    def close(self) -> None:
        """Ends them once their last bytes have left."""


class PendingCollective:
    """What one call has launched on one stream."""

    def __init__(self, channel: CallChannel, communicators: Communicators) -> None:
        self.channel, self.communicators = channel, communicators
        self.since = time.monotonic()  # when it was launched, or the one before it landed
        self.is_launched = False
        self.event: torch.Event | None = None  # at its end
        self.is_exposed = False  # whether the program can get at its results before they are done
        self.doubted_at: float | None = None  # since a peer has left that it may be waiting for
        self.error: AnyshardError | None = None
        self.fault = ""  # what the accelerator said, if it could not be polled
        self.held: Any = None  # memory that it uses on a side stream, until `join`
        self.is_over = threading.Event()

    def is_completed(self) -> bool:
        try:
            return self.is_launched and (self.event is None or self.event.query())
        except RuntimeError as error:
            self.fault = str(error).partition("\n")[0]
            return False

    def is_orphaned(self) -> bool:
        """Whether a later call failed before any vote confirmed that every rank launched this one.

        It may then never finish.
        """
        return self.channel.group.last_vote <= self.channel.number <= self.channel.group.failed_in

    def join(self, *streams: torch.Stream) -> None:
        """Makes `streams` wait for the collective.

        Memory allocated on one of them may then be freed.
        """
        assert self.event is not None
        for stream in streams:
            stream.wait_event(self.event)
        self.held = None

    def wait(self) -> None:
        """Blocks the host until the collective has completed or has been aborted."""
        if self.event is not None:
            self.event.synchronize()

    def note_launched(self) -> None:
        self.event, self.is_launched = devices.record_event(self.communicators.device), True

    def check(self) -> None:
        """Raises if it will not complete."""
        channel, group, now = self.channel, self.channel.group, time.monotonic()
        if self.fault:
            raise PeerError(f"rank {group.rank} lost its accelerator: {self.fault}", [group.rank])
        if now - self.since < TICK:
            return
        peers = set().union(*channel.launched_among or ()) - {group.rank}
        channel.connections.pump(0, channel.connections.news)
        if error := abort_state.read_notices(group):
            raise error
        is_orphaned = self.is_orphaned()
        if self.doubted_at is None and (is_orphaned or channel.have_left(peers)):
            self.doubted_at = now
        # A peer may finish its side and leave a moment before ours is seen to be done.
        is_hopeless = self.doubted_at is not None and now - self.doubted_at > 2 * GRACE
        if is_hopeless and is_orphaned and group.last_failure is not None:
            raise copy.copy(group.last_failure)
        if is_hopeless or channel.is_given_up() or channel.is_overdue(peers, now - self.since):
            self.doubted_at = now
            channel.give_up(peers, has_timed_out=now - self.since > channel.timeout)
