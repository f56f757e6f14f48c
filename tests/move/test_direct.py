"""The direct read: mapped memory and `process_vm_readv`."""

import ctypes
import gc
import os
import random
import resource
import signal
import socket
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.move.executors import direct
from anyshard.move.executors.direct import Direct
from anyshard.move.packing import Packer
from anyshard.move.program import Program
from anyshard.move.transports.shared_memory import Inline
from anyshard.runtime import processes
from anyshard.runtime.processes import StridedRuns
from tests.support.jobs import DIED, Job, on_ranks
from tests.support.tensors import ramp, random_moves, sliced, world_mesh

S0, S1, R, P = ash.Shard(0), ash.Shard(1), ash.Replicate(), ash.Partial()
SHAPE = 30, 6000
CAP = 1 << 23  # under which that is too large for one exchange on the board


def shared(x):
    for part in x._shards.parts:
        part.share_memory_()
    return x


def moved(full, old, new, is_shared=False, dtype=None, **options):
    """Checks a move into an existing tensor, and says how its bytes arrived."""
    source = sliced(full, world_mesh(), old)
    target = sliced(torch.zeros_like(full, dtype=dtype), world_mesh(), new)
    options.setdefault("max_buffer_bytes", CAP)
    traffic = ash.transfer(shared(source) if is_shared else source, into=target, **options)
    assert torch.equal(target.full_tensor(), full.to(target.dtype))
    assert sum(traffic.received_by.values()) == traffic.bytes_received
    return set(traffic.received_by)


@pytest.mark.parametrize("seed", range(60))
def test_strided_memory_is_read_in_order(seed):
    rng, (near, _far) = random.Random(seed), socket.socketpair()
    shape = [rng.choice([1, 3, 40, 57]) for _ in range(rng.randrange(4))]

    def view(shape):
        order = rng.sample(range(len(shape)), len(shape))
        padded = torch.rand([shape[dim] + rng.randrange(2) for dim in order])
        return padded.permute([order.index(d) for d in range(len(shape))])[tuple(map(slice, shape))]

    ends = view(shape), view(shape)
    regions = [StridedRuns.of(end.data_ptr(), end.shape, end.stride(), 4) for end in ends]
    processes.Process(near, processes.process_token()).read(*regions)
    assert torch.equal(*ends)


@on_ranks(2, 3, transports=["auto"])
def test_each_source_goes_the_cheapest_way(rank):
    full = ramp(*SHAPE)
    for old, new in ((S0, S1), (S1, S0), (S0, R), (P, S0), (P, R)):
        assert moved(full, old, new) == {direct.READV}
        assert direct.MAPPED in moved(full, old, new, is_shared=True)
    assert moved(full, S0, S1, max_buffer_bytes=1 << 19) == {direct.READV}
    assert moved(full.T.contiguous(), S0, S1) == {"shared memory"}  # its runs are short
    assert moved(full.T.contiguous(), S1, S0) == {direct.READV}  # only the target's are
    assert moved(full.T.contiguous(), S0, S1, is_shared=True) == {direct.MAPPED}
    assert moved(full, S0, S1, dtype=torch.float64) == {direct.READV}
    assert moved(full, S0, S1, dtype=torch.float16) == {direct.READV}
    assert moved(full, S0, S1, is_shared=True, dtype=torch.float16) == {direct.MAPPED}
    assert moved(ramp(6, 6), S0, S1, is_shared=True) == {"Unix socket"}


@on_ranks(3, 4, transports=["auto"])
def test_a_tiny_gather_needs_only_its_vote(rank):
    full, grid = (
        ramp(7, 3),
        world_mesh().unflatten(0, (2, 2) if dist.get_world_size() == 4 else (3, 1)),
    )
    ends = [(world_mesh(), p) for p in (S0, ash.Flat(), ash.Shard(-2, multiple_of=4))]
    tensors = [sliced(full, *end) for end in [*ends, (grid, S0, S0), (grid, S0, ash.Flat())]]
    with mock.patch.object(Program, "run", side_effect=AssertionError):
        assert all(torch.equal(x.full_tensor(), full) for x in tensors)
    rows = ramp(3, 2 * dist.get_world_size()).T.chunk(dist.get_world_size())[rank]
    x = ash.ShardedTensor.from_local(rows if rank else rows.contiguous(), world_mesh(), [S0])
    assert torch.equal(x.full_tensor(), ramp(3, 2 * dist.get_world_size()).T)


