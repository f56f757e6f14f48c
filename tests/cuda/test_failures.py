"""Deaths, refusals and graph captures, on PyTorch's real CUDA build."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.comm import watchdog
from anyshard.move.transports.accelerator import Accelerator
from tests.support import nullcuda
from tests.support.cuda_jobs import MIB, cuda_job, flat_mesh, loss_of, rows, sharded_model, stepper


def die(*_):
    time.sleep(0.5)  # so that the others have launched theirs
    os.kill(os.getpid(), signal.SIGKILL)


def stalling(launch):
    def stalled(*args):
        nullcuda.stall()
        return launch(*args)

    return stalled


def lose_at(method, is_the_one_to_die):
    """The next launch by this method kills this rank, or else gets stuck."""
    replacement = die if is_the_one_to_die else stalling(getattr(Accelerator, method))
    mock.patch.object(Accelerator, method, replacement).start()


def assert_the_device_is_usable():
    torch.cuda.synchronize()
    nullcuda.stall(False)
    assert not nullcuda.is_stuck() and not nullcuda.open_batches()


def die_in_a_backward(rank, shape, queue):
    model = sharded_model(ash.init_device_mesh("cuda", shape))
    stepper(model)()
    loss = loss_of(model)
    nullcuda.limit_queue(queue)
    lose_at("reduce_scatter", rank == 1)
    with pytest.raises(ash.PeerError, match="rank 1"):
        loss.backward()
    loss.item()
    assert_the_device_is_usable()


@pytest.mark.parametrize("queue", [1024, 3])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_death_in_a_backward_frees_every_communicator(shape, queue):
    with cuda_job(4) as job:
        job.start(die_in_a_backward, shape, queue)
        job.finish(ranks=[0, 2, 3], timeout=30)


def die_in_a_move(rank):
    mesh = flat_mesh()
    own = dist.new_group([0])
    source = rows(mesh, 4096, 8192)
    target = source.redistribute(mesh, [ash.Shard(1)])
    nullcuda.limit_queue(2)  # so that the abort comes between two rounds
    lose_at("launch", rank == 1)
    with pytest.raises(ash.PeerError, match="rank 1 died"):
        ash.transfer(source, into=target, max_buffer_bytes=8 * MIB)
    assert_the_device_is_usable()
    with nullcuda.measure() as used:
        dist.all_reduce(torch.zeros(1, device="cuda"), group=own)
    assert used["nccl launched"] == 1


def test_after_a_death_in_a_move_the_programs_own_collectives_run():
    with cuda_job(2, NULL_NOCOPY=1) as job:
        job.start(die_in_a_move)
        job.finish(ranks=[0], timeout=30)


def fail_within_a_batch(rank):
    mesh = flat_mesh()
    source = rows(mesh, 512, 512)
    source.redistribute(mesh, [ash.Shard(1)])
    errors = [torch.empty(4, dtype=torch.uint8, device="cuda"), MemoryError()]
    with (
        mock.patch("anyshard.runtime.c10d_private.unrecorded", side_effect=errors),
        pytest.raises((MemoryError, ash.PeerError)),
    ):
        source.redistribute(mesh, [ash.Shard(1)])
    assert_the_device_is_usable()
    ash.barrier()
    with nullcuda.measure() as used:
        source.full_tensor()
    assert used["allgather"] == 1 and used["nccl launched"] >= 1


def test_a_batch_that_fails_halfway_is_closed():
    with cuda_job(2) as job:
        job.run(fail_within_a_batch)


def publish(rank, address, pulls, dies=False, **options):
    state, most = {"w": rows(flat_mesh(), 2048, 2048)}, 0
    before = nullcuda.live_communicators()
    if dies:
        lose_at("launch", True)
    with ash.Publisher(address, **options) as publisher, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for jobs in pulls:
            publisher.publish(state, wait_for=jobs, timeout=60)
            most = max(most, nullcuda.live_communicators() - before)
    return most


def new_target():
    mesh = flat_mesh()
    return {"w": rows(mesh, 2048 // mesh.size(), 2048)}


def pull_from_the_dying(rank, address):
    target = new_target()
    nullcuda.limit_queue(2)
    lose_at("launch", False)
    with ash.Subscriber(address) as subscriber, pytest.raises(ash.PeerError, match="publisher"):
        subscriber.pull(target, max_buffer_bytes=MIB)
    assert_the_device_is_usable()


def test_a_publishers_death_leaves_the_engines_thread_usable(address):
    with cuda_job(1) as trainer, cuda_job(1, first=1) as engine:
        trainer.start(publish, address, [1], dies=True)
        engine.start(pull_from_the_dying, address)
        engine.finish(timeout=30)


def stand_still_with_the_gil(rank, how):
    mesh = flat_mesh()
    model, source = sharded_model(mesh), rows(mesh, 512, 512)
    stepper(model)()
    time.sleep(0.3)
    os.environ["ANYSHARD_TIMEOUT"], watchdog.BACKSTOP_MARGIN = "3", 2
    if how == "backward":
        (x := torch.empty(4, 64, device="cuda", requires_grad=True)).register_hook(fill_the_queue)
        loss = model(x).sum()
        lose_at("reduce_scatter", rank == 1)
        loss.backward()
    else:
        lose_at("launch", rank == 1)
        source.redistribute(mesh, [ash.Shard(1)])
        fill_the_queue()


def fill_the_queue(*_):
    for _ in range(2000):
        nullcuda.launch_holding_the_gil()


def log_to(rank, folder):
    os.dup2(os.open(f"{folder}/{rank}", os.O_WRONLY | os.O_CREAT), 2)


@pytest.mark.parametrize("how", ["backward", "move"])
def test_a_process_that_is_stuck_with_the_gil_ends_with_a_message(how, tmp_path):
    with cuda_job(2) as job:
        job.run(log_to, tmp_path)
        job.start(stand_still_with_the_gil, how)
        job.finish(timeout=20, may_die=True)
        job.processes[0].join(5)
        assert job.processes[0].exitcode == 1
    assert "anyshard is ending this process" in (tmp_path / "0").read_text()


def idle_beyond_the_deadline(rank):
    source = rows(flat_mesh(), 4, 4)
    source.full_tensor()
    time.sleep(0.3)
    os.environ["ANYSHARD_TIMEOUT"], watchdog.BACKSTOP_MARGIN = "1", 0
    source.full_tensor()
    for _ in range(2):  # the host waits for these, so the watcher may never see them
        time.sleep(0.25)
        with watchdog._watched.changed:
            ash.full_state_dict({"x": source}, rank=None)
    time.sleep(3)


def test_the_backstop_spares_a_process_whose_collectives_have_ended():
    with cuda_job(2) as job:
        job.run(idle_beyond_the_deadline)


def pull(rank, address, times=1):
    target = new_target()
    with ash.Subscriber(address) as subscriber, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with nullcuda.measure() as used:
            for _ in range(times):
                subscriber.pull(target)
    return used, [str(warning.message) for warning in caught]


def test_jobs_with_different_releases_of_nccl_sync_through_the_host(address):
    with cuda_job(1, NULL_NCCL=22907) as trainer, cuda_job(2, first=1, NULL_NCCL=23007) as engine:
        trainer.start(publish, address, [1])
        for used, (warning,) in engine.run(pull, address):
            assert not used["recv"] and used["h2d"]
            assert "2.29.7 on the publisher's rank 0, and 2.30.7 on the subscriber's" in warning
        trainer.finish()


def pull_and_be_refused(rank, address):
    target = new_target()
    with ash.Subscriber(address) as subscriber, pytest.raises(ash.PeerError, match="not touched"):
        subscriber.pull(target)


def test_a_communicator_that_cannot_be_made_leaves_the_target_untouched(address):
    with cuda_job(1) as trainer, cuda_job(1, first=1, NULL_REFUSE=1) as engine:
        trainer.start(publish, address, [1])
        engine.run(pull_and_be_refused, address)


def test_a_publisher_keeps_only_so_many_communicators(address):
    with ExitStack() as jobs:
        trainer, *engines = [jobs.enter_context(cuda_job(1, first=n)) for n in range(5)]
        trainer.start(publish, address, [4] * 3, kept_communicators=2)
        for engine in engines:
            engine.start(pull, address, 3)
        counts = [engine.finish()[0][0] for engine in engines]
        assert trainer.finish() == [2]
    assert all(used["recv"] >= 3 for used in counts)
    assert sorted(used["comm of 2"] for used in counts) == [1, 1, 3, 3]


def capture(rank, path, what, on_ranks):
    mesh = flat_mesh()
    model, source = sharded_model(mesh), rows(mesh, 512, 512)
    step, x = stepper(model), torch.empty(4, 64, device="cuda")
    step()
    work = {
        "forward": lambda: model(x),
        "move": source.full_tensor,
        "async move": lambda: source.redistribute(mesh, [ash.Shard(1)], async_op=True).wait(),
    }[what]
    with pytest.raises(NotImplementedError, match="CUDA graph"), ExitStack() as stack:
        if rank in on_ranks:
            stack.enter_context(torch.cuda.graph(torch.cuda.CUDAGraph()))
        work()
    time.sleep(0.3)
    step()
    ash.save(model, path)


@pytest.mark.parametrize("on_ranks", [(0, 1), (1,)])
@pytest.mark.parametrize("what", ["forward", "move", "async move"])
def test_a_graph_capture_is_refused_on_every_rank_and_harms_nothing(what, on_ranks, tmp_path):
    with cuda_job(2) as job:
        job.run(capture, tmp_path, what, on_ranks)


def run_doctor(rank):
    command = [sys.executable, "-m", "anyshard", "doctor", "--json"]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_doctor_compares_the_releases_of_nccl():
    with cuda_job(2, NULL_NCCL=lambda rank: (22907, 23007)[rank]) as job:
        found = json.loads(job.run(run_doctor)[0])
    assert "different releases of nccl: 2.29.7 on rank 0; 2.30.7 on rank 1" in found["problems"][0]
    assert "NCCL_LAUNCH_ORDER_IMPLICIT" in found["warnings"][-1]
