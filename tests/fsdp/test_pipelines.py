"""PyTorch's pipeline schedules over sharded stages, against the unsharded model."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

from anyshard.fsdp.unit_moves import UnitMover
from tests.support.jobs import DEVICE, in_both_modes
from tests.support.training import Block, Net, sgd, shard

# Each schedule's stages for the first of two ranks, and for the second.
SCHEDULES = {
    "Schedule1F1B": ([0], [1]),
    "ScheduleInterleaved1F1B": ([0, 2], [1, 3]),
    "ScheduleInterleavedZeroBubble": ([0, 2, 4, 6], [1, 3, 5, 7]),  # more than stay unsharded
    "ScheduleZBVZeroBubble": ([0, 3], [1, 2]),
    "ScheduleDualPipeV": ([0, 3], [1, 2]),
}
MICROBATCHES = 4


class Clamped(Block):
    def forward(self, x):
        self.up.weight.data = self.up.weight.data.clamp(-0.3, 0.3)
        return super().forward(x)


def stage():
    model = Net(Clamped, depth=1)
    model.last = nn.Linear(5, 5)
    model.blocks[0].norm.bias.requires_grad_(False)
    return model


def data(place, step):
    generator = torch.Generator().manual_seed(10 * step + place)
    return torch.randn(2, 2 * MICROBATCHES, 5, generator=generator).to(DEVICE)


def marks(name):
    is_impossible = "V" in name and torch.__version__ < "2.12"
    skip = pytest.mark.skipif(is_impossible, reason="it sends to its own rank, and Gloo can't")
    return [skip, *[pytest.mark.integration] * (name != "ScheduleZBVZeroBubble")]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in SCHEDULES])
@in_both_modes(4, transports=["auto"])
def test_schedules(rank, name):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("pp", "dp"))
    own, count = SCHEDULES[name][rank // 2], sum(map(len, SCHEDULES[name]))
    torch.manual_seed(0)
    reference = nn.Sequential(*(stage() for _ in range(count))).to(DEVICE)
    parts = nn.ModuleList(shard(copy.deepcopy(reference[i]), mesh=mesh["dp"]) for i in own)
    device, group = reference[0].first.weight.device, mesh.get_group("pp")
    stages = [
        pipelining.PipelineStage(part, index, count, device, group=group)
        for part, index in zip(parts, own, strict=True)
    ]
    schedule = getattr(pipelining, name)(
        stages if len(own) > 1 else stages[0], MICROBATCHES, loss_fn=nn.functional.mse_loss
    )
    optimizers = [sgd(each.parameters()) for each in (parts, reference)]
    for step in range(2):
        x, target = data(rank % 2, step)
        with mock.patch.object(
            UnitMover, "reduce", autospec=True, side_effect=UnitMover.reduce
        ) as reduce:
            schedule.step(*[x] * (0 in own), target=target if count - 1 in own else None)
        assert not step or reduce.call_count == 2 * len(own)  # once for each unit
        for x, target in (data(place, step) for place in range(2)):
            (nn.functional.mse_loss(reference(x), target) / 2).backward()
        expected = nn.ModuleList(reference[i] for i in own)
        for ours, theirs in zip(parts.parameters(), expected.parameters(), strict=True):
            found = None if ours.grad is None else ours.grad.full_tensor()
            torch.testing.assert_close(found, theirs.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