@pytest.mark.parametrize("kind", ["reshard", "transfer"])
@on_ranks(2)
def test_a_write_to_the_source_of_a_background_move_is_an_error_on_all_ranks(rank, kind):
    x, out = sliced(ramp(*SHAPE), world_mesh(), S0), torch.zeros(SHAPE)

    def start():
        return (
            x.redistribute(async_op=True)
            if kind == "reshard"
            else ash.transfer(x, out, async_op=True)
        )

    work = start() if rank == 0 else None
    if rank == 0:
        x.add_(1)
    dist.barrier()
    with pytest.raises(ash.AnyshardError, match="written to while it was being read"):
        (work or start()).wait()
    start().wait()


@on_ranks(2, transports=["auto"])
def test_a_results_memory_is_used_again_only_when_nothing_refers_to_it(rank):
    x = sliced(torch.zeros(1024, 1024), world_mesh(), S0)
    x.full_tensor()
    assert x.full_tensor().data_ptr() == x.full_tensor().data_ptr()
    keep = [lambda t: t, lambda t: t[3], torch.Tensor.numpy, torch.Tensor.untyped_storage]
    for hold in keep:
        held = hold(x.fill_(1).full_tensor())
        assert all(x.fill_(2).full_tensor().eq(2).all() for _ in range(3))
        values = torch.empty(0).set_(held) if hold is keep[-1] else torch.as_tensor(held)
        assert values.eq(1).all()
    x.full_tensor().untyped_storage().resize_(0)
    assert x.full_tensor().eq(2).all()


@pytest.mark.parametrize("way", [direct.READV, direct.MAPPED])
@on_ranks(2, 4, transports=["auto"])
def test_random_shardings_are_read_directly(rank, way):
    def on_shared_memory(self, call, sources, targets, *args, **kwargs):
        for shards in filter(
            None, [*sources, *targets] if way == direct.MAPPED and rank < 3 else ()
        ):
            for part in shards.parts:
                part.share_memory_()
        traffic = run(Program(self.moves), call, sources, targets, *args, **kwargs)
        ways.update(traffic.received_by)
        return traffic

    ways, run = set(), Program.run
    with (
        mock.patch.multiple(
            direct, SMALLEST_BOX=0, SHORTEST_RUN=0, SHORTEST_OWN_RUN=8, PIECE_BYTES=48
        ),
        mock.patch.object(Inline, "LARGEST_MESSAGE", 0),
        mock.patch.object(Program, "run", on_shared_memory),
    ):
        random_moves(seed=100 + len(way), count=60)
    assert way in ways


def when_the_kernel_refuses(rank):
    full, libc = ramp(*SHAPE), ctypes.CDLL(None)
    assert moved(full, S0, S1) == {direct.READV}
    if os.geteuid() == 0:  # who may read any process
        os.setuid(65534)
    libc.prctl(4, int(rank == 0), 0, 0, 0)  # PR_SET_DUMPABLE
    ash.barrier()
    ways = moved(full, S0, S1), moved(full, P, S0)
    assert libc.prctl(3, 0, 0, 0, 0) == (rank == 0)  # PR_GET_DUMPABLE
    return ways


def test_what_the_kernel_will_not_let_be_read_is_staged():
    with Job(2) as job:
        assert job.run(when_the_kernel_refuses) == [({"shared memory"},) * 2, ({direct.READV},) * 2]


def staged_only(rank):
    return moved(ramp(*SHAPE), S0, S1) | moved(ramp(*SHAPE), S0, S1, is_shared=True)


def test_direct_reads_can_be_switched_off():
    with Job(2, "staged") as job:
        assert job.run(staged_only) == [{"shared memory"}] * 2


def read_too_late(rank, is_shared, fate):
    """Rank 1 has been told where rank 0's source is, and reads it only after `fate` has struck."""
    source = torch.ones(SHAPE).share_memory_() if is_shared else torch.ones(SHAPE)
    ends = (source, None) if rank == 0 else (None, torch.zeros(SHAPE))
    ash.transfer(*ends, max_buffer_bytes=CAP)
    store, read, copy = dist.distributed_c10d._get_default_store(), Direct._read, Packer.copy

    def late(*args):
        store.wait(["struck"])
        time.sleep(0.05)
        read(*args)

    def strike(*args):
        """A sender copies its own boxes between its offer and its wait for the reader."""
        if fate == "left":
            raise MemoryError
        if fate == "freed":
            source.set_()
        elif fate == "written":
            source.fill_(2)
        store.set("struck", "")
        if fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        copy(*args)

    patch = mock.patch.object(*((Packer, "copy", strike) if rank == 0 else (Direct, "_read", late)))
    with patch, pytest.raises((ash.AnyshardError, MemoryError)) as caught:
        ash.transfer(*ends, max_buffer_bytes=CAP)
    if rank == 0:
        source.data.fill_(3)
        store.set("struck", "")
    return str(caught.value)


