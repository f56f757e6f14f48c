"""Echo round trips beside torch.distributed.rpc, and memory over 100,000 calls.

Both libraries run in the same two processes, and take turns. "Between hosts" is their TCP paths on
loopback: shared memory is off for ours, and TensorPipe has only its TCP transport and channel.
"""

import gc
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import rpc as theirs

from anyshard import rpc as ours
from benchmarks.harness import MIB, on_ranks, show, status_bytes, verdict

SIZES = {"2 elements": (8, 200), "1 MiB": (MIB, 40), "64 MiB": (64 * MIB, 2)}  # bytes, calls a turn
TCP = {"_transports": ["uv"], "_channels": ["basic"]}
PATHS = {  # ANYSHARD_TRANSPORT, our options, TensorPipe's options, targets
    "one host": ("auto", {}, {}, (1.5, 1, 3)),
    "between hosts, trusted": ("c10d", {"trusted_network": True}, TCP, (1, 1, 1)),
    "between hosts, encrypted": ("c10d", {}, TCP, (None, None, None)),
}


@ours.expose
def echo(value):
    return value


@ours.expose
def usage():
    gc.collect()
    return status_bytes("VmRSS"), len(os.listdir("/proc/self/fd"))


def start(library, folder, **options):
    method = f"file://{folder}/{library.__name__}"
    options = library.TensorPipeRpcBackendOptions(init_method=method, **options)
    rank = dist.get_rank()
    library.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)


def round_trips(library, tensor, count):
    times = []
    for _ in range(count):
        begin = time.perf_counter()
        result = library.rpc_sync("worker1", echo, args=(tensor,))
        times.append(time.perf_counter() - begin)
    assert torch.equal(result, tensor) and result.data_ptr() != tensor.data_ptr()
    return times


def compare(folder, our_options, their_options):
    warnings.simplefilter("ignore")
    start(ours, folder, **our_options)
    start(theirs, folder, **their_options)
    results = []
    for nbytes, count in SIZES.values() if dist.get_rank() == 0 else ():
        tensor = torch.rand(nbytes // 4)
        turns = [[round_trips(each, tensor, count) for each in (ours, theirs)] for _ in range(6)]
        kept = zip(*turns[1:], strict=True)
        results.append([statistics.median(t for turn in side for t in turn) for side in kept])
    dist.barrier()
    theirs.shutdown()
    ours.shutdown()
    return results


def soak(folder, total=100_000):
    def work(count):
        for index in range(count // 4):
            tensor = torch.full((MIB // 32 if index % 50 == 0 else 2,), float(index))
            assert ours.rpc_sync("worker1", echo, args=(tensor,))[0] == index
            assert ours.rpc_async("worker1", echo, args=(index,)).wait() == index
            assert ours.remote("worker1", echo, args=(tensor,)).to_here()[0] == index

    start(ours, folder)
    figures = []
    with ThreadPoolExecutor(8) as threads:
        for calls in (total // 10, total) if dist.get_rank() == 0 else ():
            list(threads.map(work, [calls // 8] * 8))
            time.sleep(0.2)
            figures.append([usage(), ours.rpc_sync("worker1", usage)])
    ours.shutdown()
    return figures


def run(function, *args, transport="auto"):
    with tempfile.TemporaryDirectory() as folder:
        env = {"ANYSHARD_SECRET": os.urandom(16).hex(), "TP_SOCKET_IFNAME": "lo"}
        return on_ranks(2, function, folder, *args, ANYSHARD_TRANSPORT=transport, **env)


def speed(paths=tuple(PATHS)):
    rows = []
    for path in paths:
        transport, our_options, their_options, targets = PATHS[path]
        results = run(compare, our_options, their_options, transport=transport)
        for size, (own, peer), target in zip(SIZES, results, targets, strict=True):
            goal = f"{target}x: {verdict(peer / own >= target)}" if target else ""
            times = f"{own * 1e3:,.3f} ms", f"{peer * 1e3:,.3f} ms"
            rows.append([path, size, *times, f"{peer / own:.2f}x", goal])
    show("Echo round trips", ["path", "tensor", "anyshard", "torch", "speed-up", "target"], rows)


def flatness():
    rows = [
        [name, f"{(memory - memory0) / MIB:+.1f} MiB", f"{files - files0:+d}"]
        for name, (memory0, files0), (memory, files) in zip(
            ("caller", "callee"), *run(soak), strict=True
        )
    ]
    show("Growth over 100,000 calls from 8 threads", ["worker", "memory", "open files"], rows)


def main():
    speed()
    flatness()


if __name__ == "__main__":
    main()
