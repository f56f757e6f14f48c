"""What training, moves and saves ask of PyTorch's real CUDA build: launches, memory and sockets."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp as fsdp2
from torch.distributed.device_mesh import init_device_mesh

import anyshard as ash
from anyshard.comm.world import current_job
from tests.support import nullcuda
from tests.support.cuda_jobs import MIB, cuda_job, flat_mesh, loss_of, rows, sharded_model, stepper
from tests.support.descriptors import sockets_to
from tests.support.snapshots import manager

COLLECTIVES = ("allgather", "reducescatter", "allreduce")


@pytest.fixture(scope="module")
def job():
    with cuda_job(4, NULL_NOCOPY=1) as started:
        yield started


def warm_steps(rank, shape, dtype):
    ash.init_device_mesh("cuda", shape)
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("a", "b")[: len(shape)])
    counts = []
    for shard in (ash.fully_shard, fsdp2.fully_shard):
        step = stepper(sharded_model(mesh, shard, mp_policy=fsdp2.MixedPrecisionPolicy(dtype)))
        step()
        step()
        with nullcuda.measure() as used:
            step()
        counts.append(used)
    return counts


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_warm_step_beside_fsdp2(job, shape, dtype):
    for ours, theirs in job.run(warm_steps, shape, dtype):
        assert not nullcuda.total(ours, "wait:")
        assert all(ours[name] <= theirs[name] for name in COLLECTIVES)
        assert ours["kernel"] + ours["d2d"] <= theirs["kernel"] + theirs["d2d"], (ours, theirs)


def decode(rank, as_dtensor):
    model = sharded_model(flat_mesh(), reshard_after_forward=False, as_dtensor=as_dtensor)
    counts, step = [], stepper(model)
    for is_written in (False, False, False, True):
        if is_written:
            step()
        with torch.no_grad(), nullcuda.measure() as used:
            loss_of(model)
        counts.append((used["allgather"], nullcuda.total(used, "wait:")))
    with ash.measure_time() as report:
        step()
    assert len(report.ranks) == 4
    return counts


@pytest.mark.parametrize("as_dtensor", [False, True])
def test_a_later_token_neither_gathers_nor_waits(job, as_dtensor):
    for first, _, third, after_a_step in job.run(decode, as_dtensor):
        assert first[0] == after_a_step[0] > 0 and third == (0, 0)


def communicators(rank, shape, is_ours, options):
    """How many there are beyond the mesh's, at the first layer and after two steps."""
    if is_ours:
        mesh, shard = ash.init_device_mesh("cuda", shape), ash.fully_shard
    else:
        mesh = init_device_mesh("cuda", shape, mesh_dim_names=("a", "b")[: len(shape)])
        shard = fsdp2.fully_shard
    before = nullcuda.live_communicators()
    model, seen = sharded_model(mesh, shard, **options), []
    model[0].register_forward_pre_hook(lambda *_: seen.append(nullcuda.live_communicators()))
    step = stepper(model)
    step()
    step()
    return seen[0] - before, nullcuda.live_communicators() - before, before


@pytest.mark.parametrize(
    ("shape", "options", "count"),
    [((4,), {}, 1), ((2, 2), {}, 3), ((4,), {"reshard_after_forward": 2}, 2)],
)
def test_training_makes_its_few_communicators_before_any_activation(shape, options, count):
    with cuda_job(4) as ours, cuda_job(4) as theirs:
        assert count <= sum(theirs.run(communicators, shape, False, options)[0][1:]) + 1
        for first, last, of_the_mesh in ours.run(communicators, shape, True, options):
            assert first == last == count
            assert not of_the_mesh or torch.__version__ >= "2.16"  # which connects groups at once


def train_with_a_scalar(rank):
    mesh, model = ash.init_device_mesh("cuda", (2, 2)), torch.nn.Linear(64, 64, device="cuda")
    model.scale = torch.nn.Parameter(torch.ones((), device="cuda"))
    model.register_forward_hook(lambda module, _, output: output * module.scale)
    before = nullcuda.live_communicators()
    stepper(ash.fully_shard(model, mesh=mesh))()
    return nullcuda.live_communicators() - before


