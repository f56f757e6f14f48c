"""Sources that differ by rank, or that change during a move."""

import time

import pytest
import torch

import anyshard as ash
from anyshard import Replicate, Shard
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.tensors import ramp, sliced, world_mesh

AUTO = ["auto"]


@on_devices(2, transports=AUTO)
def test_replicas_are_compared_at_every_transfer(rank):
    source = torch.zeros(4, device=DEVICE)
    target = sliced(torch.ones(4, device=DEVICE), world_mesh(device=DEVICE), Shard(0))
    for async_op in (False, True):
        ash.transfer(source, into=target)
        source.data[3] += rank
        with pytest.raises(ash.MismatchError, match="replicas differ"):
            done = ash.transfer(source, into=target, async_op=async_op)
            done.wait()
        source.zero_()
    assert target.full_tensor().tolist() == [0] * 4


@on_ranks(3, transports=AUTO)
def test_ranks_may_pass_different_replicas(rank):
    source = {"all": ramp(2)} | ({"some": ramp(3)} if rank else {})
    target = {"all": torch.zeros(2), "some": torch.zeros(3)}
    ash.transfer(source, into=target)
    ash.transfer(source, into=target)
    if rank == 2:
        source["some"][0] = 9
    with pytest.raises(ash.MismatchError, match="'some' differs"):
        ash.transfer(source, into=target)


WRITES = {
    "data": lambda local: local.data[0].add_(1),
    "numpy": lambda local: local.numpy().fill(9),
    "view": lambda local: local.add_(1),
}


def start(call, source, mesh):
    if call == "reshard":
        return source.redistribute(mesh, [Replicate()], async_op=True), None
    target = torch.zeros(4, device=source.device)
    return ash.transfer(source, into=target, async_op=True), target


@pytest.mark.parametrize("call", ["transfer", "reshard"])
@on_ranks(2, transports=AUTO)
def test_any_write_during_a_background_move_is_an_error(rank, call):
    mesh = world_mesh()
    for write in WRITES.values():
        local = torch.zeros(8)[:2]
        source = ash.ShardedTensor.from_local(local, mesh, [Shard(0)])
        time.sleep(0.1 * rank)  # so that the first rank's move is still waiting
        work, _ = start(call, source, mesh)
        if rank == 0:
            write(local)
        with pytest.raises(ash.AnyshardError, match="written to while"):
            work.wait()


@pytest.mark.accelerator
@pytest.mark.parametrize("call", ["transfer", "reshard"])
@on_devices(2, transports=AUTO)
def test_on_an_accelerator_an_uncounted_write_comes_too_late_to_matter(rank, call):
    if torch.empty(0, device=DEVICE).is_cpu:
        return
    mesh = world_mesh(device=DEVICE)
    source = sliced(ramp(4).to(DEVICE), mesh, Shard(0))
    local = source.to_local()
    work, target = start(call, source, mesh)
    local.data.add_(1)
    result = work.wait()
    assert (result.to_local() if target is None else target).tolist() == ramp(4).tolist()
