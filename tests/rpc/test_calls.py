"""Calls, RRefs and device maps between real workers."""

import asyncio
import functools
import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import rpc
from anyshard.net import byte_stream
from anyshard.rpc import wire, worker
from anyshard.rpc.device_maps import as_device, real_devices
from tests.support.jobs import on_ranks
from tests.support.rpc_jobs import echo, eventually, on_caller, started
from tests.support.rpc_values import TABLE
from tests.support.tensors import slow_one

gates = {}
alive = weakref.WeakSet()
kept = []


@rpc.expose
def add(x, y=1):
    return x + y


@rpc.expose
def fail(key):
    return {}[key]


@rpc.expose
def wait_at(name):
    return gates.setdefault(name, threading.Event()).wait(20)


@rpc.expose
def open_gate(name):
    gates.setdefault(name, threading.Event()).set()


@rpc.expose
class Counter:
    def __init__(self, start=0, gate=None):
        alive.add(self)
        self.count = start
        if gate:
            wait_at(gate)

    def add(self, amount):
        self.count += amount
        return self.count

    def fork(self):
        return Counter(self.count)

    def _reset(self): ...


@rpc.expose
def count_alive():
    return len(alive)


@rpc.expose
def keep(*refs):
    kept[:] = refs


@rpc.expose
def use_kept():
    return kept[0].rpc_sync().add(1)


def hidden(): ...


@on_caller(2)
def test_calls():
    assert rpc.get_worker_info() == rpc.WorkerInfo("w0", 0) and rpc.get_rpc_timeout() == 60
    for to in ("w1", 1, rpc.get_worker_info("w1"), "w0"):
        assert rpc.rpc_sync(to, add, args=(torch.ones(2),), kwargs={"y": 2}).tolist() == [3, 3]
    assert rpc.rpc_sync(1, functools.partial(add, y=5), args=(1,)) == 6
    assert rpc.rpc_sync(1, echo, args=(add,)) is add
    futures = [rpc.rpc_async(1, add, args=(n,)).then(lambda f: 2 * f.wait()) for n in range(50)]
    assert torch.futures.wait_all(futures) == list(range(2, 102, 2))

    async def together():
        return await asyncio.gather(*(rpc.rpc_async(1, add, args=(n,)) for n in range(3)))

    assert asyncio.run(together()) == [1, 2, 3]


@on_caller(2)
def test_errors_leave_everything_usable():
    for call in (
        lambda: rpc.rpc_sync(1, fail, args=("k",)),
        rpc.rpc_async(1, fail, args=("k",)).then(lambda future: future.wait()).wait,
        rpc.remote(1, fail, args=("k",)).to_here,
        rpc.remote(0, fail, args=("k",)).local_value,
        lambda: rpc.remote(1, fail, args=("k",)).rpc_sync().anything(),
    ):
        with pytest.raises(KeyError, match=r"(?s)Raised on w.*in fail"):
            call()
    for arguments, kind, words in [
        ((1, hidden), rpc.NotExposedError, "@rpc.expose"),
        ((1, os.getcwd), rpc.NotExposedError, "w1 has not exposed posix.getcwd"),
        ((1, lambda: 0), TypeError, "no name"),
        ((1, Counter), TypeError, "Counter can't be sent"),
        ((1, echo, torch.ones(1)), TypeError, "must be a tuple"),
        (("w9", echo), ValueError, "w0, w1"),
        ((1, echo, (1,), None, -5), ValueError, "timeout"),
        ((1, echo, (torch.ones(1, device="meta"),)), ValueError, "w1.*meta.*set_device_map"),
    ]:
        with pytest.raises(kind, match=words):
            rpc.rpc_sync(*arguments)
    with pytest.raises(RuntimeError, match="already"):
        rpc.init_rpc("again")
    assert rpc.rpc_sync(1, add, args=(1,)) == 2


