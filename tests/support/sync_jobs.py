"""A publishing job and a subscribing one."""

from contextlib import contextmanager

import torch.distributed as dist

from tests.support.jobs import Job
from tests.support.tensors import ramp, sliced, world_mesh

kept = {}  # what a rank keeps from one step of a test to the next


@contextmanager
def jobs(*sizes, transport="auto"):
    """A job of one has no process group."""
    started = [Job(size, transport, backend="gloo" if size > 1 else None) for size in sizes]
    try:
        yield started
    finally:
        for job in started:
            job.close()


def together(*steps):
    """Runs a `(job, function, *args)` on each job at once."""
    for job, *call in steps:
        job.start(*call)
    return [job.finish() for job, *_ in steps]


def weights(value, placement):
    fulls = {"a": ramp(64, 64) * value, "b": ramp(5, 3) + value}
    if not dist.is_initialized():
        return fulls
    return {key: sliced(full, world_mesh(), placement) for key, full in fulls.items()}
