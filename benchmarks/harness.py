"""Starts ranks, times work beside its peer, and prints tables."""

import os
import pickle
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table

MIB = 1 << 20


def _backend(rank, size):
    """Selects the rank's accelerator, if BENCHMARK_ON_DEVICES asks for one."""
    if not os.environ.get("BENCHMARK_ON_DEVICES"):
        return "gloo"
    kind, count = torch.accelerator.current_accelerator().type, torch.accelerator.device_count()
    torch.accelerator.set_device_index(rank % count)
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if size > count:  # NCCL accepts ranks on one GPU only if each claims a host of its own
        os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_IB_DISABLE": "1"}
    return f"cpu:gloo,{kind}:{dist.Backend.default_device_backend_map[kind]}"


def _rank(rank, size, folder, env, function, args):
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **env})
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(_backend(rank, size), store=store, rank=rank, world_size=size)
    result = function(*args)
    dist.barrier()
    if rank == 0:
        torch.save(result, f"{folder}/result")
    dist.destroy_process_group()
    # Gloo's thread needs the GIL to free its last tensors, and aborts if Python is exiting by then.
    time.sleep(0.1)


def on_ranks(size, function, *args, **env):
    """What `function(*args)` returns on rank 0 of a new Gloo job, with one thread a rank."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (size, folder, env, function, args), nprocs=size)
        return torch.load(f"{folder}/result")


def on_mpi_ranks(size, function, *args):
    """As `on_ranks`, in processes that MPICH has started, so that they can use MPI too."""
    launcher = Path(sys.executable).with_name("mpiexec.gforker")  # it listens on no socket
    env = {**os.environ, "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task").write_bytes(pickle.dumps((function, args)))
        command = [launcher, "-n", str(size), sys.executable, "-m", "benchmarks.harness", folder]
        subprocess.run(command, env=env, check=True, timeout=600)
        return torch.load(f"{folder}/result")


def slowest(value):
    """The largest `value` over the ranks."""
    if not dist.is_initialized():
        return value
    dist.all_reduce(largest := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return largest.item()


def seconds(function):
    """How long one call takes on the slowest rank, all of them starting together."""
    settle = torch.accelerator.synchronize if os.environ.get("BENCHMARK_ON_DEVICES") else int
    settle()
    if dist.is_initialized():
        dist.barrier()
        settle()
    start = time.perf_counter()
    function()
    settle()
    return slowest(time.perf_counter() - start)


def medians(functions, repeats=15, warmups=2, between=int):
    """Median seconds of each function. They take turns in shuffled order, so noise falls alike.

    `between` runs before each, and is not timed.
    """
    times, rng = [[] for _ in functions], random.Random(0)
    for _ in range(warmups + repeats):
        for index in rng.sample(range(len(functions)), len(functions)):
            between()
            times[index].append(seconds(functions[index]))
    return [statistics.median(column[warmups:]) for column in times]


def status_bytes(field):
    """A memory figure of this process, such as VmRSS or VmHWM."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(function):
    """How far resident memory, shared pages included, rises during a call on any rank."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    function()
    return slowest(status_bytes("VmHWM") - before)


def ms(value):
    return f"{value * 1e3:,.1f} ms"


def mib(value):
    return f"{value / MIB:,.0f} MiB"


def verdict(is_met):
    return "met" if is_met else "MISSED"


def show(title, header, rows):
    table = Table(*header, title=title, box=box.MARKDOWN, title_justify="left")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=140, markup=False).print(table)


if __name__ == "__main__":  # one of `on_mpi_ranks`
    from mpi4py import MPI

    task = pickle.loads(Path(sys.argv[1], "task").read_bytes())
    _rank(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, sys.argv[1], {}, *task)