@on_caller(2, rpc_timeout=30)
def test_timeouts_and_ctrl_c():
    slow = (1, wait_at, ("timeouts",))
    for wait in (
        lambda: rpc.rpc_sync(*slow, timeout=0.05),
        rpc.rpc_async(*slow, timeout=0.05).wait,
        rpc.remote(*slow, timeout=0.05).to_here,
        lambda: rpc.remote(*slow).to_here(timeout=0.05),
    ):
        with pytest.raises(ash.PeerTimeoutError, match="w1"):
            wait()
    future = rpc.rpc_async(*slow, timeout=0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wait in (future.wait, lambda: rpc.rpc_sync(*slow)):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait()
    assert not future.done()
    rpc.rpc_sync(1, open_gate, ("timeouts",))
    assert future.wait() is True


@rpc.expose
def bounce(depth):
    if depth == 0:
        return 0
    call = (1 - rpc.get_worker_info().id, bounce, (depth - 1,))
    if depth % 3 == 0:
        return 1 + rpc.remote(*call).to_here()
    if depth % 3 == 1:
        return 1 + torch.futures.wait_all([rpc.rpc_async(*call)])[0]
    return (
        1 + rpc.rpc_async(*call).then(lambda future: rpc.rpc_sync(0, echo, [future.wait()])).wait()
    )


@on_caller(2, num_worker_threads=1)
def test_calls_that_call_back_do_not_starve_one_thread():
    futures = [rpc.rpc_async(1, bounce, args=(depth,)) for depth in (200, 100, 7)]
    assert torch.futures.wait_all(futures) == [200, 100, 7]
    counter = rpc.remote(1, Counter)
    in_order = [counter.rpc_async().add(1) for _ in range(20)]
    assert torch.futures.wait_all(in_order) == list(range(1, 21))


batch = []


@rpc.expose
@rpc.functions.async_execution
def in_batches(value):
    batch.append(future := torch.futures.Future())
    if value == "go":
        for each in batch[:-1]:
            each.set_result(len(batch))
        batch.pop().set_exception(KeyError("last"))
        batch.clear()
    return value if value == "no future" else future


@on_caller(2, num_worker_threads=1)
def test_async_execution_holds_no_thread():
    futures = [rpc.rpc_async(1, in_batches, args=(n,)) for n in range(5)]
    ref = rpc.remote(1, in_batches, args=(5,))
    with pytest.raises(KeyError, match="last"):
        rpc.rpc_sync(1, in_batches, args=("go",))
    assert [*torch.futures.wait_all(futures), ref.to_here()] == [7] * 6
    with pytest.raises(TypeError, match="must return a"):
        rpc.rpc_sync(1, in_batches, args=("no future",))


@on_caller(3)
def test_rrefs_pass_between_workers_and_are_freed():
    ref = rpc.remote(1, Counter, args=(10, "born"))
    assert (ref.owner().name, ref.is_owner(), ref.confirmed_by_owner()) == ("w1", False, False)
    rpc.rpc_sync(2, keep, args=(ref,))
    rpc.rpc_sync(1, open_gate, ("born",))
    assert ref.rpc_async().add(amount=1).wait() == 11 and rpc.rpc_sync(1, echo, (ref,)) == ref
    assert ref.remote().fork().rpc_sync().add(5) == 16
    with pytest.raises(rpc.NotExposedError, match="_reset"):
        ref.rpc_sync()._reset()
    with pytest.raises(RuntimeError, match="to_here"):
        ref.local_value()
    del ref
    gc.collect()
    eventually(lambda: rpc.rpc_sync(1, count_alive) == 1)
    assert rpc.rpc_sync(2, use_kept) == 12

    own = rpc.RRef(value := Counter(20))
    assert own.local_value() is value and rpc.rpc_sync(1, echo, (own,)).to_here() is value
    rpc.rpc_sync(2, keep, args=(own,))
    del own, value
    assert rpc.rpc_sync(2, use_kept) == 21
    rpc.rpc_sync(2, keep)
    eventually(lambda: not alive and rpc.rpc_sync(1, count_alive) == 0)


@rpc.expose
def relay(ref, route):
    if not route:
        return ref.rpc_sync().add(1)
    return rpc.rpc_async(route[0], relay, args=(ref, route[1:])).wait()


@rpc.expose
def leftovers():
    agent = worker.running()
    rrefs = agent.rrefs
    return len(alive) + len(agent._pending) + len(rrefs._pins) + sum(map(len, rrefs._held.values()))


@on_caller(3)
def test_rrefs_dropped_as_soon_as_they_are_sent_from_many_threads():
    def work(seed):
        random = np.random.default_rng(seed)
        for _ in range(25):
            owner, first, *route = random.integers(3, size=random.integers(2, 6)).tolist()
            future = rpc.rpc_async(first, relay, args=(rpc.remote(owner, Counter, (seed,)), route))
            assert future.wait() == seed + 1

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    eventually(lambda: [leftovers(), *(rpc.rpc_sync(n, leftovers) for n in (1, 2))] == [0, 0, 0])


@on_ranks(2)
@pytest.mark.parametrize("trusted", [False, True])
def test_large_tensors_on_every_path(rank, trusted):
    def work(count):
        x = torch.arange(count, dtype=torch.int32)
        future = rpc.rpc_async(1 - rank, echo, args=([x, x[::2], x[:0], x.numpy()[:9]],))
        x.zero_()  # the call has taken its copy
        whole, half, empty, array = future.wait()
        assert torch.equal(whole, torch.arange(count, dtype=torch.int32)) and not len(empty)
        assert torch.equal(half, whole[::2]) and array.tolist() == list(range(9))

    with started(rank, trusted_network=trusted), ThreadPoolExecutor(3) as threads:
        list(threads.map(work, [9001, 300_007] * 6 + [byte_stream.RING_BYTES // 3, 10]))
        own = torch.arange(byte_stream.RING_BYTES // 4)
        assert torch.equal(rpc.rpc_sync(rank, echo, args=(own,)), own)
        stream = type(worker.running().members.connections[1 - rank]._stream_in).__name__
    is_shared = os.environ["ANYSHARD_TRANSPORT"] == "auto"
    assert stream == (
        "_SharedRing" if is_shared else "ByteStream" if trusted else "_EncryptedStream"
    )


@on_caller(2, max_message_bytes=1 << 20)
def test_a_message_over_the_limit_is_refused_in_either_direction():
    for args in [(torch.ones(1 << 18),), (torch.ones(1024, 1), torch.ones(1024))]:
        with pytest.raises(ValueError, match="max_message_bytes"):
            rpc.rpc_sync(1, add, args=args)
    assert rpc.rpc_sync(1, add, args=(1,)) == 2


@on_caller(1, max_queued_calls=3, num_worker_threads=1)
def test_a_full_queue_refuses_only_the_newest_calls():
    futures = [rpc.rpc_async(0, wait_at, args=("queue",))]
    eventually(lambda: "queue" in gates)
    futures += [rpc.rpc_async(0, wait_at, args=("queue",)) for _ in range(4)]
    for wait in (futures[-1].wait, rpc.remote(0, Counter).to_here):
        with pytest.raises(ash.PeerError, match="queue is full"):
            wait()
    open_gate("queue")
    assert all(torch.futures.wait_all(futures[:4]))


@rpc.expose
def chain(hops):
    time.sleep(0.01)
    kept.append(hops)
    if hops:
        rpc.rpc_async((rpc.get_worker_info().id + 1) % 3, chain, args=(hops - 1,))


@on_ranks(3, transports=["auto"])
def test_shutdown_serves_until_the_last_call_is_done(rank):
    kept.clear()
    dist.barrier()
    threads, files = threading.active_count(), len(os.listdir("/proc/self/fd"))
    with started(rank):
        ref = rpc.RRef(1)
        if rank == 0:
            time.sleep(0.1)
            rpc.rpc_async(0, chain, args=(11,))
    assert kept == list(range(11 - rank, -1, -3))
    eventually(lambda: threading.active_count() <= threads)
    assert len(os.listdir("/proc/self/fd")) <= files
    with pytest.raises(RuntimeError, match="init_rpc"):
        rpc.rpc_sync(0, echo, args=(1,))
    with started(rank), pytest.raises(RuntimeError, match="before the last shutdown"):
        rpc.rpc_sync(0, echo, args=(ref,))


BAD_MESSAGES = [
    b"",
    b"\x02\0\0\0\xc1\xc1",
    wire.pack(wire.Request(0, 0, name := f"{echo.__module__}:echo", False, wire.Payload([7], []))),
    wire.pack(
        wire.Request(0, 0, name, False, wire.Payload(0, [wire.WireTensor("int8", (9,), "cpu")]))
    ),
    wire.pack(wire.Hold(9, [])),
]


@on_ranks(3, transports=["auto"])
@pytest.mark.parametrize("case", range(len(BAD_MESSAGES)))
def test_a_malformed_message_drops_its_sender_and_harms_no_other_call(rank, case):
    with pytest.raises(ash.PeerError), started(rank):
        if rank == 0:
            future = rpc.rpc_async(1, wait_at, args=(f"malformed {case}",))
        if rank == 2:
            (connection := worker.running().members.connections[1]).peer.send(BAD_MESSAGES[case])
            eventually(lambda: connection.peer.gone)
        dist.barrier()
        if rank == 0:
            rpc.rpc_sync(1, open_gate, args=(f"malformed {case}",))
            assert future.wait() is True
        dist.barrier()
        rpc.rpc_sync(2 if rank == 1 else 1, echo, args=(0,))
        eventually(lambda: worker.running().members.departed)


@rpc.expose
def add_where_they_are(x, y):
    return str(x.device), str(y.device), x + y.to(x.device)


def check_row(rank, entries, start, arrive, summed, back):
    with started(rank, device_maps={"w1": entries} if rank == 0 else {}):
        if rank == 0:
            for count in (2, 1 << 20):
                x, y = (torch.arange(count, device=as_device(each)) for each in start)
                for *arrived, total in (
                    rpc.rpc_sync(1, add_where_they_are, args=(x, y)),
                    rpc.rpc_async(1, add_where_they_are, args=(x, y)).wait(),
                    rpc.remote(1, add_where_they_are, args=(x, y)).to_here(),
                ):
                    assert arrived == [str(as_device(each)) for each in arrive]
                    assert total.device == as_device(back) and total.shape == x.shape
                    assert total.is_meta or torch.equal(total.cpu(), 2 * torch.arange(count))
        has_index = any(isinstance(each, int) for each in (arrive if rank else start))
        assert bool(worker.running().accelerators) == has_index


def rows():
    for row in TABLE:
        indices = [each for pair in row[0].items() for each in pair if isinstance(each, int)]
        marks = [pytest.mark.accelerator] if indices else []
        if indices and max(indices) >= max(len(real_devices()) - 2, 1):
            marks.append(pytest.mark.skip(reason="needs two accelerators"))
        yield pytest.param(row, marks=marks, id=str(row[0]))


@on_ranks(2, transports=["auto"])
@pytest.mark.parametrize("row", list(rows()))
def test_the_device_map_table(rank, row):
    check_row(rank, *row)


def late(value):
    """`value`, written on the current stream only after much other work."""
    result = torch.zeros(1 << 20, device=as_device(0))
    return result.add_(slow_one(result.device) * value)


@rpc.expose
def add_late(x):
    return x + late(1)


@rpc.expose
def fetch_sum(ref):
    return ref.to_here().sum().item()


@pytest.mark.accelerator
@on_caller(2, device_maps={"w0": {0: 0}, "w1": {0: 0}})
def test_transfers_follow_the_current_stream():
    with torch.Stream(as_device(0)):
        assert rpc.rpc_sync(1, add_late, args=(late(2),)).eq(3).all()
        future = rpc.rpc_async(1, add_late, args=(late(3),)).then(lambda f: add_late(f.wait()))
        assert future.wait().eq(5).all()
        assert rpc.rpc_sync(1, fetch_sum, args=(rpc.RRef(late(2)),)) == 2 << 20
        assert rpc.remote(0, add_late, args=(late(1),)).local_value().eq(2).all()


@rpc.expose
def late_in_a_module(value):
    module = torch.nn.Module()
    module.register_buffer("x", late(value))
    return {"modules": [module]}


@pytest.mark.accelerator
@pytest.mark.parametrize("source", ["RRef", "remote", "then"])
@on_caller(1, device_maps={"w0": {0: 0}})
def test_a_value_that_is_dropped_while_a_side_stream_reads_it_keeps_its_memory(source):
    if source == "RRef":
        fetch = rpc.RRef(late_in_a_module(2)).local_value
    elif source == "remote":
        fetch = rpc.remote(0, late_in_a_module, args=(2,)).local_value
    else:
        fetch = rpc.rpc_async(0, echo, args=(2,)).then(lambda f: late_in_a_module(f.wait())).wait
    with torch.Stream(as_device(0)) as side:
        x = fetch()["modules"][0].x
        total, freed = (slow_one(x.device) * x).sum(), weakref.ref(x)
    del x, fetch
    eventually(lambda: gc.collect() is not None and freed() is None)
    torch.zeros(1 << 20, device=as_device(0))  # it would get the same memory
    side.synchronize()
    assert total == 2 << 20


@rpc.expose
def make_on_accelerator():
    return torch.ones(1, device=as_device(0))


@pytest.mark.accelerator
@on_caller(2)
def test_an_unmapped_accelerator_tensor_is_refused():
    with pytest.raises(ValueError, match=rf"w1.*{as_device(0)}.*set_device_map"):
        rpc.rpc_sync(1, echo, args=(make_on_accelerator(),))
    with pytest.raises(ValueError, match=rf"reply from w1.*{as_device(0)}.*set_device_map"):
        rpc.rpc_sync(1, make_on_accelerator)