def test_a_replicated_parameter_needs_no_communicator_of_its_own():
    with cuda_job(4) as job:
        assert job.run(train_with_a_scalar) == [3] * 4


def reserved_by_moves(rank, shape, count):
    mesh = flat_mesh()
    sources = [rows(mesh, *shape) for _ in range(count)]
    targets = [source.redistribute(mesh, [ash.Shard(1)]) for source in sources]
    wholes = [source.redistribute(mesh, [ash.Replicate()]) for source in sources[:1]]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with nullcuda.lagging(), nullcuda.measure() as used:
        for _ in range(3):
            ash.transfer(sources, into=targets, max_buffer_bytes=64 * MIB)
            ash.transfer(sources[:1], into=wholes, max_buffer_bytes=64 * MIB)
    assert used["send"] and not nullcuda.total(used, "wait:")
    return torch.cuda.memory_reserved() - before


@pytest.mark.parametrize(("shape", "count"), [((8192, 32768), 1), ((251, 1003), 400)])
def test_moves_reserve_no_more_memory_than_their_cap_while_the_device_lags(job, shape, count):
    assert max(job.run(reserved_by_moves, shape, count)) <= 64 * MIB


def reserved_by_a_move_between_meshes(rank):
    flat_mesh()
    old, new = ash.DeviceMesh("cuda", [0, 1]), ash.DeviceMesh("cuda", [2, 3])
    ends = [
        ash.ShardedTensor.from_local(torch.empty(shape, device="cuda"), mesh, [ash.Shard(dim)])
        if rank in mesh
        else None
        for mesh, dim, shape in ((old, 1, (16384, 8195)), (new, 0, (8192, 16390)))
    ]
    source, target = ({"w": end} if end is not None else {} for end in ends)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with nullcuda.lagging():
        ash.transfer(source, into=target, max_buffer_bytes=64 * MIB)
    return torch.cuda.memory_reserved() - before


def test_so_does_a_move_between_meshes(job):
    assert max(job.run(reserved_by_a_move_between_meshes)) <= 64 * MIB


def move_small_tensors(rank):
    mesh = flat_mesh()
    sources = [rows(mesh, 8, 32) for _ in range(200)]
    targets = [source.redistribute(mesh, [ash.Replicate()]) for source in sources]
    ash.transfer(sources, into=targets)
    with nullcuda.measure() as used:
        ash.transfer(sources, into=targets)
    return used["kernel"] + used["d2d"]


def test_a_small_tensor_takes_at_most_one_launch(job):
    with cuda_job(2) as pair:
        assert max(pair.run(move_small_tensors)) <= 20
    assert max(job.run(move_small_tensors)) <= 200 + 20


def pinned_by_a_save(rank, path):
    state = [rows(flat_mesh(), 160, 1024) for _ in range(20)]  # 12.5 MiB
    with nullcuda.measure() as used:
        for _ in range(2):
            ash.async_save(state, path).result()
    return used["pinned bytes"]


def test_an_async_save_pins_little_more_than_its_share(tmp_path):
    with cuda_job(2) as job:
        assert max(job.run(pinned_by_a_save, tmp_path)) <= 14 * MIB + 1024


def move_through(rank, backend):
    torch.cuda.set_device(device := 7 - rank)
    os.environ["LOCAL_RANK"] = str(device)
    dist.init_process_group(backend)
    x = rows(flat_mesh(), 512, 512)
    with nullcuda.measure() as used:
        x.full_tensor()
        x.redistribute(x.device_mesh, [ash.Shard(1)])
    assert used["allgather"] == used["send"] == 1 and not used["d2h"]
    assert used[f"comm on device {device}"] == nullcuda.total(used, "comm on device") == 1


@pytest.mark.parametrize("backend", [None, "nccl", "nccl2", "nccl-legacy", "nccl-lazy"])
def test_every_kind_of_nccl_backend_means_nccl_on_the_ranks_own_device(backend):
    if backend == "nccl-legacy" and not getattr(dist.distributed_c10d, "_NCCL_LEGACY_AVAILABLE", 1):
        pytest.skip("this build of PyTorch has only the rewritten backend")
    if backend in ("nccl2", "nccl-legacy", "nccl-lazy") and torch.__version__ < "2.14":
        pytest.skip("it came with PyTorch 2.14")
    with cuda_job(2) as job:
        job.run(move_through, backend)