@pytest.mark.parametrize("fate", ["left", "freed", "written", "killed"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_reader_never_returns_bytes_that_changed_under_it(is_shared, fate):
    with Job(2) as job:
        sender, reader = job.run(read_too_late, is_shared, fate, may_die=True)
    assert "rank 0" in reader and "partly written" in reader
    assert (sender == DIED) == (fate == "killed")
    assert fate != "written" or "written to while" in sender and "written to while" in reader  # noqa: RUF021


@on_ranks(2, transports=["auto"])
def test_views_of_one_buffer_may_be_source_and_target(rank):
    flat = torch.zeros(2, 15, 6000).share_memory_()
    flat[0] = ramp(*SHAPE).chunk(2)[rank]
    source = ash.ShardedTensor.from_local(flat[0], world_mesh(), [S0])
    target = ash.ShardedTensor.from_local(flat[1].view(30, 3000), world_mesh(), [S1])
    assert ash.transfer(source, into=target).received_by.keys() == {direct.MAPPED}
    assert torch.equal(target.full_tensor(), ramp(*SHAPE))


@on_ranks(2, transports=["auto"])
def test_a_mapping_holds_no_descriptor_and_goes_with_its_source(rank):
    def held():
        gc.collect()
        ash.barrier(), ash.barrier()
        return Path("/proc/self/maps").read_text().count("/torch_"), len(
            os.listdir("/proc/self/fd")
        )

    moved(ramp(*SHAPE), S0, S1, is_shared=True)
    mapped, descriptors = held()
    sources = [shared(sliced(ramp(*SHAPE), world_mesh(), S0)) for _ in range(5)]
    for source in sources * 2:
        source.full_tensor()
    assert (now := held()) == (mapped + 10, descriptors + 5), (now, mapped, descriptors)
    del source, sources
    assert held() == (mapped, descriptors)


def out_of_descriptors(rank, is_warm):
    x, limits = zeros_in_shared_memory(), resource.getrlimit(resource.RLIMIT_NOFILE)
    if is_warm:
        zeros_in_shared_memory().full_tensor()
    with mock.patch.dict(os.environ, ANYSHARD_TIMEOUT="2") if not is_warm else nullcontext():
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(ash.AnyshardError) as caught:
            x.full_tensor()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "ulimit -n" in str(caught.value) or not (is_warm or rank)
    ash.barrier()
    assert not x.full_tensor().any()


def zeros_in_shared_memory():
    return shared(sliced(torch.zeros(SHAPE), world_mesh(), S0))


@pytest.mark.parametrize("is_warm", [False, True])
def test_running_out_of_descriptors_names_the_limit(is_warm):
    with Job(2) as job:
        job.run(out_of_descriptors, is_warm)


@on_ranks(2, transports=["auto"])
def test_a_queued_move_may_read_an_earlier_ones_target_but_no_changed_source(rank):
    a, b, c, d = (sliced(torch.ones(n), world_mesh(), S0) for n in (8, 8, 8, 8))
    if rank:
        dist.barrier()
    works = [ash.transfer(a.fill_(3), b, async_op=True)]
    works += [x.redistribute(async_op=True) for x in (b, c, d)]
    if not rank:
        c.fill_(7)
        d.to_local().untyped_storage().resize_(0)
        dist.barrier()
    assert works[1].wait().to_local().tolist() == [3] * 8
    for work in works[2:]:
        with pytest.raises(ash.AnyshardError, match="freed, moved or written"):
            work.wait()


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2, transports=["auto"])
def test_a_source_may_share_its_version_with_a_target(rank, async_op):
    model = torch.nn.Linear(300, 300)
    state = model.state_dict()
    model.bfloat16()
    done = ash.transfer(None if rank else state, into=model, async_op=async_op)
    assert (done.wait() if async_op else done).bytes_received == rank * 2 * 300 * 301


@on_ranks(2, transports=["auto"])
def test_a_storage_that_is_given_another_file_is_mapped_again(rank):
    x = shared(sliced(torch.ones(SHAPE), world_mesh(), S0))
    x.full_tensor()
    x.to_local().untyped_storage()._share_filename_cpu_()
    x.to_local().untyped_storage()._share_fd_cpu_()
    assert x.fill_(2).full_tensor().eq(2).all()


@on_ranks(2, transports=["auto"])
def test_targets_may_be_conjugate_views(rank):
    full = ramp(4, 4) * (1 + 2j)
    targets = [torch.zeros_like(full).conj() for _ in range(3)]
    ash.transfer([sliced(full, world_mesh(), S1) for _ in targets], into=targets)
    assert all(torch.equal(target, full) for target in targets)
