"""Workers that come and go, collectives, and what else libraries that are built on RPC use."""

import ctypes
import fcntl
import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import rpc
from anyshard.net import secure_channel
from anyshard.net.rendezvous import Rendezvous
from anyshard.rpc import worker
from anyshard.rpc.connection import Connection
from anyshard.rpc.joining import dynamic_group, membership
from tests.support.jobs import Job, on_ranks
from tests.support.rpc_jobs import SECRET, echo, eventually, on_caller, started
from tests.support.sync_jobs import together

kept = {}


@pytest.fixture(params=["file", "tcp"])
def method(request, tmp_path, address):
    return address if request.param == "tcp" else f"file://{tmp_path}/meet"


def join(_, method, rank, name=None, **options):
    options = rpc.Options(**{"init_method": method, "secret": SECRET, **options})
    rpc.init_rpc(name or f"w{rank}", rank=rank, rpc_backend_options=options)


def leave(_):
    rpc.shutdown()


def sees(_, *names):
    eventually(lambda: [each.name for each in rpc.get_worker_infos()] == list(names))
    for name in names:
        assert rpc.rpc_sync(name, echo, (torch.ones(1 << 14),)).all()


@rpc.expose
def keep(ref):
    kept["ref"] = ref


def share_a_value(_, owner, to):
    kept["ref"] = rpc.remote(owner, echo, (owner,))
    rpc.rpc_sync(to, keep, (kept["ref"],))


def pass_on(_, to):
    rpc.rpc_sync(to, keep, (kept["ref"],))


def fails(_, function, *args, **kwargs):
    with pytest.raises(ash.AnyshardError) as caught:
        function(_, *args, **kwargs)
    return str(caught.value)


def fetch(_):
    return kept["ref"].to_here()


def call(_, to):
    return rpc.rpc_sync(to, echo, (1,))


def test_workers_join_leave_die_and_rejoin(method):
    with Job(1, backend=None) as a, Job(1, backend=None) as b, Job(1, backend=None) as c:
        a.run(join, method, 0)
        assert "there is no worker 'w1'" in a.run(fails, call, "w1")[0]
        b.run(join, method, 1)
        c.run(join, method, 7)
        assert a.run(call, "w7") == [1]
        a.run(share_a_value, "w1", "w7")
        assert c.run(fetch) == ["w1"]
        b.run(leave)
        a.run(sees, "w0", "w7")
        assert "w1 (rank 1) has gone" in a.run(fails, call, "w1")[0]
        b.run(join, method, 1)
        a.run(pass_on, "w1")
        for job in (a, b, c):  # the value went with the worker that had that name before
            job.run(sees, "w0", "w1", "w7")
            assert "has gone" in job.run(fails, fetch)[0]
        a.processes[0].kill()
        b.run(sees, "w1", "w7")
        with Job(1, backend=None) as successor, Job(1, backend=None) as late:
            successor.run(join, method, 0)
            late.run(join, method, 2)
            for job in (successor, late, b, c):
                job.run(sees, "w0", "w1", "w2", "w7")


@rpc.expose
def read(ref):
    return ref.to_here()


def come_and_go(rank, method):
    """Each hands its RRefs round as soon as it has joined."""
    files, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
    for _ in range(3):
        join(rank, method, rank, dynamic=True)
        for each in rpc.get_worker_infos():
            assert rpc.rpc_sync(each, read, (rpc.RRef(rank),)) == rank
        dist.barrier()
        assert rpc.all_gather(rank) == {f"w{each}": each for each in range(4)}
        dist.barrier()
        rpc.shutdown()
        dist.barrier()
    eventually(lambda: threading.active_count() <= threads)
    assert len(os.listdir("/proc/self/fd")) <= files + 2


@on_ranks(4, transports=["auto"])
def test_workers_that_join_at_once(rank, method):
    come_and_go(rank, method)


def start_fixed(_, method):
    rpc.init_rpc("w0", None, 0, 1, rpc.Options(init_method=method, secret=SECRET))


