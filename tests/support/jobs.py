"""Real processes for tests.

`@on_ranks(n)` runs a test's body on every rank of a job that is reused from test to test.
`@on_accelerators(n)` does so with a device for each rank, and `@on_devices(n)` does both. `Job`
is for tests that kill ranks or need an environment of their own. Processes are forked from a
server that has imported torch and anyshard already, so a new job takes a fraction of a second.
"""

import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import shutil
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import anyshard
from tests.support import simgpu

TRANSPORTS = ("auto", "c10d")
NCCL_PATH = "collectives"  # a transport with which CPU ranks take the path of NCCL, over Gloo
ACCELERATOR = "accelerator"
DTENSOR = "-dtensor"  # after a transport: `fully_shard` defaults to `as_dtensor=True`
DIED = "the rank died"

# The kind of device that a mesh is on by default.
DEVICE = getattr(torch.accelerator.current_accelerator(check_available=True), "type", "cpu")

_context = multiprocessing.get_context("forkserver")
_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "t5")]
_OURS = ["api.checkpoint_manager", "api.load", "comm.device_mesh", "fsdp", "rpc", "sync"]
_context.set_forkserver_preload(
    [
        *("torch.distributed.tensor", "torch._dynamo", "pytest", "hypothesis", *_MODELS),
        *(f"anyshard.{name}" for name in _OURS),
    ]
)


class RankFailure(Exception):
    """A traceback from a rank."""


