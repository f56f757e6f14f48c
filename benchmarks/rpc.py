"""Round trips and training steps beside torch.distributed.rpc, and memory over 100,000 calls.

Both libraries run in the same two processes, and take turns. "Between hosts" is their TCP paths on
loopback: shared memory is off for ours, and TensorPipe has only its TCP transport and channel.
"""

import gc
import itertools
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import autograd as their_autograd
from torch.distributed import rpc as theirs
from torch.distributed.optim import DistributedOptimizer

from anyshard import rpc as ours
from benchmarks.harness import MIB, ms, on_ranks, show, status_bytes, verdict

SIZES = {"2 elements": (8, 200), "1 MiB": (MIB, 40), "64 MiB": (64 * MIB, 2)}  # bytes, calls a turn
TCP = {"_transports": ["uv"], "_channels": ["basic"]}
PATHS = {  # ANYSHARD_TRANSPORT, our options, TensorPipe's options, targets
    "one host": ("auto", {}, {}, (2, 1.5, 4)),
    "between hosts, trusted": ("c10d", {"trusted_network": True}, TCP, (1, 1, 1)),
    "between hosts, encrypted": ("c10d", {}, TCP, (None, 0.8, 0.8)),
}
MODELS = [(64, 16), (512, 64), (1024, 256)]  # the width of six layers, and the batch
LIBRARIES = {
    "anyshard": (ours, ours.autograd, ours.DistributedOptimizer),
    "torch": (theirs, their_autograd, DistributedOptimizer),
}
kept = []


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


@ours.expose
def second_half(width):
    torch.manual_seed(1)
    kept.append(half(width))
    return len(kept) - 1


@ours.expose
def parameters_of(library, index):
    return [LIBRARIES[library][0].RRef(each) for each in kept[index].parameters()]


@ours.expose
def run_half(index, x):
    return kept[index](x)


def half(width):
    layers = [(torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(3)]
    return torch.nn.Sequential(*itertools.chain(*layers))


def trainer(name, width, batch):
    """A function that takes one step of a model that is half here and half on the other worker."""
    library, autograd, optimizer_class = LIBRARIES[name]
    torch.manual_seed(0)
    first, x = half(width), torch.randn(batch, width)
    index = library.rpc_sync("worker1", second_half, args=(width,))
    refs = library.rpc_sync("worker1", parameters_of, args=(name, index))
    optimizer = optimizer_class(
        torch.optim.SGD, [*map(library.RRef, first.parameters()), *refs], lr=0.1
    )

    def step():
        with autograd.context() as context:
            loss = (
                (library.rpc_sync("worker1", run_half, args=(index, first(x))) - x).square().mean()
            )
            autograd.backward(context, [loss])
            optimizer.step(context)
        return loss.item()

    return step


def train(folder):
    warnings.simplefilter("ignore")
    start(ours, folder, expose=[torch.optim.SGD])
    start(theirs, folder)
    results = []
    for width, batch in MODELS if dist.get_rank() == 0 else ():
        steps = [trainer(name, width, batch) for name in LIBRARIES]
        times, losses = [[], []], [[], []]
        for _, side, _ in itertools.product(range(6), (0, 1), range(15)):
            begin = time.perf_counter()
            losses[side].append(steps[side]())
            times[side].append(time.perf_counter() - begin)
        torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
        assert losses[0][-1] < losses[0][0]
        results.append([statistics.median(side[15:]) for side in times])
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
        env["PYTHONWARNINGS"] = "ignore"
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


def training():
    rows = [
        [*model, ms(own), ms(peer), f"{peer / own:.2f}x", f"1x: {verdict(peer >= own)}"]
        for model, (own, peer) in zip(MODELS, run(train), strict=True)
    ]
    header = ["width", "batch", "anyshard", "torch", "speed-up", "target"]
    show("A training step across two workers", header, rows)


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
    training()
    flatness()


if __name__ == "__main__":
    main()
