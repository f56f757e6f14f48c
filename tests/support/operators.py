"""Compares an operator on a ShardedTensor with the same on a dense one."""

import numpy as np
import torch
import torch.distributed as dist

from tests.support import oracle


def check(x, expected, note=None):
    """Compares this rank's parts of `x` with those that the oracle cuts from `expected`."""
    if isinstance(expected, tuple | list):
        for pair in zip(x, expected, strict=True):
            check(*pair, note)
        return
    assert (x.shape, x.dtype) == (expected.shape, expected.dtype), (x, expected, note)
    if x.sharding.is_partial:
        x = x.redistribute(x.sharding.reduced())
    places = np.arange(expected.numel()).reshape(expected.shape)
    wanted = oracle.dense_parts(places, x.sharding, dist.get_rank())
    assert all(part.device == x.device for part in x._shards.parts)
    assert len(x._shards.parts) == max(len(wanted), 1)
    for part, at in zip(x._shards.parts, wanted, strict=False):
        torch.testing.assert_close(
            part.cpu(),
            expected.cpu().reshape(-1)[torch.as_tensor(at)],
            equal_nan=True,
            msg=lambda text: f"{note} {x}: {text}",
        )