def _serve(pipe, rank, size, store_path, backend, env):
    gc.freeze()  # or each full collection walks, and so copies, all that the server imported
    os.environ.update(env)
    torch.set_num_threads(1)
    if backend:
        store = dist.FileStore(store_path, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    while True:
        try:
            module, name, args, kwargs = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            function = getattr(importlib.import_module(module), name)
            pipe.send(getattr(function, "body", function)(rank, *args, **kwargs))
        except BaseException:
            pipe.send(RankFailure(f"on rank {rank}:\n{traceback.format_exc()}"))


class Job:
    """`size` processes, in one process group unless `backend` is None.

    `env` is a dict of environment variables, or a function from the rank to one. With `is_fresh`,
    each is a new interpreter, which takes seconds: that is for tests of what an import does.
    """

    def __init__(self, size, transport="auto", backend="gloo", env=None, is_fresh=False):
        context = multiprocessing.get_context("spawn") if is_fresh else _context
        self._folder = tempfile.mkdtemp(prefix="anyshard-test-")
        self.pipes, self.processes = [], []
        for rank in range(size):
            variables = {
                "ANYSHARD_TRANSPORT": transport,
                "ANYSHARD_TIMEOUT": "60",
                "GLOO_SOCKET_IFNAME": "lo",
                "NCCL_SOCKET_IFNAME": "lo",
                **(env(rank) if callable(env) else env or {}),
            }
            ours, theirs = context.Pipe()
            args = (theirs, rank, size, f"{self._folder}/store", backend, variables)
            process = context.Process(target=_serve, args=args)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def start(self, function, *args, ranks=None, **kwargs):
        """Starts `function(rank, *args, **kwargs)`, which is at the top level of a module."""
        self._running = list(range(len(self.pipes)) if ranks is None else ranks)
        for rank in self._running:
            self.pipes[rank].send((function.__module__, function.__name__, args, kwargs))

    def finish(self, ranks=None, timeout=100, may_die=False):
        """What each rank returned, or DIED. Raises tracebacks and the simulator's reports."""
        ranks = self._running if ranks is None else ranks
        pending, results = {self.pipes[rank]: rank for rank in ranks}, {}
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(list(pending), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    results[rank] = DIED if may_die else RankFailure(f"rank {rank} died")
                if isinstance(results[rank], RankFailure):
                    deadline = min(deadline, time.monotonic() + 2)
        failures = [str(r) for r in results.values() if isinstance(r, RankFailure)]
        if pending and not failures:
            failures.append(f"ranks {sorted(pending.values())} hung")
        for rank in ranks:
            if reports := simgpu.collect_reports(self.processes[rank].pid):
                failures.append(f"on rank {rank}, the simulated accelerator reports:\n{reports}")
        if failures:
            raise RankFailure("\n".join(failures))
        return [results[rank] for rank in ranks]

    def run(self, function, *args, ranks=None, may_die=False, **kwargs):
        self.start(function, *args, ranks=ranks, **kwargs)
        return self.finish(may_die=may_die)

    def close(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


_shared = {}


def select_device(rank):
    """Makes this rank's accelerator the current one, if there are any."""
    if DEVICE != "cpu":
        index = int(os.environ.get("LOCAL_RANK", rank)) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)


def _prepare_device(rank):
    select_device(rank)
    torch.backends.cudnn.allow_tf32 = False  # the tests' tolerances are float32's


def _default_to_dtensors(rank):
    anyshard.fully_shard.__kwdefaults__["as_dtensor"] = True


def _new_shared_job(size, transport):
    if transport.endswith(DTENSOR):
        (job := _new_shared_job(size, transport.removesuffix(DTENSOR))).run(_default_to_dtensors)
        return job
    if transport != ACCELERATOR:
        return Job(size, transport)
    job = accelerator_job(size)
    job.run(_prepare_device)
    return job


def run_on_shared_job(size, transport, function, /, *args, **kwargs):
    """`transport` may also be ACCELERATOR, for an `accelerator_job`."""
    if (size, transport) not in _shared:
        _shared[size, transport] = _new_shared_job(size, transport)
    try:
        return _shared[size, transport].run(function, *args, **kwargs)
    except BaseException:
        _shared.pop((size, transport)).close()  # its ranks may be out of step
        raise


def close_shared_jobs():
    while _shared:
        _shared.popitem()[1].close()


def _marks(transport):
    marks = []
    if transport.startswith(ACCELERATOR):
        marks.append(pytest.mark.accelerator)
    if transport.endswith(DTENSOR):
        marks += [pytest.mark.integration, pytest.mark.core]
    return marks


def _on_jobs(jobs):
    def decorate(body):
        @functools.wraps(body)
        def test(job, **kwargs):
            run_on_shared_job(*job, body, **kwargs)

        _, *rest = inspect.signature(body).parameters.values()
        first = inspect.Parameter("job", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([first, *rest])
        test.body = body
        cases = [pytest.param((n, t), id=f"{n}-{t}", marks=_marks(t)) for n, t in jobs]
        return pytest.mark.parametrize("job", cases)(test)

    return decorate


def _each(sizes, transports):
    return [(n, t) for n in sizes for t in (transports if n > 1 else transports[:1])]


def on_ranks(*sizes, transports=TRANSPORTS):
    """Makes `def test_x(rank, ...)` a test that runs at each of these sizes, on each transport.

    Its other arguments are pytest's parameters and fixtures, which must be picklable.
    """
    return _on_jobs(_each(sizes, transports))


def on_accelerators(*sizes):
    """As `on_ranks`, with an accelerator for each rank and the accelerators' own backend."""
    return _on_jobs(_each(sizes, [ACCELERATOR]))


def on_devices(*sizes, transports=TRANSPORTS):
    """`on_ranks`, and `on_accelerators` at the largest size. The body uses DEVICE."""
    return _on_jobs([*_each(sizes, transports), (max(sizes), ACCELERATOR)])


def in_both_modes(*sizes, transports=TRANSPORTS, cpu=True, accelerator=True):
    """`on_devices`, and again at the largest size with DTensors as `fully_shard`'s parameters.

    `make test-integrations` runs the latter.
    """
    kinds = [*transports[:cpu], *[ACCELERATOR] * accelerator]
    usual = [*_each(sizes, transports if cpu else ()), *[(max(sizes), ACCELERATOR)] * accelerator]
    return _on_jobs([*usual, *((max(sizes), kind + DTENSOR) for kind in kinds)])


def accelerator_job(size, env=None, first=0):
    """A job on the accelerators from `first` on, with their own backend.

    With too few GPUs, ranks share them and each claims a host of its own, so that NCCL accepts
    them and talks over loopback.
    """
    count = torch.accelerator.device_count()
    if count < first + size and DEVICE != "cuda":
        pytest.skip(f"needs {size} accelerators")

    def variables(rank):
        place = first + rank
        apart = {"NCCL_HOSTID": f"host{place}", "NCCL_IB_DISABLE": "1"}
        shared = apart if count < first + size else {}
        return {"LOCAL_RANK": str(place), **shared, **(env or {})}

    backend = dist.Backend.default_device_backend_map[DEVICE]
    return Job(size, backend=f"cpu:gloo,{DEVICE}:{backend}", env=variables)
