"""The controls of the null CUDA runtime, in a process that has it. See README.md in this folder."""

import ctypes
import json
from collections import Counter
from contextlib import contextmanager

_process = ctypes.PyDLL(None)


def is_active():
    return hasattr(_process, "null_counts")


def counts():
    """What this process has asked of CUDA and NCCL so far."""
    _process.null_counts.restype = ctypes.c_char_p
    return Counter(json.loads(_process.null_counts(0)))


@contextmanager
def measure():
    """Yields a `Counter` that, at the end, has what the block asked. `:GIL` is left off names."""
    before, used = counts(), Counter()
    yield used
    for name, count in (counts() - before).items():
        used[name.removesuffix(":GIL")] += count


def total(counter, prefix):
    return sum(count for name, count in counter.items() if name.startswith(prefix))


def live_communicators():
    so_far = counts()
    return total(so_far, "comm of") - so_far["ncclCommAbort"] - so_far["ncclCommDestroy"]


def stall(is_on=True):
    """Collectives that are launched from now on end only when they are aborted."""
    _process.null_stall(is_on)


def is_stuck():
    return bool(_process.null_busy())


def limit_queue(launches):
    """Sets how many launches fit behind a stuck collective."""
    _process.null_queue(launches)


def launch_holding_the_gil():
    """Launches a kernel through the driver, without releasing the GIL, as Inductor does."""
    _process.cuLaunchKernel()


@contextmanager
def lagging():
    """The device falls behind: events don't fire, unless the host waits for them."""
    _process.null_lag(True)
    try:
        yield
    finally:
        _process.null_lag(False)


def read_zeros():
    """Copies to the host give zeros, not stale bytes, which a first forward takes for a write."""
    _process.null_zeros(True)


def open_batches():
    """How many of NCCL's groups are open on this thread."""
    return _process.null_depth()
