"""Tries every pair of ranks, for `anyshard doctor`."""

from __future__ import annotations

import socket
import time
from typing import Any

import torch

from anyshard import __version__
from anyshard.comm import world
from anyshard.comm.call import Call
from anyshard.geometry.mesh import Mesh
from anyshard.geometry.placements import Shard
from anyshard.move.transports.reach import Reach
from anyshard.runtime import devices
from anyshard.tensor.sharded import ShardedTensor

_ELEMENTS = 1 << 22  # that each rank sends


def check_up() -> list[dict[str, Any]]:
    """Each rank's report. Collective over the job, which it starts if need be."""
    kind = devices.default_device_type()
    job, device = world.start(kind), devices.current_device(kind)
    module = torch.get_device_module(kind)
    report: dict[str, Any] = {
        "rank": job.rank,
        "host": socket.gethostname(),
        "device": kind if kind == "cpu" else f"{device} ({module.get_device_name(device)})",
        "torch": str(torch.__version__),
        "anyshard": __version__,
        "bad_data_from": [],
    }
    for place in dict.fromkeys((devices.CPU, device)):
        wrong, rate = _all_to_all(job.rank, job.size, place)
        report["bad_data_from"] += wrong
        report["bytes_per_second"] = rate

    def body(call: Call) -> list[dict[str, Any]]:
        call.gather(None)
        reach, others = Reach.of(call), [rank for rank in call.ranks if rank != call.rank]
        own = None if kind == "cpu" else reach.accelerator(call, device)
        reach.meet(call, others)
        routes: dict[str, list[int]] = {}
        for peer in others:
            routes.setdefault("shared memory" if peer in reach.near else "gloo", []).append(peer)
            if own is not None:
                routes.setdefault(own.name, []).append(peer)
        return [answer.value for answer in call.gather({**report, "transports": routes})]

    return job.group(job.everyone).run("doctor", body)


def _all_to_all(rank: int, size: int, device: torch.device) -> tuple[list[int], int]:
    """The ranks whose numbers arrived wrong, and how fast this rank received."""
    mesh, length = Mesh.from_shape([size]), max(_ELEMENTS // size, 1)
    pairs = torch.arange(size, device=device).reshape(1, size, 1) + rank * size
    x = ShardedTensor.from_local(pairs.repeat(1, 1, length), mesh, [Shard(0)], (size, size, length))
    x.redistribute(mesh, [Shard(1)])  # connects
    start = time.perf_counter()
    arrived = x.redistribute(mesh, [Shard(1)]).to_local().reshape(size, length)
    rate = int((size - 1) * length * arrived.itemsize / (time.perf_counter() - start))
    expected = torch.arange(size, device=device).reshape(size, 1) * size + rank
    return (arrived != expected).any(dim=1).nonzero().flatten().tolist(), rate
