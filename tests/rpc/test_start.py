"""Starting RPC, secrets, and workers that die."""

import ctypes
import gc
import os
import re
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import rpc
from anyshard.net import byte_stream
from anyshard.rpc import worker
from anyshard.rpc.joining import fixed_group
from tests.support.jobs import DIED, Job, on_ranks
from tests.support.rpc_jobs import SECRET, echo, eventually, started

alive = weakref.WeakSet()
kept = []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def listening_hosts():
    """The addresses of this process's listening TCP sockets."""
    hosts = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            sock = socket.socket(fileno=fd)
        except OSError:
            continue
        if sock.family != socket.AF_UNIX and sock.getsockopt(
            socket.SOL_SOCKET, socket.SO_ACCEPTCONN
        ):
            hosts.add(sock.getsockname()[0])
        sock.detach()
    return hosts


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Two processes with no process group and no secret."""
    env = {"XDG_CONFIG_HOME": str(tmp_path_factory.mktemp("config")), "ANYSHARD_SECRET": ""}
    with Job(2, backend=None, env=env) as job:
        yield job


def meet_twice(rank, method):
    for _ in range(2):
        options = rpc.TensorPipeRpcBackendOptions(init_method=method, trusted_network=True)
        rpc.init_rpc(f"w{rank}", rpc.BackendType.TENSORPIPE, rank, 2, options)
        assert rpc.rpc_sync(1 - rank, echo, args=(rank,)) == rank
        assert listening_hosts() == {"127.0.0.1"}
        rpc.shutdown()


def test_one_machine_needs_no_set_up(bare, tmp_path):
    bare.run(meet_twice, f"tcp://localhost:{free_port()}")
    (tmp_path / "meet.rpc-address").write_text(f"tcp://127.0.0.1:{free_port()} stale .")
    bare.run(meet_twice, f"file://{tmp_path}/meet")
    assert not list(tmp_path.iterdir())


def share_a_port(rank, port, rpc_first):
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": 2}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        if rpc_first:
            rpc.init_rpc(f"w{rank}")
        store = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=rank == 0,
            multi_tenant=True,
            master_listen_fd=None if rank else socket.create_server(("127.0.0.1", port)).detach(),
        )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        if not rpc_first:
            rpc.init_rpc(f"w{rank}")
        assert rpc.rpc_sync(1 - rank, echo, args=(rank,)) == rank
        rpc.shutdown()
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.parametrize("rpc_first", [False, True])
def test_beside_a_process_group_on_the_same_port(bare, rpc_first):
    bare.run(share_a_port, free_port(), rpc_first)


def refuse(rank, method):
    def start(*place, **options):
        options = rpc.Options(**{"init_method": method, **options})
        rpc.init_rpc("w", None, *place, rpc_backend_options=options)

    for options in ({"init_method": "tcp://0.0.0.0:0"}, {"host": "0.0.0.0"}):
        with pytest.raises(ValueError, match="without a secret"):
            start(0, 1, **options)
    for place, words in [((), "needs rank"), ((-2,), "from 0"), ((2, 2), "rank must")]:
        with pytest.raises(ash.AnyshardError, match=words):
            start(*place)
    with pytest.raises(ash.PeerTimeoutError, match="ranks 1, 2 never joined"):
        start(0, 3, rpc_timeout=0.2)
    with pytest.raises(ash.PeerTimeoutError, match="rank 0 never"):
        start(1, 3, rpc_timeout=0.2)
    assert not listening_hosts()


def test_bad_starts_are_refused(bare, tmp_path):
    bare.run(refuse, f"file://{tmp_path}/meet", ranks=[0])


def come_with(rank, method, secrets, grace):
    fixed_group.REFUSAL_GRACE = grace
    for secret in secrets[rank]:
        try:
            options = rpc.Options(init_method=method, secret=secret)
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        except rpc.AuthenticationError as error:
            assert "same secret= or ANYSHARD_SECRET" in str(error)
        else:
            rpc.shutdown()
            return secret
    return None


def test_a_wrong_secret_gives_its_owner_an_error(bare):
    method = f"tcp://127.0.0.1:{free_port()}"
    assert bare.run(come_with, method, [["a"], ["wrong", "a"]], 15) == ["a", "a"]
    assert bare.run(come_with, method, [["wrong"], ["a"]], 0.1) == [None, None]


@on_ranks(2, transports=["auto"])
def test_every_worker_hears_of_a_bad_map_or_name(rank):
    for maps, words in [
        ({"w0": {"cpu": "cuda:99"}}, "w0 has no cuda:99"),
        ({"w0": {"xpu:99": "cpu"}}, "w1 has no xpu:99"),
        ({"nobody": {"cpu": "cpu"}}, "'nobody'"),
    ]:
        with (
            pytest.raises(ash.MismatchError, match=words),
            started(rank, device_maps=maps if rank else {}),
        ):
            pass
    with pytest.raises(ash.MismatchError, match="2 workers have the name 'same'"):
        rpc.init_rpc("same", secret=SECRET)


@rpc.expose
class Thing:
    def __init__(self):
        alive.add(self)


@rpc.expose
def keep(ref):
    kept.append(ref)
    return rpc.RRef(0)


@rpc.expose
def count_alive():
    return len(alive)


@rpc.expose
def die():
    os.kill(os.getpid(), signal.SIGKILL)


def outlive(rank):
    rpc.init_rpc(f"w{rank}", secret=SECRET)
    if rank == 0:
        theirs = rpc.rpc_sync(2, keep, args=(rpc.remote(1, Thing),))
        gc.collect()
        eventually(lambda: rpc.rpc_sync(1, count_alive) == 1)
        for wait in (
            rpc.rpc_async(2, die, timeout=0).wait,
            theirs.to_here,
            lambda: rpc.rpc_async(2, echo, args=(torch.ones(1 << 20),)).wait(),
        ):
            with pytest.raises(ash.PeerError, match=r"w2 \(rank 2\) has gone"):
                wait()
        eventually(lambda: rpc.rpc_sync(1, count_alive) == 0)
    with pytest.raises(ash.PeerError, match="w2") as caught:
        rpc.shutdown()
    return 2 in caught.value.ranks


def test_a_killed_worker_fails_its_calls_frees_its_rrefs_and_fails_shutdown():
    with Job(3) as job:
        assert job.run(outlive, may_die=True) == [True, True, DIED]


@rpc.expose
def hold_the_gil():
    ctypes.PyDLL(None).usleep(1_000_000)


def cut_transfers_short(rank):
    rpc.init_rpc(f"w{rank}", rpc_backend_options=rpc.Options(secret=SECRET, trusted_network=True))
    large = torch.arange(byte_stream.RING_BYTES)
    if rank == 0:
        rpc.rpc_sync(1, echo, args=(large,))
        busy = rpc.rpc_async(1, hold_the_gil)
        time.sleep(0.3)
        with pytest.raises(ash.PeerTimeoutError, match="w1"):
            rpc.rpc_sync(1, echo, args=(large,), timeout=0.01)
        busy.wait()
        assert torch.equal(rpc.rpc_sync(1, echo, args=(large,)), large)
        with pytest.raises(ash.PeerError, match="w1"):
            rpc.rpc_sync(1, die_in_the_reply)
    with pytest.raises(ash.PeerError, match="w1"):
        rpc.shutdown()
    return True


@rpc.expose
def die_in_the_reply():
    stream = worker.running().members.connections[0]._stream_out
    write = stream.write

    def half(buffers, deadline):
        write([buffers[0][: byte_stream.DIRECT_BYTES // 2]], deadline)
        os.kill(os.getpid(), signal.SIGKILL)

    stream.write = half
    return torch.ones(1 << 22)


@pytest.mark.parametrize("transport", ["auto", "c10d"])
def test_a_transfer_that_is_cut_short_gives_an_error_and_no_tensor(transport):
    with Job(2, transport) as job:
        assert job.run(cut_transfers_short, may_die=True) == [True, DIED]


@pytest.mark.integration
def test_the_parameter_server_example_learns(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "parameter_server.py"
    launch = "--nproc-per-node 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launch += " --local-addr 127.0.0.1"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch.split(), script, "--steps", "40"],
        env={**os.environ, "XDG_CONFIG_HOME": str(tmp_path), "ANYSHARD_SECRET": ""},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert last < first / 4 and "matches one process" in done.stdout
