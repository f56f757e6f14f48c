"""The examples that lose ranks and hosts, under the real torchrun."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import hosts
from tests.support.examples import EXAMPLES, torchrun

pytestmark = pytest.mark.integration


def final_loss(text):
    return float(re.search(r"the loss is (\S+)", text)[1])


def unbroken_loss(folder, epochs):
    arguments = folder / "unbroken", f"--snapshots={folder}", f"--epochs={epochs}"
    return final_loss(torchrun(1, EXAMPLES / "elastic.py", *arguments).stdout)


def test_the_survivors_example():
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, EXAMPLES / "survivors.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=100)
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"(?s)\[1, 2, 3\] go on from the snapshot of step [89]\n.*step 20", done.stdout
    )


def test_the_demo_kills_a_rank_and_carries_on(tmp_path):
    arguments = EXAMPLES / "elastic.py", tmp_path / "run", f"--snapshots={tmp_path}", "--kill-at=25"
    done = torchrun(3, "--max-restarts=1", *arguments)
    assert done.returncode == 0, done.stderr
    assert re.search(r"3 ranks go on from the snapshot of step 2[34]", done.stdout)
    assert final_loss(done.stdout) == pytest.approx(unbroken_loss(tmp_path, 2), abs=1e-5)


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for task in tasks for word in task.read_text().split()]
    return [*children, *(each for child in children for each in descendants(child))]


@pytest.mark.timeout(300)
def test_a_job_shrinks_when_a_host_is_lost_and_grows_when_one_comes(tmp_path):
    env = {"GLOO_SOCKET_IFNAME": hosts.LINK, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    log, epochs = tmp_path / "log", 10

    def start(host):
        settings = f"last_call_timeout=2,keep_alive_interval=1,is_host={int(host == 0)}"
        command = [
            "ip",
            "netns",
            "exec",
            names[host],
            sys.executable,
            "-m",
            "torch.distributed.run",
        ]
        command += ["--nnodes=2:3", "--max-restarts=9", "--rdzv-backend=c10d", "--rdzv-id=run"]
        command += [f"--rdzv-endpoint={hosts.address_of(0)}:29400", f"--rdzv-conf={settings}"]
        command += [f"--local-addr={hosts.address_of(host)}", EXAMPLES / "elastic.py"]
        command += [tmp_path / "run", f"--snapshots={tmp_path}/host{host}", f"--epochs={epochs}"]
        agent = subprocess.Popen(
            [*command, "--pause=0.1"], env=os.environ | env, stdout=output, stderr=output
        )
        stack.callback(agent.wait, 40)
        stack.callback(agent.terminate)
        return agent

    def await_ranks(count):
        """Waits until a new attempt with so many ranks has taken some steps."""
        seen, deadline = len(log.read_text()), time.monotonic() + 90
        while f"{count} ranks go on" not in log.read_text()[seen:]:
            is_running = agents[0].poll() is None and time.monotonic() < deadline
            assert is_running, log.read_text()[-3000:]
            time.sleep(0.1)
        time.sleep(1.5)

    with hosts.on_a_switch(4) as names, open(log, "w") as output, ExitStack() as stack:
        agents = [start(host) for host in range(3)]
        await_ranks(3)
        for pid in (agents[1].pid, *descendants(agents[1].pid)):
            os.kill(pid, signal.SIGKILL)
        shutil.rmtree(tmp_path / "host1")
        await_ranks(2)
        agents[1] = start(3)
        await_ranks(3)
        assert [agent.wait(120) for agent in agents] == [0] * 3, log.read_text()[-3000:]
    origins = re.findall(r"go on from the (\w+)", text := log.read_text())
    assert origins[0] == "start" and set(origins[1:]) == {"snapshot"}
    assert final_loss(text) == pytest.approx(unbroken_loss(tmp_path, epochs), abs=1e-5)
    assert not [each for host in (0, 2, 3) for each in (tmp_path / f"host{host}").iterdir()]
