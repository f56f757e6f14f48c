"""The simulated accelerator itself: it reports what a GPU could get wrong, and nothing else."""

import copy
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from anyshard import rpc
from anyshard.rpc import rref
from anyshard.runtime import (
    c10d_private,
)
from tests.support import simgpu
from tests.support.jobs import Job, RankFailure, accelerator_job, on_accelerators, select_device
from tests.support.rpc_jobs import eventually, on_caller

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.skipif(not simgpu.is_active(), reason="needs the simulated accelerator"),
]


def kinds(reports):
    return {report.partition(":")[0] for report in reports}


def ones(*sizes, **options):
    return torch.ones(sizes, device="sim", **options)


def read_on_a_side_stream(rank=0, waits=False, records=True):
    x, side = ones(4), torch.Stream("sim")
    if waits:
        side.wait_event(torch.accelerator.current_stream().record_event())
    with side:
        x.sum()
    if records:
        x.record_stream(side)


@pytest.mark.parametrize(
    ("waits", "records", "expected"),
    [(True, True, set()), (False, True, {"race"}), (True, False, {"freed"})],
)
def test_a_missing_wait_event_or_record_stream_is_reported(waits, records, expected):
    with simgpu.taking_reports("") as reports:
        read_on_a_side_stream(waits=waits, records=records)
    assert kinds(reports) == expected


@on_caller(1, device_maps={"w0": {0: 0}})
def test_taking_a_wait_out_of_the_library_is_reported():
    for wait, expected in (rref.wait_events, set()), (lambda *_: None, {"race", "freed"}):
        with simgpu.taking_reports("") as reports, mock.patch.object(rref, "wait_events", wait):
            ref = rpc.RRef(ones(4))
            with torch.Stream("sim"):
                ref.local_value().sum()
            del ref
        assert kinds(reports) == expected


def test_a_report_fails_the_job_even_if_the_rank_dies_or_takes_other_reports():
    with Job(1, backend=None) as job:
        for function in (read_on_a_side_stream, take_other_reports, race_and_die):
            with pytest.raises(RankFailure, match=r"on rank 0, the simulated .*\n\d+ x race"):
                job.run(function, may_die=True)


def take_other_reports(rank):
    with simgpu.taking_reports("^freed"):
        read_on_a_side_stream()