def start_late(_, method):
    rpc.init_rpc("w1", None, 1, 2, rpc.Options(init_method=method, secret=SECRET, rpc_timeout=1))


def be_slow_to_give_up(_):
    """So that a refused worker first hears of the connections that it has closed."""
    connect = membership.Membership._connect_to

    def connect_and_linger(*args):
        try:
            return connect(*args)
        finally:
            time.sleep(0.1)

    membership.Membership._connect_to = connect_and_linger


def test_a_worker_that_does_not_fit_is_refused_and_harms_nobody(tmp_path):
    method = f"file://{tmp_path}/meet"
    with Job(1, backend=None) as a, Job(1, backend=None) as b, Job(1, backend=None) as c:
        a.run(start_fixed, method)
        assert "a fixed group of 1" in b.run(fails, join, method, 1)[0]
        assert "a group of 1 workers has started" in b.run(fails, start_late, method)[0]
        a.run(leave)
        a.run(join, method, 0)
        b.run(join, method, 1)
        c.run(be_slow_to_give_up)
        for arguments, options, words in [
            ((2, "w1"), {}, "has the name 'w1'"),
            ((0, "other"), {}, "has the rank 0"),
            ((2,), {"secret": "another"}, "secret"),
            ((2,), {"device_maps": {"w1": {"cpu": "cuda:99"}}}, "has no cuda:99"),
        ]:
            assert words in c.run(fails, join, method, *arguments, **options)[0]
        c.run(join, method, 2)
        a.run(sees, "w0", "w1", "w2")


@rpc.expose
def slowly_call_back(to):
    time.sleep(0.3)
    return rpc.rpc_sync(to, echo, (5,))


def leave_with_a_call_under_way(_):
    future = rpc.rpc_async("w0", slowly_call_back, ("w1",))
    rpc.shutdown()
    return future.wait(), rpc.is_initialized()


def test_a_worker_that_leaves_finishes_its_calls(tmp_path):
    with Job(1, backend=None) as a, Job(1, backend=None) as b:
        for rank, job in enumerate((a, b)):
            job.run(join, f"file://{tmp_path}/meet", rank)
        assert b.run(leave_with_a_call_under_way) == [(5, False)]


@rpc.expose
@rpc.functions.async_execution
def answer_later():
    threading.Timer(0.3, (future := torch.futures.Future()).set_result, ["late"]).start()
    kept["is_asked"] = True
    return future


def leave_once_asked(_):
    eventually(lambda: kept.get("is_asked"))
    rpc.shutdown()


def ask(_):
    return rpc.rpc_sync("w0", answer_later)


def gather(_, value, timeout=20):
    return rpc.all_gather(value, timeout=timeout)


def test_gathers_that_a_departure_has_put_out_of_step_and_a_leavers_last_answer(tmp_path):
    with Job(1, backend=None) as a, Job(1, backend=None) as b, Job(1, backend=None) as c:
        for rank, job in enumerate((a, b, c)):
            job.run(join, f"file://{tmp_path}/meet", rank)
        assert "timed out" in a.run(fails, gather, "step 1", 0.1)[0]
        c.run(leave)
        for job in (a, b):
            job.run(sees, "w0", "w1")
        for (text,) in together((a, fails, gather, "step 2"), (b, fails, gather, "step 1")):
            assert "not the same call" in text
        assert together((a, gather, 0), (b, gather, 1))[0] == [{"w0": 0, "w1": 1}]
        assert together((a, leave_once_asked), (b, ask))[1] == ["late"]


def shorten_silence(_):
    secure_channel.SILENCE = membership.SILENCE = dynamic_group.SILENCE = 2.0


@rpc.expose
def hold_the_gil():
    ctypes.PyDLL(None).sleep(6)


def keep_busy(_, name):
    kept["future"] = rpc.rpc_async(name, hold_the_gil)


