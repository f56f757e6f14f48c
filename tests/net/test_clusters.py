"""Starting a job as clusters do: under srun and mpirun, on odd hosts, with a store that dies."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.net import addresses, stores
from anyshard.runtime import launchers
from anyshard.runtime.threads import in_thread
from tests.support import hosts
from tests.support.jobs import Job
from tests.support.tensors import ramp, sliced

LAUNCHERS = {
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    "Open MPI": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "MPICH": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
}


def master(host="127.0.0.1"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_ADDR": host, "MASTER_PORT": str(probe.getsockname()[1])}


def tasks(launcher, **others):
    """Two tasks, each the fourth of its host."""

    def variables(rank):
        return dict(zip(LAUNCHERS[launcher], ("2", str(rank), "3"), strict=True)) | others

    return Job(2, backend=None, env=variables)


def plain_job(size, **variables):
    def environment(rank):
        return {"RANK": str(rank), "WORLD_SIZE": str(size), **variables}

    return Job(size, backend=None, env=environment)


def gather_over_the_job(rank):
    mesh = ash.init_device_mesh("cpu", (2,))
    assert torch.equal(sliced(ramp(512, 512), mesh, ash.Shard(0)).full_tensor(), ramp(512, 512))
    dist.all_reduce(total := torch.ones(1), group=ash.DeviceMesh("cpu", [1, 0]).get_group())
    assert total == 2
    return dist.get_rank(), launchers.local_rank(rank)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_tasks_of_a_launcher_join_one_job(launcher):
    with tasks(launcher, **master()) as job:
        assert job.run(gather_over_the_job) == [(0, 3), (1, 3)]


def be_told_how(rank):
    with pytest.raises(ValueError, match=rf"task {rank} of 2.*MASTER_ADDR.*WORLD_SIZE=1"):
        ash.fully_shard(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_tasks_that_cannot_find_each_other_say_how(launcher):
    with tasks(launcher) as job:
        job.run(be_told_how)


def size_of_the_job(rank):
    ash.init_device_mesh("cpu", (1,))
    return dist.get_world_size(), launchers.local_rank(0)


def test_tasks_may_be_jobs_of_their_own_and_a_batch_script_is_one():
    with tasks("srun", WORLD_SIZE="1", **master()) as job:
        assert job.run(size_of_the_job) == [(1, 3), (1, 3)]
    with Job(1, backend=None, env={"SLURM_NTASKS": "16", "SLURM_PROCID": "0"}) as job:
        assert job.run(size_of_the_job) == [(1, 0)]


def lose_the_store(rank, how):
    ash.init_device_mesh("cpu", (3,))
    if rank == 0:
        time.sleep(0.2)
        os.kill(os.getpid(), how)
    time.sleep(0.6)
    os.environ["ANYSHARD_TIMEOUT"] = "3"
    with pytest.raises(ash.PeerError, match=r"store.*was lost"):
        ash.DeviceMesh("cpu", [1, 2])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_mesh_is_an_error_once_the_store_has_gone(how):
    with plain_job(3, **master()) as job:
        job.start(lose_the_store, how)
        job.finish(ranks=[1, 2], timeout=30)


def test_a_store_that_was_only_slow_is_used_again(monkeypatch):
    store, may_answer = stores.JobStore(dist.HashStore()), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(stores, "in_time", lambda request, _: in_thread(request, "store"))
        for request in (may_answer.wait, int):
            with pytest.raises(ash.PeerError, match="was lost"):
                store.ask(request)
    may_answer.set()
    time.sleep(0.2)
    assert store.ask(int) == 0


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("", "ib0"), ("eth", "eth10"), ("=eth1", "eth1"), ("^lo,docker,eth1", "ib0"), ("lo", "lo")],
)
def test_a_host_whose_name_is_loopback_takes_nccls_interface(rule, expected, monkeypatch):
    found = {name: name for name in ("lo", "docker0", "eth10", "eth1", "ib0")}
    monkeypatch.setattr(addresses, "_interfaces", lambda: found)
    monkeypatch.setattr(addresses, "host_towards", lambda _: "127.0.0.1")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", rule)
    assert addresses.job_host("first") == expected
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")
    assert addresses.job_host("localhost") == addresses.job_host("127.0.0.1") == "127.0.0.1"


def run_on_a_debian_host(rank, names, folder, arguments, **variables):
    """Runs Python on a host whose own name is 127.0.1.1, and which can find the first."""
    own, lines = ("first", "second")[rank], f"127.0.0.1 localhost\n127.0.1.1 host{rank}\n"
    (table := folder / own).write_text(lines + f"{hosts.ADDRESSES[0]} host0\n" * rank)
    setup = f'hostname host{rank} && mount --bind "{table}" /etc/hosts && exec "$@"'
    command = ["ip", "netns", "exec", names[rank], "unshare", "--uts", "--mount"]
    env = {name: value for name, value in os.environ.items() if not name.endswith("_IFNAME")}
    ended = subprocess.run(
        [*command, "sh", "-c", setup, "sh", sys.executable, *arguments],
        env=env | variables,
        capture_output=True,
        text=True,
    )
    return ended.returncode, ended.stdout, ended.stderr


def gather_and_linger(rank):
    gather_over_the_job(rank)
    time.sleep(0.3)  # Gloo's thread needs the GIL to free its last tensors, and aborts at exit


@contextmanager
def debian_hosts():
    with hosts.two_hosts() as names, plain_job(2, **master("host0")) as job:
        yield names, job


@pytest.mark.integration
def test_hosts_whose_names_are_loopback_connect(tmp_path):
    script = f"import os, {__name__} as test; test.gather_and_linger(int(os.environ['RANK']))"
    with debian_hosts() as (names, job):
        for code, _, errors in job.run(run_on_a_debian_host, names, tmp_path, ["-c", script]):
            assert code == 0, errors


@pytest.mark.integration
def test_a_loopback_address_between_hosts_is_explained(tmp_path):
    doctor = ["-m", "anyshard", "doctor", "--json"]
    script = ["-c", "import anyshard as ash; ash.init_device_mesh('cpu', (2,)); ash.barrier()"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_GLOO_LAZY_INIT": "1"}
    with debian_hosts() as (names, job):
        (code, output, _), _ = job.run(run_on_a_debian_host, names, tmp_path, doctor, **variables)
        assert code == 1 and "published a loopback address" in json.loads(output)["problems"][0]
        for code, _, errors in job.run(run_on_a_debian_host, names, tmp_path, script, **variables):
            assert code == 1 and "Set GLOO_SOCKET_IFNAME" in errors


def sync_by_name(rank):
    if rank == 0:
        with ash.Publisher("tcp://host0:5600", secret="test") as publisher:
            return publisher.publish({"w": ramp(512, 512)}, wait_for=1, timeout=40)
    with ash.Subscriber("tcp://host0:5600", secret="test") as subscriber:
        subscriber.pull(into := {"w": torch.zeros(512, 512)}, timeout=40)
    assert torch.equal(into["w"], ramp(512, 512))


@pytest.mark.integration
def test_a_publisher_can_be_reached_by_a_name_that_is_loopback_on_its_host(tmp_path):
    script = f"import os, {__name__} as test; test.sync_by_name(int(os.environ['RANK']))"
    with debian_hosts() as (names, job):
        for code, _, errors in job.run(run_on_a_debian_host, names, tmp_path, ["-c", script]):
            assert code == 0, errors


def run_doctor_with_few_files(rank):
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    command = [sys.executable, "-m", "anyshard", "doctor", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    return ended.returncode, ended.stdout


def test_doctor_checks_the_limit_on_descriptors():
    with plain_job(2, **master()) as job:
        (code, output), (other_code, _) = job.run(run_doctor_with_few_files)
    found = json.loads(output)
    assert code == other_code == 1 and "rank 1 may open only 200 files" in found["problems"][0]
    assert [report["address"] for report in found["ranks"]] == ["127.0.0.1"] * 2
