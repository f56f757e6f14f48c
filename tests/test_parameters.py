"""A ShardedTensor as a parameter, beside an unsharded twin."""

import copy

import pytest
import torch
from torch import nn

import anyshard as ash
from tests.jobs import on_ranks
from tests.tensors import sliced, world_mesh


def twins():
    mesh = world_mesh()
    torch.manual_seed(0)
    placements = {(5, 3): ash.Shard(0), (1, 4): ash.Shard(0), (3, 4): ash.Flat(), (): ash.Flat()}
    plain = nn.ParameterList(torch.randn(shape) for shape in placements)
    return plain, nn.ParameterList(sliced(p.detach(), mesh, placements[p.shape]) for p in plain)


@on_ranks(3, transports=["auto"])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_optimizers(rank, kind, foreach):
    plain, sharded = twins()
    sharded = copy.deepcopy(sharded.double())
    optimizers = [
        kind(model.parameters(), 0.1, foreach=foreach) for model in (plain.double(), sharded)
    ]
    for _ in range(3):
        for p, x in zip(plain, sharded, strict=True):
            p.grad = torch.randn_like(p)
            x.grad = ash.distribute_tensor(p.grad, x.sharding, src_data_rank=None)
        for optimizer in optimizers:
            optimizer.step()
    for p, x in zip(plain, sharded, strict=True):
        torch.testing.assert_close(x.data.full_tensor(), p.data)
    first = sharded[0]
    assert sharded.to("meta").to_empty(device="cpu")[0] is first
    first.data = torch.ones_like(first)
    assert first.full_tensor().sum() == 15
