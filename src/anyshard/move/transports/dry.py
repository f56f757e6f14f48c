"""`DryCollectives`: NCCL's path under PyTorch's fake process group. See `comm/dry_run.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from anyshard.comm.call_channel import CallChannel
from anyshard.comm.votes import Ranks
from anyshard.move.transports.c10d import Collectives, Operation


class DryCollectives(Collectives):
    """Sends nothing. It fills what would have arrived, so that no stray bytes turn into NaNs."""

    def __init__(self, device: torch.device) -> None:
        self.name, self.device = "fake", device

    def connect(self, channel: CallChannel, ranks: Ranks | None = None) -> None:
        """Has no effect."""

    def launching(
        self, channel: CallChannel, is_awaited: bool = False
    ) -> AbstractContextManager[Any]:
        return nullcontext()

    def in_background(
        self, channel: CallChannel, purpose: str, held: Sequence[torch.Tensor], after: str = ""
    ) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)

    def _collective(self, channel: CallChannel, ranks: Ranks, launch: Callable[[Any], Any]) -> None:
        """Has no effect, which leaves an all-reduce with this rank's term."""

    def all_gather(
        self, channel: CallChannel, ranks: Ranks, whole: torch.Tensor, own: torch.Tensor
    ) -> None:
        whole.view(len(ranks), -1).copy_(own.reshape(-1).clone())

    def reduce_scatter(
        self, channel: CallChannel, ranks: Ranks, own: torch.Tensor, whole: torch.Tensor, op: Any
    ) -> None:
        own.copy_(whole.view(len(ranks), *own.shape)[0])

    def launch(self, channel: CallChannel, operations: list[Operation]) -> list[Any]:
        for operation in operations:
            if not operation.is_send:
                operation.data.zero_()
        return []

    def finish(self, channel: CallChannel, works: list[Any], peers: list[int]) -> None:
        """Has no effect."""

    def abort(self) -> None:
        """Has no effect."""
