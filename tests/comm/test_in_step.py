"""Calls never pair wrongly: after deaths, timeouts and Ctrl-C, or from several threads."""

import _thread
import asyncio
import gc
import os
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.comm import threads, votes
from anyshard.comm.connections import Connections
from anyshard.comm.world import current_job
from anyshard.runtime import collector, interrupts
from tests.support.jobs import DIED, TRANSPORTS, Job, on_ranks
from tests.support.tensors import sliced, world_mesh
from tests.support.training import pair, squared, train

LENGTHS = (12, 20_000, 600_000)  # sent in the vote, posted or staged, and read directly


def zeros(mesh, length=4):
    return sliced(torch.zeros(length), mesh, ash.Shard(0))


def values(z, fill):
    return z.fill_(fill).full_tensor().unique().tolist()


def survive_a_death(rank, victim, frames, length, has_mesh, pause=0):
    """The victim dies at one of its frames. The others then gather on a mesh of their own."""
    others = [other for other in range(dist.get_world_size()) if other != victim]
    z, own = zeros(world_mesh(), length), has_mesh and ash.DeviceMesh("cpu", others)
    values(z, 0)
    dist.barrier()
    if rank == victim:
        countdown, send = iter(range(frames, -1, -1)), Connections.send

        def fatal(*args):
            if next(countdown, 0):
                return send(*args)
            time.sleep(pause)
            os.kill(os.getpid(), signal.SIGKILL)

        mock.patch.object(Connections, "send", fatal).start()
    with pytest.raises(ash.PeerError, match=f"rank {victim} died"):
        for step in range(1000):
            assert values(z, step) == [step]
    z = zeros(own or ash.DeviceMesh("cpu", others), length)
    return step, [values(z, i) for i in range(3)]


@pytest.mark.parametrize("has_mesh", [True, False])
def test_survivors_that_failed_in_different_calls_go_on_together(has_mesh):
    """The victim pauses, so that the rank which has its frame ends that call before it dies."""
    with Job(3) as job:  # the fourth frame is the last of a tiny gather
        first, second, _ = job.run(survive_a_death, 2, 3, 6, has_mesh, pause=1, may_die=True)
    assert first[0] != second[0] and first[1] == second[1] == [[0], [1], [2]]


@pytest.mark.parametrize("seed", range(12))
def test_random_kills(seed):
    rng = random.Random(seed)
    size = rng.choice([3, 4])
    victim, frames, length = rng.randrange(size), rng.randrange(30), LENGTHS[seed % 3]
    with Job(size, "c10d" if seed % 4 == 3 else "auto") as job:
        outcomes = job.run(survive_a_death, victim, frames, length, seed % 2, may_die=True)
    assert outcomes.pop(victim) == DIED
    assert [seen for _, seen in outcomes] == [[[0], [1], [2]]] * (size - 1)


def interrupt_in(seconds, number):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), number))
    timer.start()
    return timer


