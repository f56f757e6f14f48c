"""Everything, across two hosts with two ranks each, under multi-node torchrun.

torchrun starts this module too: each rank then runs one of the scenarios.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import Shard, rpc
from anyshard.move.packing import Packer
from tests.support.hosts import ADDRESSES, LINK, ip, link_bytes, torchrun_on, two_hosts
from tests.support.tensors import ramp, sliced

pytestmark = pytest.mark.integration

MIB = 1 << 20
STEPS = 6


def model_and_optimizer(mesh=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    for unit in (model[0], model) if mesh else ():
        ash.fully_shard(unit, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def train_step(model, optimizer, step):
    loss = model(ramp(4, 5).sin() + step).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def unsharded_losses():
    trained = model_and_optimizer()
    return [train_step(*trained, step) for step in range(STEPS)]


def traffic(work):
    """The MiB that cross this host's link, and its loopback, while all ranks do `work`."""
    dist.barrier()
    before = link_bytes(), link_bytes("lo")
    dist.barrier()
    work()
    dist.barrier()
    return [
        round((link_bytes(name) - old) / MIB)
        for name, old in zip((LINK, "lo"), before, strict=True)
    ]


def swap_dims(mesh, **options):
    full = ramp(2048, 2048)  # 16 MiB
    x = sliced(full, mesh, Shard(0)).redistribute(mesh, [Shard(1)], **options)
    assert torch.equal(x.to_local(), full.chunk(mesh.size(), 1)[mesh.get_local_rank()])


@rpc.expose
def total(tensor):
    return tensor.sum()


def call(rank, peer):
    if rank == 0:
        assert rpc.rpc_sync(f"worker{peer}", total, args=(torch.ones(2 * MIB),)) == 2 * MIB


def sync(rank, host):
    """Host 0 publishes 16 MiB to two replicas on host 1."""
    full, address = ramp(2048, 2048), f"tcp://{ADDRESSES[0]}:5600"
    if rank < 2:
        with ash.Publisher(address, group=host) as publisher:
            publisher.publish(sliced(full, host, Shard(0)), wait_for=1)
    else:
        with ash.Subscriber(address, group=host) as subscriber:
            subscriber.pull(replica := torch.zeros_like(full))
        assert torch.equal(replica, full)


def cut_in_mid_transfer(rank, everyone):
    os.environ["ANYSHARD_TIMEOUT"] = "3"
    calls, pack = [], Packer.pack

    def cutting(*args):
        calls.append(None)
        if rank == 0 and len(calls) == 10:
            ip("link", "set", LINK, "down")
        pack(*args)

    with mock.patch.object(Packer, "pack", cutting), pytest.raises(ash.PeerError) as caught:
        swap_dims(everyone, max_buffer_bytes=1 << 18)
    return caught.value.ranks


def everything(rank, folder):
    mesh = ash.init_device_mesh("cpu", (2, 2), mesh_dim_names=("hosts", "here"))
    everyone, host = mesh.flatten(), mesh["here"]
    seen = {
        "within": traffic(lambda: swap_dims(host)),
        "across": traffic(lambda: swap_dims(everyone)),
    }

    model, optimizer = model_and_optimizer(everyone)
    seen["losses"] = [train_step(model, optimizer, step) for step in range(3)]
    ash.save({"model": model, "optim": optimizer}, folder / "checkpoint")
    model, optimizer = model_and_optimizer(mesh)
    ash.load(folder / "checkpoint", into={"model": model, "optim": optimizer})
    seen["losses"] += [train_step(model, optimizer, step) for step in range(3, STEPS)]

    rpc.init_rpc(f"worker{rank}")
    seen["rpc within"], seen["rpc across"] = (traffic(lambda p=p: call(rank, p)) for p in (1, 2))
    rpc.shutdown()
    seen["sync"] = traffic(lambda: sync(rank, host))
    seen["blamed"] = cut_in_mid_transfer(rank, everyone)
    return seen


def resume(rank, folder):
    model, optimizer = model_and_optimizer(ash.init_device_mesh("cpu", (4,)))
    state, path, first = {"model": model, "optim": optimizer}, folder / "checkpoint", 0
    if path.exists():
        first = ash.load(path, into=state)["step"]
    losses = []
    for step in range(first, STEPS):
        if (rank, first, step) == (3, 0, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        losses.append(train_step(model, optimizer, step))
        if step % 2:
            ash.save({**state, "step": step + 1}, path)
    return losses


def run(scenario, folder, restarts=0):
    """What each rank returned. After a cut link, torchrun itself cannot end in good order."""
    files, deadline = [folder / f"{rank}.json" for rank in range(4)], time.monotonic() + 200
    arguments = ("-m", "tests.programs.test_hosts", scenario.__name__)
    with two_hosts() as names, torchrun_on(names, folder, *arguments, restarts=restarts) as agents:
        while not all(map(Path.exists, files)):
            is_running = not any(agent.poll() for agent in agents) and time.monotonic() < deadline
            assert is_running, (folder / "log").read_text()
            time.sleep(0.1)
    return [json.loads(file.read_text()) for file in files]


@pytest.mark.timeout(300)
def test_every_job_works_across_hosts_and_a_cut_link_is_an_error(tmp_path):
    for rank, seen in enumerate(run(everything, tmp_path)):
        assert seen["within"] == seen["rpc within"] == [0, 0]
        assert seen["across"] == seen["rpc across"] == [8, 0]  # 4 MiB more stay within the hosts
        assert seen["sync"] == [16, 0]
        assert seen["losses"] == pytest.approx(unsharded_losses(), rel=1e-4)
        assert seen["blamed"] and all(other // 2 != rank // 2 for other in seen["blamed"])


@pytest.mark.timeout(300)
def test_training_resumes_when_torchrun_restarts_a_killed_worker(tmp_path):
    for losses in run(resume, tmp_path, restarts=2):
        assert losses == pytest.approx(unsharded_losses()[2:], rel=1e-4)


if __name__ == "__main__":
    own, out = int(os.environ["RANK"]), Path(sys.argv[2])
    (transaction := out / f"{own}.draft").write_text(json.dumps(globals()[sys.argv[1]](own, out)))
    transaction.rename(out / f"{own}.json")