def sockets_after_training(rank, shape, path):
    model = sharded_model(mesh := ash.init_device_mesh("cuda", shape))
    stepper(model)()
    ash.async_save(model, path).result()
    for axis in range(mesh.ndim):
        dist.all_reduce(torch.zeros(1, device="cuda"), group=mesh.get_group(axis))
    store = sockets_to(int(os.environ["MASTER_PORT"]))
    ours = len(current_job().shared.connections._watched)
    return store, sockets_to(None) - store - ours


def test_only_the_votes_sockets_grow_with_the_job(tmp_path):
    """`tests/comm/test_votes.py` counts those at 1,024 ranks."""
    counts = []
    for shape in ((2, 2), (3, 3)):
        with cuda_job(shape[0] * shape[1]) as job:
            counts.append(max(job.run(sockets_after_training, shape, tmp_path)[1:]))
    (store, others), larger = counts
    assert larger == (store, others) and store <= 3 and others <= 6, counts


def names_in_the_flight_recorder(rank):
    loss_of(sharded_model(ash.init_device_mesh("cuda", (2, 2)))).backward()
    entries = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())["entries"]
    return {entry["process_group"][0] for entry in entries}


@pytest.mark.skipif(
    torch.__version__ >= "2.16", reason="it records only the groups that c10d lists"
)
def test_the_flight_recorder_tells_our_communicators_apart():
    with cuda_job(4) as job:
        for names in job.run(names_in_the_flight_recorder):
            assert len(names) == 3 and all(name.startswith("anyshard") for name in names)


SCRIPT = """
import atexit, os, sys, torch.distributed as dist
from tests.support import cuda_jobs, nullcuda
count = nullcuda.counts
atexit.register(lambda: print(count()["ncclCommDestroy"], count()["ncclCommAbort"]))
nullcuda.read_zeros()
cuda_jobs.stepper(cuda_jobs.sharded_model(cuda_jobs.flat_mesh()))()
if sys.argv[1] == "destroy":
    dist.destroy_process_group()
"""


def run_script(rank, script, *arguments):
    ended = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.split()


@pytest.mark.parametrize("how", ["destroy", "exit"])
def test_a_normal_end_aborts_nothing(how):
    with cuda_job(2) as job:
        for destroyed, aborted in job.run(run_script, SCRIPT, how):
            assert int(destroyed) >= 1 and aborted == "0"


MOVE = """
import torch, anyshard as ash
from tests.support.cuda_jobs import flat_mesh, rows
x = rows(flat_mesh(), 512, 512)
x.redistribute(x.device_mesh, [ash.Shard(1)])
print(torch.cuda.get_allocator_backend())
"""


@pytest.mark.skipif(
    torch.__version__ >= "2.16", reason="PyTorch aborts in its own first NCCL call with that one"
)
def test_sends_and_receives_with_the_drivers_own_allocator():
    with cuda_job(2, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync") as job:
        assert job.run(run_script, MOVE) == [["cudaMallocAsync"]] * 2


def warm_snapshot(rank, folder):
    model = sharded_model(flat_mesh())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    state = {"model": model, "optim": optimizer}
    loss_of(model).backward()
    optimizer.step()
    with manager(folder, rank) as run:
        for step in (1, 2):
            run.snapshot(step, state)
        run.snapshots()
        torch.cuda.reset_peak_memory_stats()
        with nullcuda.measure() as used, nullcuda.lagging():
            run.snapshot(3, state)
            grown = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            optimizer.step()
        assert run.snapshots() == [2, 3]
    return used, grown


def test_a_warm_snapshot_takes_no_device_memory_and_no_collective_or_wait(job, tmp_path):
    for used, grown in job.run(warm_snapshot, tmp_path):
        assert used["d2h"] and not grown, used
        assert not any(used[name] for name in (*COLLECTIVES, "send", "recv")), used
        assert not nullcuda.total(used, "wait:"), used
