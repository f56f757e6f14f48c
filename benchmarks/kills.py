"""The work that a run loses when a rank is killed every 50 steps, under torchrun.

DCP saves as often as it can for what a snapshot at every step costs. torchft has a whole replica on
each of its two ranks. Its servers listen on every interface, so it runs in a network namespace.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import anyshard as ash
from benchmarks.harness import medians, ms, on_ranks, show, verdict
from benchmarks.snapshots import WIDTH, manager, new_model, sharded
from tests.support import hosts, s3

KILLS = (50, 101, 152)  # so that they fall at different points between two saves
LAST_STEP, TOKENS = 156, 16
LIGHTHOUSE = "127.0.0.1:29510"


class Snapshots:
    def __init__(self, folder, every):
        self.model = sharded(new_model())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state, self.run = {"model": self.model, "optim": self.optimizer}, manager(folder)

    def load(self):
        return loaded.step if (loaded := self.run.load(into=self.state)) else 0

    def after(self, step):
        self.run.snapshot(step, self.state)

    def settle(self):
        self.run.snapshots()


class Checkpoints:
    """FSDP2 and `dcp.async_save` to S3, which outlives a host. One save runs at a time."""

    def __init__(self, folder, every):
        self.model = sharded(new_model(), fsdp.fully_shard)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.latest, self.every, self.pending = Path(folder, "latest"), every, None
        self.group, self.options = (
            dist.new_group(),
            {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
        )

    def state(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load(self):
        if not self.latest.exists():
            return 0
        step, state = int(self.latest.read_text()), self.state()
        dcp.load(state, storage_reader=FsspecReader(f"s3://tests/{step}", **self.options))
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **parts)
        return step

    def after(self, step):
        if step % self.every:
            return
        self.settle()
        writer = FsspecWriter(f"s3://tests/{step}", sync_files=False, **self.options)
        self.pending = dcp.async_save(self.state(), storage_writer=writer, process_group=self.group)
        if dist.get_rank() == 0:
            self.pending.add_done_callback(
                lambda f: f.exception() or self.latest.write_text(f"{step}")
            )

    def settle(self):
        if self.pending:
            self.pending.result()


def backward(model, step):
    generator = torch.Generator().manual_seed(2 * step + int(os.environ.get("RANK", "0")))
    (model(torch.randn(TOKENS, WIDTH, generator=generator)) - 1).square().mean().backward()


def cost_of_one(kind, folder):
    """The seconds that one snapshot or save adds to the steps around it."""
    keeper, steps = kind(folder, every=1), iter(range(1, 1000))

    def train(saves):
        for number in range(6):
            backward(keeper.model, 0)
            keeper.optimizer.step()
            keeper.optimizer.zero_grad()
            if number < saves:
                keeper.after(next(steps))
        keeper.settle()

    saves = 6 if kind is Snapshots else 1
    plain, stored = medians([lambda: train(0), lambda: train(saves)], repeats=3, warmups=1)
    return (stored - plain) / saves


def note(folder, event, step):
    with open(f"{folder}/log", "a") as log:
        print(json.dumps([event, step, time.time()]), file=log)


def die_if_due(folder, step):
    """After the step's backward, and once for each of KILLS."""
    due = next(
        (each for each in KILLS if not Path(folder, f"killed-{each}").exists()), LAST_STEP + 1
    )
    if step >= due:
        Path(folder, f"killed-{due}").touch()
        note(folder, "killed", step)
        os.kill(os.getpid(), signal.SIGKILL)


def train_and_die(kind, folder, every):
    ash.init_device_mesh("cpu", (2,))
    keeper = kind(folder, int(every))
    for step in range(keeper.load() + 1, LAST_STEP + 1):
        backward(keeper.model, step)
        if dist.get_rank() == 1:
            die_if_due(folder, step)
        keeper.optimizer.step()
        keeper.optimizer.zero_grad()
        if dist.get_rank() == 1:
            note(folder, "done", step)
        keeper.after(step)
    keeper.settle()
    if dist.get_rank() == 0:
        Path(folder, "weights").write_text(repr(ash.fingerprint(keeper.model)))
    else:
        ash.fingerprint(keeper.model)


