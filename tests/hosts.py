"""Two hosts on one machine: network namespaces joined by a veth pair."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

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


@contextmanager
def two_hosts():
    """Yields the namespaces' names. They have no route to anywhere but each other."""
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need the ip command, from iproute2")
    names, made = [f"anyshard-{secrets.token_hex(4)}" for _ in ADDRESSES], []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
            ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", LINK, "netns", names[1])
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces can't be made here: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            ip("-n", name, "link", "set", LINK, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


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
                root = Path(__file__).parents[1]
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
