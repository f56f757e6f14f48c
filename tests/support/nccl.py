"""Ranks as threads of one process, whose "NCCL" gives no more than the real one promises.

There are no tags and no buffers. A rank's operations run one at a time, in the order of their
launch, and its thread stands for its stream: it blocks where that would. A send ends only when the
peer's present batch receives it, and a collective only when it is the present operation of every
member. Everything above c10d is the library's own code.
"""

import os
import threading
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from anyshard.comm.job import Job
from anyshard.runtime import (
    c10d_private,
    devices,
)

DEVICE = torch.device("cpu")


class Fabric:
    def __init__(self):
        self.lock, self.streams, self.collectives = threading.Lock(), defaultdict(deque), 0

    def launch(self, work):
        with self.lock, torch.inference_mode():
            self.streams[work.group.owner].append(work)
            while any([self._advance(stream[0]) for stream in self.streams.values() if stream]):  # noqa: C419
                pass
        return work

    def _heads(self, name):
        heads = (stream[0] for stream in self.streams.values() if stream)
        return {work.group.rank: work for work in heads if work.group.name == name}

    def _advance(self, work):
        if work.is_done:
            return False
        heads, rank = self._heads(work.group.name), work.group.rank
        if work.collective is not None:
            members = [heads.get(index) for index in range(work.group.size)]
            if not all(member and member.collective for member in members):
                return False
            assert len({(m.collective, *(t.shape for t in m.tensors)) for m in members}) == 1
            function, op = work.collective
            function([member.tensors for member in members], op)
            self.collectives += 1
            return self._finish(*members)
        moved = False
        for peer, sends in work.sends.items():
            while sends and peer in heads and (receives := heads[peer].receives[rank]):
                assert sends[0].shape == receives[0].shape
                receives.popleft().copy_(sends.popleft())
                moved = True
        return moved if any([*work.sends.values(), *work.receives.values()]) else self._finish(work)

    def _finish(self, *works):
        for work in works:
            work.is_done = self.streams[work.group.owner].popleft() is work
        return True


class Work:
    def __init__(self, group, collective=None, tensors=()):
        self.group, self.collective, self.tensors, self.is_done = group, collective, tensors, False
        self.sends, self.receives = defaultdict(deque), defaultdict(deque)

    def wait(self):
        while not (self.is_done or self.group.is_aborted):
            time.sleep(0.0002)

    block_current_stream = wait


def all_gather(members, op):
    whole = torch.cat([own for _, own in members])
    for target, _ in members:
        target.copy_(whole)


def combined(terms, op):
    total = sum(term.double() for term in terms)
    return total / len(terms) if op == "mean" else total


def operation_of(options):
    return "mean" if options and options.reduceOp == dist.ReduceOp.AVG else "sum"


def reduce_scatter(members, op):
    total = combined([whole for _, whole in members], op)
    for (own, _), part in zip(members, total.chunk(len(members)), strict=True):
        own.copy_(part)


def all_reduce(members, op):
    total = combined([tensor for (tensor,) in members], op)
    for (tensor,) in members:
        tensor.copy_(total)


class Communicator:
    def __init__(self, fabric, store, rank, size, owner):
        self.fabric, self.rank, self.size, self.owner = fabric, rank, size, owner
        self.name = store.compare_set("name", "", str(id(self)))
        self.is_aborted = False

    def _start_coalescing(self, device):
        self.batch = Work(self)

    def send(self, tensors, peer, tag):
        self.batch.sends[peer].extend(tensors)

    def recv(self, tensors, peer, tag):
        self.batch.receives[peer].extend(tensors)

    def _end_coalescing(self, device):
        return self.fabric.launch(self.batch)

    def _collective(self, function, options, *tensors):
        function = function, operation_of(options)
        (work := self.fabric.launch(Work(self, function, tensors))).wait()
        return work

    def allreduce(self, tensors, options=None):
        return self._collective(all_reduce, options, *tensors)

    def _allgather_base(self, whole, own, options):
        self._collective(all_gather, None, whole, own)

    def _reduce_scatter_base(self, own, whole, options):
        self._collective(reduce_scatter, options, own, whole)

    def abort(self):
        self.is_aborted = True

    shutdown = abort


@contextmanager
def ranks_on_nccl(size):
    """Yields the fabric, and a function that runs `body(call)` as one call of all the ranks."""
    fabric, store = Fabric(), dist.HashStore()
    # Each rank has a host name of its own, by which the fabric knows whose stream to use.
    jobs = [Job(store, r, size, {"cpu": "nccl"}, f"127.0.0.{r + 1}") for r in range(size)]

    def connect(backend, device, store, rank, size, timeout, host, **_):
        return Communicator(fabric, store, rank, size, owner=host)

    def run(body):
        def on_rank(job):
            return job.group(job.everyone, "test").run("a move", body)

        return list(pool.map(on_rank, jobs))

    with (
        ThreadPoolExecutor(size) as pool,
        mock.patch.object(c10d_private, "standalone_group", connect),
        mock.patch.object(devices, "identity", lambda _: str(threading.get_ident())),
        mock.patch.dict(os.environ, ANYSHARD_TIMEOUT="20"),
    ):
        try:
            yield fabric, run
        finally:
            for job in jobs:
                job.close()
