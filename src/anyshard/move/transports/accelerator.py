"""`Accelerator`: a group's NCCL or XCCL communicators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from anyshard import settings
from anyshard.comm import watchdog
from anyshard.comm.call import Call
from anyshard.comm.call_channel import CallChannel
from anyshard.comm.connections import GRACE
from anyshard.comm.pending import PendingCollective
from anyshard.comm.votes import Ranks
from anyshard.move.transports.c10d import Collectives, Operation
from anyshard.runtime import c10d_private, devices
from anyshard.runtime.threads import join_all, start_thread


class Accelerator(Collectives):
    """NCCL or XCCL. The host does not wait for its work, so the watchdog keeps the deadline."""

    def __init__(self, call: Call, name: str, device: torch.device) -> None:
        super().__init__(call, name, device)
        self._has_ended = False
        # The batches that no stream has waited for, by their work. They keep their memory alive.
        self._batches: dict[Any, list[Operation]] = {}

    def _open(self, channel: CallChannel, ranks: Ranks) -> Any:
        self._check_usable()
        devices.select(self.device)
        group = super()._open(channel, ranks)
        # A first batch of sends would need every member. After a collective, any pair may talk.
        group.allreduce([torch.zeros(1, device=self.device)]).wait()
        devices.synchronize(self.device)
        return group

    def _check_usable(self) -> None:
        if self._has_ended:
            raise dist.DistBackendError("the communicator was aborted")

    @contextmanager
    def launching(
        self, channel: CallChannel, is_awaited: bool = False
    ) -> Iterator[PendingCollective]:
        with watchdog.launching(channel, self, is_awaited) as collective:
            try:
                yield collective
            finally:
                self.finish(channel, list(self._batches), [])  # there are some only after an error

    @contextmanager
    def in_background(
        self, channel: CallChannel, purpose: str, held: Sequence[torch.Tensor], after: str = ""
    ) -> Iterator[Callable[[], None]]:
        origin = torch.accelerator.current_stream(self.device)

        def join() -> None:
            current = torch.accelerator.current_stream(self.device)
            if current != origin:  # on which the tensors were allocated
                for tensor in collective.held or ():
                    tensor.record_stream(current)
            collective.join(*{origin, current})

        with (
            devices.on_side_stream(self.device, purpose, after),
            watchdog.launching(channel, self, is_awaited=False) as collective,
        ):
            collective.held = held
            yield join

    def _collective(self, channel: CallChannel, ranks: Ranks, launch: Callable[[Any], Any]) -> None:
        self._launch(channel, ranks, partial(launch, self.connect(channel, ranks)))

    def launch(self, channel: CallChannel, operations: list[Operation]) -> list[Any]:
        everyone = self.connect(channel)

        def post() -> None:
            for is_send, peer, data in operations:
                method = everyone.send if is_send else everyone.recv
                method([c10d_private.unrecorded(data)], self._index[peer], 0)

        peers = [operation.peer for operation in operations]
        work = self._launch(
            channel, peers, partial(c10d_private.batched, everyone, self.device, post)
        )
        self._batches[work] = operations
        return [work]

    def _launch(
        self, channel: CallChannel, ranks: Collection[int], launch: Callable[[], Any]
    ) -> Any:
        assert channel.launched_among is not None, "launch only within `launching`"
        channel.launched_among.append(ranks)
        try:
            return launch()
        except RuntimeError:
            self._check_usable()  # not every release of PyTorch gives that error its own class
            raise

    def finish(self, channel: CallChannel, works: list[Any], peers: list[int]) -> None:
        for work in works:
            c10d_private.follow(work)
            del self._batches[work]

    def abort(self) -> None:
        self._end("abort", self._take_groups(), 3 * GRACE)

    def close(self) -> None:
        groups = self._take_groups()
        # An early abort would cut off bytes that a slow peer has yet to take.
        if not self._end("shutdown", groups, settings.timeout()):
            self._end("abort", groups, 3 * GRACE)

    def _take_groups(self) -> list[Any]:
        self._has_ended = True
        groups, self._groups = self._groups, {}
        return list(groups.values())

    def _end(self, method: str, groups: list[Any], seconds: float) -> bool:
        """Calls a method of each group, all at once. Returns whether they returned in time.

        Ending a communicator frees memory, which waits for the whole device. So one at a time, the
        first would wait for the second's stuck kernel.
        """

        def end(group: Any) -> None:
            devices.select(self.device)
            getattr(group, method)()

        return join_all([start_thread(partial(end, group), "abort") for group in groups], seconds)