def go_on_after_interrupts(rank, seed, folder):
    """Each rank gets Ctrl-C at a moment of its own, and carries on with its next step."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rng, mesh, refusals = random.Random(f"{seed} {rank}"), world_mesh(), 0
    for trial in range(12):
        z, step, is_interrupted = zeros(mesh, LENGTHS[trial % 3]), 0, False
        values(z, 0)
        while not is_interrupted:
            try:
                if not step:
                    step = 1
                    interrupt_in(0.002 + rng.random() / 50, signal.SIGINT)
                while True:
                    step += 1
                    with suppress(ash.AnyshardError):
                        assert values(z, step) == [step]
            except KeyboardInterrupt:
                is_interrupted = True
        for step in range(step + 1, step + 3):  # noqa: B020
            with pytest.raises(ash.AnyshardError) as caught:
                values(z, step)
            refusals += "barrier()" in str(caught.value)
        ash.barrier()
        assert values(z, -1) == [-1]
    ash.save({"z": z}, folder)
    assert ash.load(folder)["z"].unique().tolist() == [-1]
    return refusals


@pytest.mark.parametrize(
    ("size", "transport"), [(2, "auto"), (3, "auto"), (2, "staged"), (2, "c10d")]
)
def test_random_interrupts(size, transport, tmp_path):
    with Job(size, transport) as job:
        assert sum(job.run(go_on_after_interrupts, size, tmp_path))


class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def drop_a_set():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)


def interrupted_in_finalizers(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    z = zeros(world_mesh())
    for drop_an_object in (Finalized, drop_a_set):
        assert values(z, 1) == [1]
        with pytest.raises(KeyboardInterrupt):
            drop_an_object()
            values(z, 2)
        ash.barrier()


def test_ctrl_c_in_a_finalizer_is_raised_by_the_next_call():
    with Job(2) as job:
        job.run(interrupted_in_finalizers)


def recover_from_alarms(rank):
    """Another signal's handler may raise anywhere, since nothing holds it back."""

    def ring(_, frame):
        if not interrupts._is_in_finalizer(frame):
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    signal.signal(signal.SIGALRM, ring)
    rng, mesh = random.Random(rank), world_mesh()
    for trial in range(60):
        z = zeros(mesh, LENGTHS[trial % 3])
        assert values(z, trial) == [trial]
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.001 + rng.random() / 200)
            with suppress(ash.AnyshardError):
                while True:
                    values(z, 0)
            time.sleep(10)
        ash.barrier()


def test_a_barrier_recovers_from_exceptions_that_signal_handlers_raise_anywhere():
    with Job(2) as job:
        job.run(recover_from_alarms)


def be_cut_off_before_the_vote(rank):
    z = zeros(world_mesh())
    if rank == 1:
        broken = mock.patch("anyshard.comm.job.CallChannel", side_effect=KeyboardInterrupt)
        with broken, pytest.raises(KeyboardInterrupt):
            values(z, 1)
    ash.barrier()
    assert values(z, 2) == [2]


def test_a_barrier_recovers_from_a_call_that_no_other_rank_heard_of():
    with Job(2, env={"ANYSHARD_TIMEOUT": "10"}) as job:
        job.run(be_cut_off_before_the_vote)