def race_and_die(rank):
    read_on_a_side_stream()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_report_in_pytests_own_process_fails_the_test(tmp_path):
    (path := tmp_path / "test_racy.py").write_text(
        f"from {__name__} import read_on_a_side_stream as test_racy"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", str(path)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "x race: aten::sum reads" in done.stdout, done.stdout


@pytest.mark.parametrize(("first", "expected"), [(512, set()), (511, {"race"})])
def test_interleaved_boxes_race_only_if_they_share_a_byte(first, expected):
    x, side = ones(1024, 1024), torch.Stream("sim")
    torch.accelerator.synchronize()
    with simgpu.taking_reports("") as reports:
        x[:, :512].zero_()
        with side:
            x[:, first:].zero_()
        side.synchronize()
    assert kinds(reports) == expected


@pytest.mark.parametrize(("is_own_poll", "expected"), [(True, set()), (False, {"race"})])
def test_another_threads_poll_does_not_stand_in_for_a_wait(is_own_poll, expected):
    x, side = ones(4), torch.Stream("sim")
    event = torch.accelerator.current_stream().record_event()
    poller = threading.Thread(target=event.query)
    if is_own_poll:
        assert event.query()
    else:
        poller.start()
        poller.join()
    with simgpu.taking_reports("") as reports, side:
        x.sum().item()
    assert kinds(reports) == expected


def test_non_blocking_copies_use_pinned_memory_until_a_wait():
    host = ones(4).to("cpu", non_blocking=True)
    assert host.is_pinned() and host.isnan().all()
    torch.accelerator.synchronize()
    assert host.tolist() == [1] * 4
    with simgpu.taking_reports("pinned") as reports:
        host.to("sim", non_blocking=True)
        host.zero_()
        torch.accelerator.synchronize()
    assert len(reports) == 1


def test_kernels_copies_and_waits_are_counted_as_on_cuda():
    parts, whole = [ones(2, 3) for _ in range(5)], ones(30)
    with simgpu.measure() as used:
        torch._foreach_mul_(parts, 2)
        torch.split_with_sizes_copy(whole, [6] * 5, out=[part.view(6) for part in parts])
        torch._foreach_copy_(parts[:2], [part.t() for part in whole[:12].view(2, 3, 2)])
        whole[0].item()
        whole.cpu()
    assert used.kernels == {
        "aten::_foreach_mul_": 1,
        "aten::split_with_sizes_copy": 1,
        "aten::copy_": 2,  # strides that differ can't be fused
        "aten::_local_scalar_dense": 1,
    }
    assert used.waits == {"aten::_local_scalar_dense": 1, "copy to host": 1}
    assert used.copies == {"to host": 1}


@pytest.mark.parametrize(("records", "peak"), [(False, 400), (True, 1200)])
def test_memory_recorded_on_a_stream_is_held_until_the_host_has_waited(records, peak):
    main, side = torch.accelerator.current_stream(), torch.Stream("sim")
    with simgpu.measure() as used:
        before = torch.accelerator.memory_allocated()
        for _ in range(3):
            x = ones(100)
            side.wait_stream(main)
            with side:
                x.zero_()
            x.record_stream(side) if records else main.wait_stream(side)
            del x
    assert used.peak_bytes == peak and torch.accelerator.memory_allocated() == before
    side.synchronize()
    assert torch.accelerator.memory_reserved() == before


def test_recurrent_layers_and_autocast_match_the_cpu():
    x, reference = torch.linspace(-1, 1, 24).view(2, 3, 4), torch.nn.GRU(4, 5)
    results = []
    for device in ("cpu", "sim"):
        output, _ = (model := copy.deepcopy(reference).to(device))(x.to(device))
        output.square().sum().backward()
        with torch.autocast(device, torch.bfloat16):
            lowered = torch.nn.functional.linear(x.to(device), model.weight_ih_l0)
        results.append([output, lowered, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results, check_device=False)


def own_group(name):
    """A communicator that c10d doesn't list, and that has connected."""
    store = dist.PrefixStore(name, c10d_private.default_store())
    place = dist.get_rank(), dist.get_world_size()
    group = c10d_private.standalone_group(
        "nccl", torch.device("sim"), store, *place, timedelta(seconds=60)
    )
    group.allreduce([ones(1)]).wait()
    return group


@on_accelerators(3)
def test_collectives_give_the_right_values_and_are_counted_on_every_group(rank):
    own, whole, group = ones(2) * rank, ones(6), own_group("counted")
    with simgpu.measure() as used:
        dist.all_gather_single(whole, own)
        group._allgather_base(whole, own).wait()
        dist.reduce_scatter_single(own, whole)
    assert whole.tolist() == [0, 0, 1, 1, 2, 2] and own.tolist() == [3 * rank] * 2
    assert [each[:2] for each in used.launches] == [("all_gather", 24)] * 2 + [
        ("reduce_scatter", 24)
    ]
    got = ones(3 * rank, 2)  # rank r gets r rows from each
    dist.all_to_all_single(got, ones(3, 2) * rank, [rank] * 3, [0, 1, 2])
    assert got[:, 0].tolist() == [peer for peer in range(3) for _ in range(rank)]
    dist.broadcast(x := ones(2) * rank, 1)
    dist.scatter(y := ones(2), list(whole.view(3, 2)) if rank == 2 else None, 2)
    assert (x.tolist(), y.tolist()) == ([1, 1], [rank, rank])
    dist.barrier()


@on_accelerators(2)
def test_reductions_round_and_overflow_in_their_own_dtype(rank):
    expected = {"SUM": torch.inf, "AVG": 40960, "MIN": 32768, "MAX": 49152}
    for name, value in expected.items():
        x = ones(1, dtype=torch.float16) * (32768, 49152)[rank]
        dist.all_reduce(x, getattr(dist.ReduceOp, name))
        assert x.item() == value
    dist.all_reduce(x := ones(1, dtype=torch.bfloat16) * (256, 1)[rank])
    assert x.item() == 256


@on_accelerators(2)
def test_only_asynchronous_collectives_need_a_wait(rank):
    for async_op, expected in (False, set()), (True, {"race"}):
        with simgpu.taking_reports("") as reports, simgpu.measure() as used:
            dist.all_reduce(x := ones(4), async_op=async_op)
            x.mul_(2)
        assert kinds(reports) == expected and not used.waits


@on_accelerators(2)
def test_the_host_runs_ahead_of_a_collective_that_a_peer_has_not_launched(rank):
    dist.all_reduce(x := ones(4))
    torch.accelerator.synchronize()
    if rank == 1:
        dist.all_reduce(torch.zeros(1))  # on Gloo
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    y, stream = (x + 1).half(), torch.accelerator.current_stream()
    event = stream.record_event()
    if rank == 0:
        assert not (work.is_completed() or event.query() or stream.query())
        dist.all_reduce(torch.zeros(1))
    eventually(event.query)
    assert work.is_completed() and stream.query() and y.tolist() == [5] * 4


def lose_a_peer(rank):
    select_device(rank)
    group = own_group("aborted")
    dist.all_reduce(ones(1))
    torch.accelerator.synchronize()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    options = dist.AllreduceOptions()
    options.asyncOp = False
    x = ones(4)
    assert group.allreduce([x], options) is None
    time.sleep(0.3)
    assert not torch.accelerator.current_stream().query()
    threading.Timer(0.1, group.abort).start()
    assert x.cpu().isnan().all()
    with pytest.raises(dist.DistBackendError, match="aborted"):
        group.allreduce([x])
    return ones(1).item()


def test_a_dead_peer_shows_nothing_and_an_abort_releases_the_host():
    with accelerator_job(2) as job:
        job.start(lose_a_peer)
        assert job.finish(ranks=[0]) == [1]


def leave_a_batch_open(rank):
    select_device(rank)
    group = own_group("open")
    group._start_coalescing(torch.device("sim"))
    with simgpu.taking_reports("^held back") as reports:
        dist.all_reduce(x := ones(1))
    return len(reports), x.item()


def test_an_open_batch_holds_back_the_threads_other_communicators():
    with accelerator_job(2) as job:
        assert job.run(leave_a_batch_open) == [(1, 1)] * 2


def abort_one_of_two(rank):
    select_device(rank)
    groups = [own_group("first"), own_group("second")]
    if rank == 0:
        for group in groups:
            group.allreduce([ones(1)])
        (first := threading.Thread(target=groups[0].abort)).start()
        first.join(0.3)
        assert first.is_alive()
        groups[1].abort()
        first.join()


def test_an_abort_waits_for_the_devices_other_communicators():
    with accelerator_job(2) as job:
        job.run(abort_one_of_two)


def fill_the_queue(rank, holds_gil):
    select_device(rank)
    group = own_group("stuck")
    if rank == 0:
        simgpu.limit_queue(5, holds_gil)
        group.allreduce([x := ones(1)]).block_current_stream()
        (timer := threading.Timer(0.3, group.abort)).start()
        for _ in range(3):
            x.add_(1)
        assert timer.is_alive()
        for _ in range(3):
            x.add_(1)
        assert torch.accelerator.current_stream().query()


def test_a_launch_waits_for_room_in_the_queue_perhaps_with_the_gil():
    with accelerator_job(2) as job:
        job.run(fill_the_queue, False)
    with accelerator_job(2) as job, pytest.raises(RankFailure, match=r"ranks \[0\] hung"):
        job.start(fill_the_queue, True)
        job.finish(timeout=4)


def send_and_leave(rank, how):
    select_device(rank)
    group, x = own_group("leaving"), ones(1) * rank
    work = (group.send if rank else group.recv)([x], 1 - rank, 0)
    if rank == 1:
        eventually(work.is_completed)
        return getattr(group, how)()
    time.sleep(1.5)
    return work.is_completed()


@pytest.mark.parametrize("how", ["shutdown", "abort"])
def test_a_send_may_end_before_its_bytes_leave_and_an_abort_drops_them(how):
    with accelerator_job(2, env={"SIM_PROXY_SECONDS": "0.5"}) as job:
        assert job.run(send_and_leave, how)[0] == (how == "shutdown")


def launch_in_opposite_orders(rank):
    select_device(rank)
    groups = [own_group("first"), own_group("second")]
    works = [group.allreduce([ones(1)]) for group in (groups[::-1] if rank else groups)]
    deadline = time.monotonic() + (0.5 if os.environ["SIM_SERIAL"] == "1" else 30)
    while not all(work.is_completed() for work in works) and time.monotonic() < deadline:
        time.sleep(0.01)
    return all(work.is_completed() for work in works)


@pytest.mark.parametrize("serial", ["0", "1"])
def test_communicators_deadlock_if_ranks_launch_in_different_orders(serial):
    with accelerator_job(2, env={"SIM_SERIAL": serial}) as job:
        assert job.run(launch_in_opposite_orders) == [serial == "0"] * 2


def reduce_new_memory(rank):
    select_device(rank)
    dist.all_reduce(torch.empty(6, device="sim"))
    torch.accelerator.synchronize()


def test_the_nan_check_finds_memory_that_was_never_written():
    with accelerator_job(2, env={"TORCH_NCCL_NAN_CHECK": "1"}) as job:  # noqa: SIM117
        with pytest.raises(RankFailure, match="NaN: 6 elements in the input of all_reduce"):
            job.run(reduce_new_memory)


def disagree_about_a_size(rank):
    select_device(rank)
    with simgpu.taking_reports("^mismatch") as reports:
        work = dist.all_reduce(ones(1 + rank), async_op=True)
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(seconds=1))
    return len(reports)


def test_ranks_that_disagree_about_a_size_hang_and_are_reported():
    with accelerator_job(2) as job:
        assert job.run(disagree_about_a_size) == [1, 1]
