"""`Rows`: the layout that NCCL's collectives need, and the one place that launches them on it.

An all-gather or a reduce-scatter works on one buffer with an equal row for each rank. So shards are
padded to the largest, and copied in and out. Moves (`executors/native.py`) and training
(`buckets.py`) differ only in what they put in a row.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

from anyshard.comm.call import Ranks
from anyshard.comm.call_channel import CallChannel
from anyshard.geometry.strided import Copy
from anyshard.move.transports.c10d import Collectives


class Rows:
    """A new buffer with a row of `width` elements for each of `ranks`, which include `rank`."""

    def __init__(
        self, ranks: Ranks, rank: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.ranks, self._rank = ranks, rank
        self.data = torch.empty((len(ranks), width), dtype=dtype, device=device)

    @property
    def flat(self) -> torch.Tensor:
        return self.data.view(-1)

    @property
    def own(self) -> torch.Tensor:
        """This rank's row."""
        return self.data[self.ranks.index(self._rank)]

    def all_gather(self, backend: Collectives, channel: CallChannel) -> None:
        """Fills every row with what its rank has put in its own. Collective."""
        backend.all_gather(channel, self.ranks, self.flat, self.own)


def launch_sum(
    backend: Collectives,
    channel: CallChannel,
    total: torch.Tensor,
    divisor: float,
    scattered: tuple[Ranks, torch.Tensor] | None = None,
    replicas: Ranks = (),
) -> float:
    """Launches a sum over ranks into `total`. Returns what that must still be divided by.

    Args:
        divisor: what the sum is to be divided by. NCCL takes a plain mean itself, saving a kernel.
        scattered: ranks and their flat rows, which are reduce-scattered into `total` first.
        replicas: ranks among which `total` is then all-reduced.
    """
    ranks, rows = scattered or ((), total)
    is_mean = backend.name == "nccl" and divisor == max(len(ranks), 1) * max(len(replicas), 1)
    op = dist.ReduceOp.AVG if is_mean else dist.ReduceOp.SUM
    if total.is_complex():  # which the backends don't take
        total, rows = total.view(total.dtype.to_real()), rows.view(rows.dtype.to_real())
    if scattered is not None:
        backend.reduce_scatter(channel, ranks, total, rows, op)
    if replicas:
        backend.all_reduce(channel, replicas, total, op)
    return 1 if is_mean else divisor


def divide(total: torch.Tensor, divisor: float) -> torch.Tensor:
    """Divides in place, with no kernel for a divisor of 1."""
    return total if divisor == 1 else total.div_(divisor)


def summed_as(dtype: torch.dtype, is_cast: bool = False) -> torch.dtype:
    """The dtype in which to send terms, since the backend adds in that.

    Sums in float16 would overflow too soon. With `is_cast`, bfloat16 is widened too.
    """
    narrowest = 4 if is_cast else 2  # bytes
    if dtype == torch.float16 or (dtype.is_floating_point and dtype.itemsize < narrowest):
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def strided_views(copies: Iterable[Copy], tensor: torch.Tensor, end: int) -> list[torch.Tensor]:
    """A view of `tensor` for each copy. `end` says which of a copy's two places it is: 0 or 1."""
    start = tensor.storage_offset()
    return [
        tensor.as_strided(copy.sizes, copy.strides[end], start + copy.offsets[end])
        for copy in copies
    ]
