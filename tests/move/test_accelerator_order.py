"""Accelerator work beside the program's own: one order of launches, and right values."""

import os
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard as ash
from anyshard import settings
from anyshard.comm.watchdog import PendingCollective
from anyshard.comm.world import current_job
from anyshard.move.transports import cuda_ipc
from anyshard.move.transports.accelerator import Accelerator
from anyshard.runtime import (
    c10d_private,
    devices,
    ipc_private,
)
from tests.support import simgpu
from tests.support.jobs import DEVICE, accelerator_job, on_accelerators
from tests.support.tensors import ramp, sliced
from tests.support.training import (
    Block,
    Net,
    batch,
    pair,
    shard,
    squared,
    train,
    whole,
)

simulated = pytest.mark.skipif(not simgpu.is_active(), reason="it needs the simulator's reports")


class Summed(torch.autograd.Function):
    """Adds a sum of zeros over the ranks, in forward and in backward, as SyncBatchNorm would."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(zeros := torch.zeros_like(x))
        return x + zeros

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(zeros := torch.zeros_like(gradient))
        return gradient + zeros


class Talkative(Block):
    def mlp(self, x):
        return Summed.apply(super().mlp(x)) if isinstance(self, ash.FSDPModule) else super().mlp(x)


@on_accelerators(2)
def test_the_programs_own_collectives_run_between_ours(rank):
    def with_a_move(model, rank, step):
        if not isinstance(model, ash.FSDPModule):
            return squared(model, rank, step)
        work = rows.redistribute(rows.device_mesh, [ash.Replicate()], async_op=True)
        loss = squared(model, rank, step)
        return loss + (work.wait().to_local() - ramp(9, 4).to(DEVICE)).abs().sum()

    rows = sliced(ramp(9, 4), ash.init_device_mesh(None, (2,)), ash.Shard(0))
    train(*pair(partial(Net, Talkative)), with_a_move, steps=4)


@simulated
@pytest.mark.parametrize("removed", ["before a collective", "after it", "after sends"])
@on_accelerators(2)
def test_the_simulator_notices_if_we_leave_out_a_wait(rank, removed):
    model, _ = pair()
    rows = sliced(ramp(9, 4), ash.init_device_mesh(None, (2,)), ash.Shard(0))
    patch = {
        "before a collective": mock.patch.object(devices, "_follow"),
        "after it": mock.patch.object(PendingCollective, "join"),
        "after sends": mock.patch.object(c10d_private, "follow"),
    }[removed]
    with simgpu.taking_reports("^(race|freed)") as reports:
        with patch:
            squared(model, rank, 0).backward()
            rows.redistribute(rows.device_mesh, [ash.Shard(1)])
        torch.accelerator.synchronize()
    assert any(report.startswith("race") for report in reports)


@simulated
@on_accelerators(2)
def test_gathers_overlap_with_compute_and_with_reductions(rank):
    model, _ = pair()
    squared(model, rank, 0).backward()
    seen, events = {}, []

    def note(name, launch):
        def noting(self, mail, *args):
            seen.setdefault(name, set()).add(torch.accelerator.current_stream().stream_id)
            events.append(name)
            return launch(self, mail, *args)

        return mock.patch.object(Accelerator, name, noting)

    for block in model.blocks:
        block.up.register_forward_hook(lambda *_: events.append("compute"))
    with (
        note("all_gather", Accelerator.all_gather),
        note("reduce_scatter", Accelerator.reduce_scatter),
    ):
        squared(model, rank, 1).backward()
    streams = [
        *seen["all_gather"],
        *seen["reduce_scatter"],
        torch.accelerator.current_stream().stream_id,
    ]
    assert len(set(streams)) == len(streams) == 3
    assert events[:7] == ["all_gather"] * 3 + ["compute", "all_gather", "compute", "compute"]
    assert events[7:10] == ["all_gather", "all_gather", "reduce_scatter"]


@pytest.mark.parametrize("value", [40000, 6e-8])
@on_accelerators(2, 4)
def test_float16_gradients_neither_overflow_nor_vanish(rank, value):
    value = torch.tensor(value).half()
    for shape in [(dist.get_world_size(),), (2, dist.get_world_size() // 2)]:
        mesh = ash.init_device_mesh(None, shape)
        model = ash.fully_shard(nn.Linear(5, 1, bias=False).half(), mesh=mesh)
        model(value.expand(5).to(DEVICE)).sum().backward()
        assert whole(model.weight.grad).tolist() == [[value.item()] * 5]
        terms = [ash.Partial("avg")] * mesh.ndim
        x = ash.ShardedTensor.from_local(value.repeat(9).to(DEVICE), mesh, terms)
        for placement in (ash.Replicate(), ash.Shard(0)):
            assert (
                whole(x.redistribute(mesh, [placement] * mesh.ndim)).tolist() == [value.item()] * 9
            )


@on_accelerators(2)
def test_a_first_forward_on_another_thread_stays_on_the_ranks_device(rank):
    home = devices.current_device(DEVICE)
    with torch.device("meta"):
        model = shard(Net())
    model.to_empty(device=DEVICE)
    _, reference = pair()
    ash.transfer(reference, into=model)
    x, found = batch(rank).to(home), []
    with mock.patch.object(
        Accelerator, "all_gather", autospec=True, side_effect=Accelerator.all_gather
    ) as spy:
        thread = threading.Thread(target=lambda: found.append(model(x).detach()))
        thread.start()
        thread.join()
    assert found[0].device == home and spy.call_count == 4
    model.reshard()
    train(model, reference, steps=1)


@on_accelerators(2)
def test_moves_under_way_run_in_order(rank):
    mesh = ash.init_device_mesh(None, (2,))
    a, b = (sliced(ramp(9, 4) * k, mesh, ash.Shard(k)) for k in (1, 0))
    works = [ash.transfer(a, into=b, async_op=True), ash.transfer(b, into=a, async_op=True)]
    assert all(work.wait(timeout=30).bytes_sent for work in works) and works[0].is_completed()
    assert torch.equal(whole(b), ramp(9, 4))


@on_accelerators(2)
def test_saves_in_the_background_leave_a_move_under_way_alone(rank, tmp_path):
    x = sliced(ramp(9, 4), ash.init_device_mesh(None, (2,)), ash.Shard(0))
    for _ in range(3):
        saves = [ash.async_save({"x": x}, tmp_path / name) for name in "ab"]
        time.sleep(0.2 * rank)
        work = x.redistribute(x.device_mesh, [ash.Replicate()], async_op=True)
        assert torch.equal(work.wait().to_local().cpu(), ramp(9, 4))
        assert [save.result() for save in saves] == [None, None]


@on_accelerators(2)
def test_a_unit_on_a_stream_of_the_programs_own(rank):
    side, main = torch.Stream(DEVICE), torch.accelerator.current_stream()

    def loss(model, rank, step):
        def call(block, x):
            if block is not model.blocks[1]:
                return block(x)
            side.wait_stream(main)
            x.record_stream(side)
            with side:
                y = block(x)
            main.wait_stream(side)
            y.record_stream(main)
            return y

        is_sharded = isinstance(model, ash.FSDPModule)
        return model(batch(rank, step), **{"call": call} if is_sharded else {}).square().mean()

    model, reference = pair()
    train(model, reference, loss)
    with torch.no_grad():
        torch.testing.assert_close(loss(model, rank, 0), loss(reference, rank, 0))


def with_nan_checks(rank):
    torch.manual_seed(0)
    mesh = ash.init_device_mesh(None, (2,))
    train(*pair(partial(nn.Linear, 5, 3)))
    x = ash.ShardedTensor.from_local(ramp(3, 5).to(DEVICE), mesh, [ash.Partial()])
    assert torch.equal(whole(x.redistribute(mesh, [ash.Shard(0)])), 2 * ramp(3, 5))


@pytest.mark.accelerator
def test_padding_passes_nccls_nan_check():
    with accelerator_job(2, env={"TORCH_NCCL_NAN_CHECK": "1"}) as job:
        job.run(with_nan_checks)


def test_communicators_that_are_made_at_once_leave_the_environment_alone():
    def make(delay):
        time.sleep(delay)
        with settings.temporarily(TORCH_NCCL_BLOCKING_WAIT="1"):
            time.sleep(0.05)
            return os.environ.get("TORCH_NCCL_BLOCKING_WAIT")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(make, [0, 0.01])) == ["1", "1"]
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


def destroy(rank):
    model, _ = pair()
    squared(model, rank, 0).backward()
    gradient = model.last.weight.grad.to_local()
    with mock.patch.object(
        Accelerator, "close", autospec=True, side_effect=Accelerator.close
    ) as spy:
        dist.destroy_process_group()
    return spy.call_count, bool(gradient.isfinite().all())


@pytest.mark.accelerator
def test_our_communicators_go_with_the_default_group():
    with accelerator_job(2) as job:
        assert job.run(destroy) == [(1, True)] * 2


def fall_back(rank):
    x = sliced(ramp(9, 4), ash.init_device_mesh(None, (2,)), ash.Shard(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert torch.equal(whole(x), ramp(9, 4))
        train(*pair())
    return [str(each.message) for each in caught if "host memory" in str(each.message)]


@pytest.mark.accelerator
def test_a_fall_back_to_host_memory_warns_once():
    with accelerator_job(2, env={"LOCAL_RANK": "0", "NCCL_HOSTID": "one"}) as job:
        for (text,) in job.run(fall_back):
            assert "ranks 0, 1 share an accelerator" in text


def lend_by_value(rank):
    """The protocol alone: a handle holds the storage's bytes, so a source must not change."""

    def handle(storage):
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return data.cpu().numpy().tobytes(), 0, 0, b"", 0, b"", False

    def opened(handle, device):
        return torch.frombuffer(bytearray(handle[0]), dtype=torch.uint8).to(device)

    mock.patch.object(cuda_ipc, "_DEVICE_TYPE", DEVICE).start()
    mock.patch.object(ipc_private, "ipc_handle", handle).start()
    opening = mock.patch.object(ipc_private, "open_ipc_handle", side_effect=opened).start()
    mesh, full = ash.init_device_mesh(None, (2,)), ramp(256, 192)
    into = sliced(torch.zeros_like(full).double(), mesh, ash.Shard(1))
    for step in range(1, 4):
        source = sliced(full * step, mesh, ash.Shard(0))  # the last one is freed
        for _ in range(2):
            assert list(ash.transfer(source, into=into).received_by) == ["CUDA IPC"]
        assert torch.equal(into.to_local().cpu(), (full * step).double().chunk(2, 1)[rank])
        exports = current_job().group((0, 1))._state.transports.cuda_ipc
        assert (opening.call_count, len(exports._attached)) == (step, 1)
    for broken in ("open_ipc_handle", "ipc_handle"):
        outcome = (
            {"side_effect": RuntimeError} if broken == "ipc_handle" else {"return_value": None}
        )
        with mock.patch.object(ipc_private, broken, **outcome):
            traffic = ash.transfer(sliced(full, mesh, ash.Shard(0)), into=into)
        assert list(traffic.received_by) == ["shared memory"]
        assert torch.equal(into.to_local().cpu(), full.double().chunk(2, 1)[rank])