@pytest.mark.integration
def test_a_frozen_worker_stays_out_and_a_busy_one_stays_in(method):
    with ExitStack() as stack:
        a, b, c, d = jobs = [stack.enter_context(Job(1, backend=None)) for _ in range(4)]
        for rank, job in enumerate(jobs):
            job.run(shorten_silence)
            if job is not d:
                job.run(join, method, rank)
        os.kill(b.processes[0].pid, signal.SIGSTOP)
        a.run(sees, "w0", "w2")
        c.run(sees, "w0", "w2")
        os.kill(b.processes[0].pid, signal.SIGCONT)
        a.run(keep_busy, "w2")
        d.run(join, method, 3)
        b.run(sees, "w1")
        for job in (a, c, d):
            job.run(sees, "w0", "w2", "w3")
        b.run(leave)
        if method.startswith("tcp"):
            os.kill(a.processes[0].pid, signal.SIGSTOP)
            assert "does not answer" in b.run(fails, join, method, 1, rpc_timeout=1)[0]


@on_ranks(3, transports=["auto"])
def test_all_gather_and_barrier(rank):
    with started(rank, num_worker_threads=1, _transports=["uv"], _channels=["basic"]):
        assert rpc.api._is_current_rpc_agent_set() and rpc.is_initialized()
        infos = rpc.api._get_current_rpc_agent().get_worker_infos()
        assert infos == rpc.get_worker_infos() == [rpc.WorkerInfo(f"w{i}", i) for i in range(3)]
        for step in range(3):
            if rank:
                assert rpc.api._all_gather(-rank, {"w2", "w1"}) == {"w1": -1, "w2": -2}
            found = rpc.all_gather(torch.tensor(rank + step))
            assert {name: int(each) for name, each in found.items()} == {
                f"w{each}": each + step for each in range(3)
            }
        if rank == 2:
            dist.barrier()
        with pytest.raises(ash.PeerTimeoutError, match=r"waiting for (w0, |w1, )?w2"):
            rpc.barrier(timeout=0.2)
        if rank != 2:
            dist.barrier()
        assert rpc.all_gather(rank) == {"w0": 0, "w1": 1, "w2": 2}
        with pytest.raises(ValueError, match="must include this worker"):
            rpc.api._barrier([f"w{(rank + 1) % 3}"])


def meet_one_who_dies(rank):
    with pytest.raises(ash.PeerError), started(rank):
        if rank == 2:
            time.sleep(0.2)
            os._exit(1)
        with pytest.raises(ash.PeerError, match=r"w2 \(rank 2\) has gone"):
            rpc.barrier()


def test_a_barrier_raises_when_a_worker_dies():
    with Job(3) as job:
        job.run(meet_one_who_dies, may_die=True)


@on_ranks(3, transports=["auto"])
def test_a_call_that_arrives_between_a_workers_shutdown_notes(rank):
    tell = Connection.tell

    def telling(connection, note):
        tell(connection, note)
        if type(note).__name__ == "Idle" and connection.rank == 1 and not kept.get("once"):
            kept["once"], worker.running().calls = True, worker.running().calls + 1

    kept.clear()
    with mock.patch.object(Connection, "tell", telling if rank == 0 else tell), started(rank):
        pass


@contextmanager
def logged():
    logging.getLogger("anyshard.rpc").addHandler(handler := BufferingHandler(100))
    try:
        yield lambda: [record.getMessage() for record in handler.buffer]
    finally:
        logging.getLogger("anyshard.rpc").removeHandler(handler)


@rpc.expose
def fail(kind, *args):
    raise {"key": KeyError, "value": ValueError, "file": OSError, "plain": Exception}[kind](*args)


@rpc.expose
def errors_logged_by(function, *args):
    with logged() as messages:
        rpc.rpc_sync(0, function, args)
        return messages()


@rpc.expose
def fail_in_every_way():
    with logged() as messages:
        rpc.rpc_async(1, fail, ("key", "forgotten"))
        rpc.remote(1, fail, ("key", "unused"))
        rpc.remote(1, echo, (1,)).rpc_async().misspelt()
        rpc.rpc_async(1, echo, (1,)).then(lambda _: 1 / 0)
        for wait in (
            lambda: rpc.rpc_sync(1, fail, ("key", "seen at once")),
            rpc.rpc_async(1, fail, ("key", "seen later")).wait,
            rpc.remote(1, fail, ("key", "seen later")).to_here,
        ):
            with pytest.raises(KeyError):
                wait()
        del wait
        eventually(lambda: gc.collect() < 0 or len(messages()) >= 4)
        text = "".join(messages())
    assert all(word in text for word in ("forgotten", "unused", "misspelt", "ZeroDivisionError"))
    assert "in fail" in text and "seen" not in text


