"""Moves on an accelerator."""

import logging
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.move.transports.accelerator import Accelerator
from tests.support.jobs import Job, accelerator_job, on_accelerators
from tests.support.tensors import bits, ramp, random_moves, sliced, slow_one

pytestmark = pytest.mark.accelerator


def everything(rank):
    mesh = ash.init_device_mesh(None, (dist.get_world_size(),))
    device, full = mesh.device_type, ramp(301, 70)
    x = ash.distribute_tensor(full, mesh, [ash.Shard(0)])
    assert x.device.type == device != "cpu" and ash.fingerprint(x) == ash.fingerprint(full)
    with mock.patch.object(logging.getLogger("anyshard"), "debug") as debug:
        assert torch.equal(x.full_tensor().cpu(), full)
    random_moves(seed=0, count=80, device=device)
    assert torch.equal(ash.full_state_dict({"x": x}, rank=None)["x"], full)
    for dtype in (torch.float8_e4m3fn, torch.int16, torch.uint32, torch.bool, torch.complex64):
        y = sliced(full.to(dtype), mesh, ash.Shard(1)).redistribute(mesh, [ash.Flat()])
        assert bits(y.full_tensor().cpu()) == bits(full.to(dtype))
        assert ash.fingerprint(y) == ash.fingerprint(full.to(dtype))
    # A move sees what the current stream has been given, however long that takes.
    with torch.Stream(device):
        x.to_local().mul_(slow_one(device) * 2)
        work = x.redistribute(mesh, [ash.Replicate()], async_op=True)
        assert torch.equal(work.wait().to_local().cpu(), 2 * full)
    torch.accelerator.synchronize()
    return debug.call_args.args[-1]


@pytest.mark.parametrize(("transport", "name"), [("auto", "shared memory"), ("c10d", "gloo")])
def test_tensors_are_staged_through_the_cpu_on_gloo(transport, name):
    with Job(2, transport) as job:
        assert job.run(everything) == [name] * 2


def collectives(rank):
    mesh = ash.init_device_mesh(None, (2, dist.get_world_size() // 2), mesh_dim_names=("a", "b"))
    dist.all_reduce(count := torch.ones((), device=mesh.device_type), group=mesh.get_group("a"))
    assert count == 2
    x = ash.ShardedTensor.from_local(ramp(7, 5), mesh["a"], [ash.Partial()])
    with mock.patch.object(Accelerator, "launch", side_effect=AssertionError):
        assert torch.equal(x.full_tensor().cpu(), 2 * ramp(7, 5))


@on_accelerators(2, 4)
def test_the_accelerators_own_backend(rank):
    assert everything(rank) in ("nccl", "xccl")
    collectives(rank)


def test_ranks_on_one_accelerator_go_through_the_cpu():
    with accelerator_job(2, env={"LOCAL_RANK": "0", "NCCL_HOSTID": "one"}) as job:
        assert job.run(everything) == ["shared memory"] * 2


def publish(rank, address):
    x = sliced(ramp(300, 70), ash.init_device_mesh(None, (2,)), ash.Shard(0))
    with ash.Publisher(address) as publisher:
        for _ in range(2):
            publisher.publish({"x": x.add_(1)}, wait_for=1)
        before = publisher.bytes_sent
        publisher.publish({"x": x.add_(1)})
        while publisher.bytes_sent == before:
            time.sleep(0.05)


def subscribe(rank, address):
    y = sliced(torch.zeros(300, 70).half(), ash.init_device_mesh(None, (2,)), ash.Shard(1))
    with ash.Subscriber(address) as subscriber:
        with mock.patch.object(logging.getLogger("anyshard"), "debug") as debug:
            subscriber.pull({"x": y}, verify=True, skip_unchanged=True)
        assert torch.equal(y.full_tensor().cpu(), (ramp(300, 70) + 1).half())
        ((_, whole),) = subscriber.stream(device={y.device.type: y.device})
        assert whole.device == y.device and torch.equal(whole.cpu(), ramp(300, 70) + 2)
        subscriber.pull({"x": y})  # a snapshot, from host memory
        assert torch.equal(y.full_tensor().cpu(), (ramp(300, 70) + 3).half())
    return debug.call_args.args[-1]


@pytest.mark.parametrize("is_apart", [False, True])
def test_weight_sync_between_jobs_on_the_same_or_other_accelerators(address, is_apart):
    with accelerator_job(2) as trainer, accelerator_job(2, first=2 * is_apart) as server:
        trainer.start(publish, address)
        ways = set(server.run(subscribe, address))
        trainer.finish()
    assert ways <= ({"nccl", "xccl"} if is_apart else {"shared memory", "Unix socket"})