@pytest.mark.accelerator
def test_a_storage_is_lent_once_and_staged_if_it_cannot_be():
    shared = {"LOCAL_RANK": "0", "NCCL_HOSTID": "one", "ANYSHARD_CUDA_IPC": "1"}
    with accelerator_job(2, env=shared) as job:
        job.run(lend_by_value)


def read_by_ipc(rank):
    mesh, full = ash.init_device_mesh(None, (2,)), ramp(512, 384)
    into, before = sliced(torch.zeros_like(full).double(), mesh, ash.Shard(1)), None
    for step in range(6):
        source = sliced(full, mesh, ash.Shard(0))  # the last one is freed
        for _ in range(2):
            traffic = ash.transfer(source.add_(step), into=into)
            assert list(traffic.received_by) == ["CUDA IPC"]
        assert torch.equal(whole(into), full.double() + 2 * step)
        torch.cuda.ipc_collect()
        before = before or (step == 2 and torch.cuda.memory_allocated())
    assert torch.cuda.memory_allocated() <= before
    terms = ash.ShardedTensor.from_local(full.to(DEVICE), mesh, [ash.Partial()])
    assert torch.equal(whole(terms), 2 * full)
    train(
        *pair(lambda: nn.Sequential(nn.Linear(5, 30000), nn.Linear(30000, 1))),
        rtol=1e-3,
        atol=1e-3,
        steps=1,
    )


@pytest.mark.accelerator
@pytest.mark.skipif(DEVICE != "cuda", reason="the simulator has no IPC")
def test_ranks_on_one_gpu_read_each_others_tensors():
    shared = {"LOCAL_RANK": "0", "NCCL_HOSTID": "one", "ANYSHARD_CUDA_IPC": "1"}
    with accelerator_job(2, env=shared) as job:
        job.run(read_by_ipc)