def skip_a_call(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    z = zeros(world_mesh())
    values(z, 0)
    with pytest.raises(ash.MismatchError, match=r"barrier\(\).*\n.*rank 1: Ctrl-C"):
        for step in range(1, 3):
            with suppress(KeyboardInterrupt):
                if rank == step == 1:
                    signal.raise_signal(signal.SIGINT)
                values(z, step)
    ash.barrier()
    assert values(z, 7) == [7]
    noted = []
    signal.signal(signal.SIGINT, lambda *_: noted.append(1))  # this one makes no rank skip anything
    values(z, 0)
    signal.raise_signal(signal.SIGINT)
    assert noted and values(z, 8) == [8]


def test_ctrl_c_between_calls_is_noticed():
    with Job(2) as job:
        job.run(skip_a_call)


def keep_the_programs_handler(rank):
    default, own = signal.default_int_handler, lambda *_: None
    signal.signal(signal.SIGINT, own)
    z = zeros(world_mesh())
    values(z, 0)
    assert signal.getsignal(signal.SIGINT) is own
    signal.signal(signal.SIGINT, default)
    values(z, 0)
    assert signal.getsignal(signal.SIGINT) is not default is signal.default_int_handler


def test_only_pythons_default_handler_is_replaced():
    with Job(2) as job:
        job.run(keep_the_programs_handler)


def fail_on_one_rank(rank):
    z = zeros(world_mesh())
    broken = mock.patch("anyshard.move.executors.in_vote.fill", side_effect=MemoryError)
    if rank == 1:
        with broken, pytest.raises(MemoryError):
            values(z, 1)
    else:
        assert values(z, 1) == [1]
    for step in range(2 - rank, 5 - rank):  # rank 1 tries again, while rank 0 has gone on
        with pytest.raises(ash.AnyshardError, match=r"anyshard\.barrier\(\)"):
            values(z, step)
    ash.barrier()
    assert values(z, 9) == [9]


def test_a_call_that_failed_on_one_rank_alone_stops_all_until_a_barrier():
    with Job(2) as job:
        job.run(fail_on_one_rank)


def time_out_in_one_row(rank):
    mesh = ash.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    everyone, row = zeros(world_mesh()), zeros(mesh["tp"])
    values(everyone, 0), values(row, 0)
    dist.barrier()  # or rank 1 could read the next vote early, and finish that call with it
    if rank == 0:
        with mock.patch.dict(os.environ, ANYSHARD_TIMEOUT="0.05"), pytest.raises(TimeoutError):
            values(row, 1)
    dist.barrier()
    if rank:
        with pytest.raises(TimeoutError) if rank == 1 else nullcontext():
            values(row, 1)
    assert values(row, 2) == [2]
    with pytest.raises(ash.MismatchError, match="a call among ranks 0, 1 failed"):
        values(everyone, rank // 2)  # one row tries its step again
    ash.barrier()
    assert values(everyone, 3) == values(row, 3) == [3]


def test_a_timeout_that_only_some_ranks_saw_stops_the_others_until_a_barrier():
    with Job(4) as job:
        job.run(time_out_in_one_row)


def fail_on_one_rank_of_a_row(rank):
    everyone, row = zeros(world_mesh()), zeros(ash.Mesh([0, 1]))
    if rank == 1:
        broken = mock.patch("anyshard.move.executors.in_vote.fill", side_effect=MemoryError)
        with broken, pytest.raises(MemoryError):
            values(row, 1)
    else:
        values(row, 1)
    with pytest.raises(ash.MismatchError, match="a call among ranks 0, 1 failed"):
        values(everyone, 1 if rank == 1 else 2)  # rank 1 tries its step again
    ash.barrier()
    assert values(everyone, 3) == [3]


def test_an_error_on_one_rank_of_a_row_stops_the_others_until_a_barrier():
    with Job(3) as job:
        job.run(fail_on_one_rank_of_a_row)


def skip_a_call_of_a_thread(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    z = zeros(world_mesh())
    values(z, 0)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt) if rank else nullcontext():
            rank and signal.raise_signal(signal.SIGINT)
        with pytest.raises(ash.MismatchError, match="rank 1: Ctrl-C"):
            pool.submit(values, z, rank).result()
        ash.barrier()
        assert pool.submit(values, z, 7).result() == [7]


def test_ctrl_c_is_noticed_when_a_thread_makes_the_main_programs_calls():
    with Job(2) as job:
        job.run(skip_a_call_of_a_thread)


def interrupt_training(rank, folder):
    rng = random.Random(rank)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in range(15):
        model, reference = pair()
        train(model, reference, steps=1)
        with suppress(KeyboardInterrupt):
            interrupt_in(0.002 + rng.random() / 30, signal.SIGINT)
            with suppress(ash.AnyshardError):
                while True:
                    squared(model, rank, 0).backward()
            time.sleep(10)
        ash.barrier()
        ash.save(model, folder)
        torch.testing.assert_close(dict(ash.load(folder)), dict(reference.state_dict()))
        model.zero_grad()
        train(model, reference, steps=1)


def test_training_goes_on_and_saves_after_ctrl_c_and_a_barrier(tmp_path):
    with Job(2) as job:
        job.run(interrupt_training, tmp_path)


def interrupt_a_subscriber(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    source, target = zeros(world_mesh()), zeros(world_mesh())
    with ash.Publisher("tcp://127.0.0.1:0") as pub, ash.Subscriber(pub.address) as sub:
        for version in range(3):
            pub.publish(source.fill_(version), version)
            if version == 1:
                with pytest.raises(ash.MismatchError if rank else KeyboardInterrupt):
                    sub.pull(target) if rank else signal.raise_signal(signal.SIGINT)
                ash.barrier()
            assert sub.pull(target, timeout=10) == version == target.to_local()[0]


def test_a_barrier_ends_a_pull_that_another_rank_skipped():
    with Job(2) as job:
        job.run(interrupt_a_subscriber)


def interrupt_asyncio(rank):
    async def task():
        values(z, 0)
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(10)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    z = zeros(world_mesh())
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(task())
    ash.barrier()
    assert values(z, 1) == [1]


def test_ctrl_c_ends_asyncio_run():
    with Job(2) as job:
        job.run(interrupt_asyncio)


def interrupt_a_recorded_step(rank, skipped):
    """Ctrl-C strikes just as a warm backward has moved past one of its recorded steps."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, reference = pair()
    train(model, reference, steps=3)
    from anyshard.fsdp import replay  # not sooner, since another test needs it unloaded

    loss, take, countdown = (
        squared(model, rank, 0),
        replay.Replay.take,
        iter(range(skipped, -99, -1)),
    )

    def interrupted(*args):
        step = take(*args)
        if rank == 1 and next(countdown) == 0:
            signal.raise_signal(signal.SIGINT)
        return step

    expected = KeyboardInterrupt if rank else ash.AnyshardError
    with mock.patch.object(replay.Replay, "take", interrupted), pytest.raises(expected):
        loss.backward()
    ash.barrier()
    model.zero_grad()
    train(model, reference, steps=1)


def test_ctrl_c_between_a_recorded_step_and_its_call():
    with Job(2, env={"ANYSHARD_TIMEOUT": "10"}) as job:
        for skipped in range(4):
            job.run(interrupt_a_recorded_step, skipped)


def meet_at_barriers(rank, radix):
    votes.RADIX, z = radix, zeros(world_mesh(), 8)
    for step in range(20):  # a rank that is still finishing its last call is left to
        assert values(z, step) == [step]
        ash.barrier()
    ash.barrier(ash.LOCAL)
    if rank == 0:
        time.sleep(0.3)
    started = time.monotonic()
    ash.barrier()
    assert rank == 0 or time.monotonic() - started > 0.1
    if rank % 2:
        with pytest.raises(ash.MismatchError, match=r"barrier\(\)"):
            values(z, 1)
    ash.barrier()
    assert values(z, 2) == [2]
    if rank == 1:  # it gives up on a barrier, and comes to the next
        with mock.patch.dict(os.environ, ANYSHARD_TIMEOUT="0.05"), pytest.raises(TimeoutError):
            ash.barrier()
    dist.barrier()
    ash.barrier()
    assert values(z, 3) == [3]
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ash.PeerError, match="rank 2 died"):
        ash.barrier()
    ash.barrier(ash.Mesh([0, 1, 3]))


@pytest.mark.parametrize("radix", [2, 8])
def test_barriers(radix):
    with Job(4) as job:
        assert job.run(meet_at_barriers, radix, may_die=True) == [None, None, DIED, None]


@on_ranks(3, transports=["auto"])
def test_calls_among_different_ranks_that_wait_for_each_other_are_named(rank):
    everyone, two = zeros(world_mesh()), zeros(ash.Mesh([0, 1]))
    with pytest.raises(ash.MismatchError, match=r"different calls(.|\n)*ranks 0, 1, 2"):
        values(everyone if rank else two, 1)
    assert values(everyone, 2) == [2] and (rank == 2 or values(two, 3) == [3])


def in_threads(work, how):
    if how == "pool":
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(work, range(2)))
    results = {}
    if how == "foreign":
        outcomes, begun = [Future(), Future()], threading.Semaphore(0)

        def run(i):
            begun.release()
            try:
                outcomes[i].set_result(work(i))
            except BaseException as error:
                outcomes[i].set_exception(error)

        for i in range(2):
            _thread.start_new_thread(run, (i,))
            assert begun.acquire(timeout=30)  # as `Thread.start` waits
        return [outcome.result(30) for outcome in outcomes]
    names = ["a", "b"] if how == "named" else [None, None]
    started = [
        threading.Thread(target=lambda i=i: results.update({i: work(i)}), name=names[i])
        for i in range(how == "with main", 2)
    ]
    for thread in started:
        thread.start()
    if how == "with main":
        results[0] = work(0)
    for thread in started:
        thread.join()
    return [results[0], results[1]]


@pytest.mark.parametrize("how", ["plain", "named", "pool", "with main", "foreign"])
@on_ranks(2, transports=["auto"])
def test_threads_that_share_a_group_are_right_or_loud(rank, how):
    rng, tensors = random.Random(rank), [zeros(world_mesh(), 16) for _ in range(2)]

    def work(index):
        errors = []
        for step in range(3):
            time.sleep(rng.random() / 200)
            try:
                assert values(tensors[index], 2 * step + index) == [2 * step + index]
            except ash.MismatchError as error:
                errors.append(str(error))
        return errors

    for _ in range(5):
        errors = [error for each in in_threads(work, how) for error in each]
        assert all("thread" in error for error in errors)
        ash.barrier()
        assert values(tensors[0], -1) == [-1]


@pytest.mark.parametrize("how", ["plain", "pool", "foreign"])
@on_ranks(2, transports=["auto"])
def test_a_thread_that_has_yet_to_make_its_first_call_counts_as_a_rival(rank, how):
    tensor, is_over = zeros(world_mesh(), 16), threading.Event()

    def work(index):
        if index != rank:
            return is_over.wait(20)
        try:
            time.sleep(0.05)
            with pytest.raises(ash.MismatchError, match="thread"):
                values(tensor, index)
        finally:
            is_over.set()
        return True

    assert in_threads(work, how) == [True, True]
    ash.barrier()


def list_stacks_while_threads_start_and_collections_give_up_the_gil(rank):
    def pause(phase, info):
        if (caller := sys._getframe().f_back) and "_current_frames" in caller.f_code.co_names:
            time.sleep(0.002)

    gc.set_threshold(1)
    gc.callbacks.append(pause)
    starter = threading.Thread(target=lambda: [in_threads(abs, "plain") for _ in range(40)])
    starter.start()
    while starter.is_alive():
        assert threading.get_ident() not in collector.other_stacks()


def test_looking_at_other_threads_does_not_deadlock_the_interpreter():
    with Job(1) as job:
        job.run(list_stacks_while_threads_start_and_collections_give_up_the_gil)


@pytest.mark.parametrize("how", ["plain", "pool", "with main"])
@on_ranks(2, transports=TRANSPORTS)
def test_threads_with_their_own_groups_work_independently(rank, how, tmp_path):
    mesh, groups, done = world_mesh(), [dist.new_group([0, 1]) for _ in range(2)], threading.Event()

    def work(index):
        if index == rank:  # so the ranks come to the two groups in opposite orders
            done.wait(0.2)
        for step in range(9):
            source = zeros(mesh, LENGTHS[step % 3]).fill_(2 * step + index)
            ash.transfer(source, into=(out := torch.zeros(source.shape)), group=groups[index])
            assert out.unique().tolist() == [2 * step + index]
        ash.save({"x": source}, tmp_path / str(index), group=groups[index])
        for _ in range(5):
            ash.async_save({"x": source}, tmp_path / str(index), group=groups[index])
        ash.barrier(groups[index])
        done.set()
        return ash.load(tmp_path / str(index), group=groups[index])["x"].unique().item()

    assert in_threads(work, how) == [16, 17]


def use_the_library_first_in_two_threads(rank):
    is_half_imported, is_done = threading.Event(), threading.Event()

    def find_spec(name, *_):
        if name == "anyshard.tensor.operators.views":
            is_half_imported.set()
            is_done.wait(0.5)

    sys.meta_path.insert(0, mock.Mock(["find_spec"], find_spec=find_spec))

    def work(index):
        assert not index or is_half_imported.wait(30)
        try:
            return values(zeros(ash.Mesh([0])), index)
        finally:
            is_done.set()

    assert in_threads(work, "pool") == [[0], [1]]


def test_two_threads_may_be_the_first_to_use_the_library():
    with Job(1, is_fresh=True) as job:
        job.run(use_the_library_first_in_two_threads)


@on_ranks(2, transports=["auto"])
def test_one_thread_at_a_time_may_be_any_thread(rank):
    z = zeros(world_mesh())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(time.sleep, [0.01] * 3))  # starts them all
        pool.submit(lambda: time.sleep(0.5))  # other work
        for step in range(10):
            assert pool.submit(values, z, step).result() == [step]
        assert (pool.submit(values, z, 1).result() if rank else values(z, 1)) == [1]


@on_ranks(3, transports=["auto"])
def test_two_threads_that_name_one_group_are_loud(rank):
    mesh = ash.Mesh([0, 1])

    def work(index):
        time.sleep(0.1 * (index != rank))
        with pytest.raises(ash.MismatchError, match="thread"):
            ash.transfer(zeros(mesh).fill_(index), into=torch.zeros(4), group=mesh)
        time.sleep(0.1)

    if rank < 2:
        in_threads(work, "plain")
    ash.barrier()


def overtake_a_thread(rank):
    mesh, is_over = ash.Mesh([0, 1]), threading.Event()

    def work():
        assert rank == 1 or is_over.wait(30)
        for step in range(1 + rank):  # rank 1's first call begins before the barrier, 0's after
            with pytest.raises(ash.AnyshardError, match=r"barrier\(\)"):
                move(step)

    def move(step):
        ash.transfer(zeros(mesh).fill_(step), into=(out := torch.zeros(4)), group=mesh)
        return out.unique().tolist()

    with pytest.raises(ash.MismatchError):  # so that the barrier has something to mend
        ash.transfer(torch.zeros(2), into=torch.zeros(3))
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work if rank < 2 else int)
        while rank == 1 and not current_job().group((0, 1))._state.history.number:
            time.sleep(0.01)
        ash.barrier()
        is_over.set()
        working.result()
        ash.barrier()
        assert rank == 2 or pool.submit(move, 7).result() == [7]


def test_a_barrier_does_not_forget_a_threads_call_that_it_made_fail():
    with Job(3) as job:
        job.run(overtake_a_thread)


@on_ranks(2, transports=["auto"])
def test_a_thread_may_end_before_its_background_call_begins(rank):
    z, out, group = zeros(world_mesh()).fill_(3), torch.zeros(4), dist.new_group([0, 1])
    if rank == 1:
        dist.barrier()
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(ash.transfer, z, into=out, group=group, async_op=True).result()
    if rank == 0:
        dist.barrier()
    work.wait()
    assert out.unique().tolist() == [3]


@on_ranks(2, transports=["auto"])
def test_threads_with_their_own_groups_subscribe_independently(rank):
    groups, done = [dist.new_group([0, 1]) for _ in range(2)], threading.Event()

    def work(index):
        if index == rank:
            done.wait(0.2)
        with ash.Subscriber(publishers[index].address, group=groups[index]) as sub:
            sub.pull(out := torch.zeros(4))
        done.set()
        return out.unique().item()

    with ash.Publisher("tcp://127.0.0.1:0") as first, ash.Publisher("tcp://127.0.0.1:0") as second:
        for index, publisher in enumerate(publishers := (first, second)):
            publisher.publish(zeros(world_mesh()).fill_(index + 1))
        assert in_threads(work, "plain") == [1, 2]


def use_groups_and_destroy_them(rank):
    x, counts = zeros(world_mesh()), []
    for _ in range(6):
        ash.transfer(x, into=torch.zeros(4), group=(group := dist.new_group([0, 1])))
        dist.destroy_process_group(group)
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] <= counts[1]


def test_a_destroyed_group_leaves_no_connections():
    with Job(2, "c10d") as job:
        job.run(use_groups_and_destroy_them)


def look_at_threads_that_end(rank):
    class Garbage:
        def __del__(self):
            may_end.set()
            time.sleep(0.002)

    def descend(depth):
        return descend(depth - 1) if depth else is_deep.set() or may_end.wait()

    seen = 0
    for threshold in range(5, 100):
        is_deep, may_end = threading.Event(), threading.Event()
        (thread := threading.Thread(target=descend, args=[100])).start()
        is_deep.wait()
        gc.collect(0)
        gc.set_threshold(threshold)
        garbage = Garbage()
        garbage.cycle, garbage = garbage, None
        seen += len(threads.on_its_own_group(threading.main_thread(), "", [thread]).others)
        may_end.set()
        thread.join()
    return seen


def test_a_collection_during_a_look_at_other_threads_does_no_harm():
    """Python 3.11 may collect within `f_back`, and then read a frame that has since returned."""
    with Job(1, backend=None) as job:
        assert job.run(look_at_threads_that_end)[0] > 50
