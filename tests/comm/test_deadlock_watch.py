import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as funcol

import anyshard as ash
from anyshard.comm import deadlock_watch
from anyshard.comm.own_collectives import BlockFinder
from anyshard.runtime import collector
from tests.support.jobs import Job
from tests.support.tensors import ramp, sliced


def test_looking_for_a_stall_keeps_no_threads_tensors_alive():
    def step():
        activation = torch.ones(1)
        watcher = threading.Thread(target=BlockFinder().look)
        watcher.start()
        watcher.join()
        return weakref.ref(activation)

    with collector.paused():
        assert step()() is None


def test_the_watch_outlives_an_error_in_one_tick(caplog):
    watch = mock.Mock(is_job_over=lambda: watch.tick.call_count == 3)
    watch.tick.side_effect = [RuntimeError("a group has gone"), RuntimeError("again"), None]
    with mock.patch.object(deadlock_watch, "_TICK", 0):
        deadlock_watch._watch_loop(lambda: watch)
    assert watch.tick.call_count == 3
    assert [record.exc_info[1].args for record in caplog.records] == [("a group has gone",)]


def call_alone(rank, folder, address):
    mesh = ash.init_device_mesh("cpu", (3,))
    x = sliced(ramp(6), mesh, ash.Shard(0))
    calls = [
        lambda: ash.save({"x": x}, folder),
        x.full_tensor,
        lambda: x.redistribute(mesh, [ash.Replicate()], async_op=True).wait(),
        lambda: ash.DeviceMesh("cpu", [1, 0]),
        lambda: ash.Publisher(address),
        ash.barrier,
    ]
    for call in calls:
        if rank == 0:
            with pytest.raises(ash.MismatchError, match=r"blocked in torch.distributed.barrier"):
                call()
        dist.barrier()
        ash.barrier()
        assert torch.equal(x.full_tensor(), ramp(6))


def tick_quickly(rank):
    mock.patch.object(deadlock_watch, "_TICK", 0.1).start()


def test_a_call_on_one_rank_against_the_programs_own_collective_is_an_error(tmp_path, address):
    with Job(3) as job:
        job.run(tick_quickly)
        job.start(call_alone, tmp_path, address)
        job.finish(timeout=40)


def save_alone_under_ddp(rank, folder):
    run = ash.CheckpointManager(folder, signals=())  # all that rank 1 has to do with anyshard
    for layer in (torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)):  # whose forward broadcasts
        model = torch.nn.parallel.DistributedDataParallel(layer)
        if rank == 0:
            with pytest.raises(ash.MismatchError, match=r"blocked in a collective .*DDP"):
                run.save(1, model)
        model(torch.ones(2, 2)).sum().backward()
        ash.barrier()


def test_a_save_on_one_rank_against_ddp_is_an_error(tmp_path):
    with Job(2, env={"ANYSHARD_TIMEOUT": "15"}) as job:
        job.run(tick_quickly)
        job.run(save_alone_under_ddp, tmp_path)


def wait_for_a_slow_rank(rank):
    x = sliced(ramp(6), ash.init_device_mesh("cpu", (2,)), ash.Shard(0))
    work = x.redistribute(x.device_mesh, [ash.Replicate()], async_op=True) if rank == 0 else None
    time.sleep(0 if rank else 1)  # rank 1 is blocked, but rank 0 is not waiting for it
    dist.barrier()
    (work or x.redistribute(x.device_mesh, [ash.Replicate()], async_op=True)).wait()
    handle = dist.all_reduce(torch.ones(1), async_op=True) if rank else None
    time.sleep(rank)  # it is ahead, but not blocked
    x.full_tensor()
    (handle or dist.all_reduce(torch.ones(1), async_op=True)).wait()


def test_a_rank_that_will_come_is_waited_for():
    with Job(2) as job:
        job.run(tick_quickly)
        job.run(wait_for_a_slow_rank)


def exchange(x):
    return funcol.all_to_all_single(x * 2, None, None, dist.group.WORLD) + 1


def block_in_compiled_code(rank, backend):
    x = sliced(ramp(6), ash.init_device_mesh("cpu", (2,)), ash.Shard(0))
    compiled = torch.compile(exchange, backend=backend, fullgraph=True)
    compiled(torch.ones(2))
    if rank == 0:
        with pytest.raises(ash.MismatchError, match="a collective in compiled code"):
            x.full_tensor()
    compiled(torch.ones(2))


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.integration)]
)
def test_a_rank_that_is_blocked_in_compiled_code_is_named(backend):
    with Job(2) as job:
        job.run(tick_quickly)
        job.run(block_in_compiled_code, backend)


def receive_early(rank, posted):
    ash.barrier()
    if rank == 1:
        work = dist.irecv(torch.zeros(1), 0)
        posted.touch()  # now and then Gloo lets this call return before the two have connected
        return work.wait()
    with pytest.raises(ash.MismatchError) as caught:
        ash.barrier()
    caught.match("a wait in receive_early" if posted.exists() else "irecv.*TORCH_GLOO_LAZY_INIT=0")
    dist.send(torch.zeros(1), 1)


def test_a_first_contact_of_lazy_gloo_that_cannot_end_is_named(tmp_path):
    with Job(2, env={"TORCH_GLOO_LAZY_INIT": "1"}) as job:
        job.run(tick_quickly)
        job.run(receive_early, tmp_path / "posted")
