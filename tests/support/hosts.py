"""Several hosts on one machine: network namespaces joined by veth pairs."""

import ctypes
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.jobs import Job

ADDRESSES = ("10.213.0.1", "10.213.0.2")
LINK = "veth0"  # its name at both ends


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


def link_bytes(name=LINK):
    """What this process's host has sent and received on an interface."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    fields = next(
        line.split(":")[1] for line in lines if line.strip().startswith(f"{name}:")
    ).split()
    return int(fields[0]) + int(fields[8])


def address_of(host):
    return f"10.213.0.{host + 1}"


@contextmanager
def namespaces(count):
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need the ip command, from iproute2")
    with ExitStack() as stack:
        names = [f"anyshard-{secrets.token_hex(4)}" for _ in range(count)]
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"network namespaces can't be made here: {error.stderr.strip()}")
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def _join(name, other, other_link):
    try:
        ip("-n", name, "link", "add", LINK, "type", "veth", "peer", other_link, "netns", other)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"network namespaces can't be joined here: {error.stderr.strip()}")


def _give_addresses(names):
    for host, name in enumerate(names):
        ip("-n", name, "address", "add", f"{address_of(host)}/24", "dev", LINK)
        ip("-n", name, "link", "set", LINK, "up")


@contextmanager
def two_hosts():
    """Yields the namespaces' names. They have no route to anywhere but each other."""
    with namespaces(2) as names:
        _join(*names, LINK)
        _give_addresses(names)
        yield names


@contextmanager
def on_a_switch(count):
    """As `two_hosts`, for any number."""
    with namespaces(count + 1) as (switch, *names):
        ip("-n", switch, "link", "add", "name", "switch", "up", "type", "bridge")
        for host, name in enumerate(names):
            _join(name, switch, f"port{host}")
            ip("-n", switch, "link", "set", f"port{host}", "master", "switch", "up")
        _give_addresses(names)
        yield names


def _enter(rank, name):
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


@contextmanager
def jobs_on(names):
    """A job of one process on each host."""
    env = {"GLOO_SOCKET_IFNAME": LINK, "ANYSHARD_SECRET": secrets.token_hex(16)}
    with ExitStack() as stack:
        jobs = [stack.enter_context(Job(1, backend=None, env=env)) for _ in names]
        for job, name in zip(jobs, names, strict=True):
            job.run(_enter, name)
        yield jobs


@contextmanager
def torchrun_on(names, folder, *arguments, restarts=0):
    """Starts a torchrun with two ranks on each host. Their output goes to `folder`/log."""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": LINK, "ANYSHARD_SECRET": secrets.token_hex(16)}
    agents = []
    with open(folder / "log", "w") as log:
        try:
            for node, (name, address) in enumerate(zip(names, ADDRESSES, strict=True)):
                command = [
                    "ip",
                    "netns",
                    "exec",
                    name,
                    sys.executable,
                    "-m",
                    "torch.distributed.run",
                ]
                command += ["--nnodes=2", "--nproc-per-node=2", f"--max-restarts={restarts}"]
                command += [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
                command += [f"--local-addr={address}", *arguments, str(folder)]
                root = Path(__file__).parents[2]
                agents.append(subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=root))
            yield agents
        finally:
            for agent in agents:
                agent.terminate()  # it passes that on to its ranks
            for agent in agents:
                try:
                    agent.wait(40)
                except subprocess.TimeoutExpired:
                    agent.kill()