@on_ranks(2, transports=["auto"])
def test_errors_that_nobody_waits_for_are_logged(rank):
    with logged() as messages, started(rank):
        if rank == 0:
            on_callee = "".join(rpc.rpc_sync(1, errors_logged_by, (fail_in_every_way,)))
            assert all(word in on_callee for word in ("forgotten", "unused", "misspelt", "in fail"))
            assert "seen at once" not in on_callee
            kept["future"] = rpc.rpc_async(1, fail, ("key", "kept to the end"))
    assert "kept to the end" in messages()[-1]


@on_caller(2)
def test_errors_are_runtime_errors_where_pytorchs_are():
    for args, kind in [(("key", 3), KeyError), (("file", 2, "gone", "a.txt"), FileNotFoundError)]:
        with pytest.raises(RuntimeError) as caught:
            rpc.rpc_sync(1, fail, args)
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert isinstance(error, kind) and isinstance(error, RuntimeError)
            assert error.args == args[1:3] and "in fail" in error.remote_traceback
    assert caught.value.filename == "a.txt"
    with pytest.raises(ValueError) as caught:
        rpc.rpc_sync(1, fail, ("value",))
    assert type(caught.value) is ValueError
    for attempt, kind in [
        (lambda: rpc.rpc_sync(1, fail, ("plain",)), Exception),
        (lambda: rpc.rpc_async(1, fail, ("value",)).then(lambda f: f.wait()).wait(), ValueError),
        (lambda: rpc.rpc_sync(1, echo, (torch.ones(1, device="meta"),)), ValueError),
        (lambda: rpc.rpc_sync(1, echo, (torch.futures.Future(),)), TypeError),
        (lambda: rpc.rpc_async(1, echo, (1,)).then(lambda _: np.ones(1).sum(3)).wait(), IndexError),
        (lambda: pickle.dumps(rpc.RRef(1)), TypeError),
    ]:
        with pytest.raises(RuntimeError) as caught:
            attempt()
        assert isinstance(caught.value, kind) and str(caught.value)


@rpc.expose
def nap():
    time.sleep(0.05)


@on_caller(2)
def test_calls_appear_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rpc.rpc_sync(1, nap)
        rpc.rpc_async(1, nap).wait()
        rpc.remote(1, nap).to_here()
    spans = {event.name: event.time_range.elapsed_us() for event in profile.events()}
    for kind in ("sync", "async", "remote"):
        assert spans[f"rpc_{kind}#{__name__}.nap(w0 -> w1)"] > 40_000
    assert "rpc_sync#to_here(w0 -> w1)" in spans


def run_example(name, *words, **options):
    script = Path(__file__).parents[2] / "examples" / name
    done = subprocess.run(
        [sys.executable, *words, script, *options.get("flags", ())],
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.integration
def test_the_split_model_example_learns_as_one_process_does():
    launch = "--nproc-per-node 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    words = "-m", "torch.distributed.run", *launch.split(), "--local-addr", "127.0.0.1"
    assert "the same as in one process" in run_example("split_model.py", *words)


@pytest.mark.integration
def test_the_actors_example(address):
    output = run_example("actors.py", flags=["--address", address])
    assert "the best arm" in output and output.count("has joined") == 4


def test_a_list_of_workers_that_stays_locked_is_a_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "0.2")
    rendezvous = Rendezvous(f"file://{tmp_path}/group", 0, True, time.monotonic())
    with open(tmp_path / "group.rpc-workers", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(ash.PeerTimeoutError, match=r"another process keeps .* locked"):
            rendezvous.change_list(lambda old: old)