def import_torchft():
    sys.modules["torchft.otel"] = SimpleNamespace(setup_logger=lambda name: None)
    import torchft.coordination

    return torchft


def train_a_replica(folder, replica):
    torchft, model = import_torchft(), new_model()
    adam = torch.optim.AdamW(model.parameters(), fused=True)

    def load(state):
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["optim"])

    quorum = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optim": adam.state_dict()},
        min_replica_size=1,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=replica,
        hostname="127.0.0.1",
    )
    replicated = torchft.DistributedDataParallel(quorum, model)
    optimizer = torchft.Optimizer(quorum, adam)
    while (step := quorum.current_step() + 1) <= LAST_STEP:
        optimizer.zero_grad()
        backward(replicated, step)
        if replica == "1":
            die_if_due(folder, step)
        optimizer.step()
        if replica == "0":
            note(folder, "done" if quorum.current_step() >= step else "dropped", step)


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        *command,
        f"--max-restarts={len(KILLS)}",
        "-m",
        "benchmarks.kills",
        *map(str, arguments),
    ]


def lost(folder):
    """For each kill: the steps that ran twice, and the seconds until its own step was done."""
    log = [json.loads(line) for line in Path(folder, "log").read_text().splitlines()]
    steps, seconds = [], []
    for at, (_, step, when) in ((at, each) for at, each in enumerate(log) if each[0] == "killed"):
        later = log[at + 1 :]
        back = next(
            n for n, (event, done, _) in enumerate(later) if event == "done" and done >= step
        )
        steps.append(back + (later[0][0] != "dropped" and later[0][1] <= step))
        seconds.append(later[back][2] - when)
    return statistics.mean(steps), statistics.mean(seconds)


def run_all(commands, folder, env):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env}
    with open(f"{folder}/output", "w") as output, ExitStack() as stack:
        jobs = [subprocess.Popen(each, env=env, stdout=output, stderr=output) for each in commands]
        for job in jobs:
            stack.callback(job.terminate)
        if jobs[-1].wait(400):
            sys.exit(Path(folder, "output").read_text()[-4000:])
    return lost(folder)


def main():
    s3.stay_on_loopback()
    with s3.Server() as server, tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        ours, theirs, replicas = (tempfile.mkdtemp(dir=scratch) for _ in range(3))
        cost = on_ranks(2, cost_of_one, Snapshots, f"{scratch}/a", **server.env)
        their_cost = on_ranks(2, cost_of_one, Checkpoints, scratch, **server.env)
        every = max(round(their_cost / cost), 1)
        found = [
            run_all([torchrun(2, "snapshots", ours, 1)], ours, server.env),
            run_all([torchrun(2, "dcp", theirs, every)], theirs, server.env),
        ]
        assert Path(ours, "weights").read_text() == Path(theirs, "weights").read_text()
        with hosts.namespaces(1) as (name,):
            commands = [[sys.executable, "-m", "benchmarks.kills", "lighthouse"]]
            commands += [torchrun(1, "torchft", replicas, replica) for replica in (1, 0)]
            inside = [["ip", "netns", "exec", name, *command] for command in commands]
            found.append(run_all(inside, replicas, {}))
    labels = [
        (f"a snapshot at every step ({ms(cost)})", "host memory"),
        (f"dcp.async_save every {every} steps ({ms(their_cost)})", "shared storage"),
        ("torchft", "a whole second replica"),
    ]
    rows = [(*label, f"{n:.1f}", f"{s:.1f} s") for label, (n, s) in zip(labels, found, strict=True)]
    header = ("method", "needs", "steps run twice", "until the killed step is done")
    show("For each kill of one of 2 ranks", header, rows)
    share = found[0][0] / found[1][0]
    print(f"Lost work beside DCP's: {share:.2f}. A fifth or less: {verdict(share <= 0.2)}")


if __name__ == "__main__":
    role, *rest = sys.argv[1:]
    if role == "lighthouse":
        server = import_torchft().coordination.LighthouseServer(LIGHTHOUSE, 1, join_timeout_ms=100)
        signal.pause()
    elif role == "torchft":
        train_a_replica(*rest)
    else:
        train_and_die({"snapshots": Snapshots, "dcp": Checkpoints}[role], *rest)
