"""What `doctor` can tell about a job before its ranks connect. It loads torch only when called."""

from __future__ import annotations

import json
import os
import resource
import socket
from collections.abc import Iterator
from typing import Any

import anyshard as ash
from anyshard.errors import name_ranks
from anyshard.net import addresses
from anyshard.private_names import NEWEST_TORCH

Report = dict[str, Any]  # of one rank, as `doctor --json` prints it

# The store's process has three sockets for each rank. A move of host tensors from all ranks to all
# takes up to four descriptors for each.
_FILES_PER_RANK, _OTHER_FILES = 4, 256


def facts_of_all_ranks(store: Any, rank: int, size: int) -> list[Report]:
    """Has the ranks tell each other their facts through the store. Collective."""
    from anyshard.net.stores import JobStore, host_of

    own, job_store = _own_facts(rank, addresses.job_host(host_of(store))), JobStore(store)

    def exchange() -> bytes:
        shared = job_store.quick
        shared.set(f"doctor/{rank}", json.dumps(own))
        if rank == 0:
            everyones = shared.multi_get([f"doctor/{other}" for other in range(size)])
            shared.set("doctor", b"[%s]" % b",".join(everyones))
        answer: bytes = shared.get("doctor")
        shared.set(f"doctor/read/{rank}", "")
        if rank == 0:  # whose exit may end the store
            shared.wait([f"doctor/read/{other}" for other in range(size)])
        return answer

    reports: list[Report] = json.loads(job_store.ask(exchange))
    return reports


def _own_facts(rank: int, address: str) -> Report:
    import torch

    from anyshard.runtime import c10d_private, devices

    devices.claim_device(kind := devices.default_device_type(), rank)
    device = devices.current_device(kind)
    name = getattr(torch.get_device_module(kind), "get_device_name", str)
    return {
        "rank": rank,
        "host": socket.gethostname(),
        "address": address,
        "network": addresses.network_id(),
        "open_files_limit": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "device": kind if kind == "cpu" else f"{device} ({name(device)})",
        "torch": str(torch.__version__),
        "anyshard": ash.__version__,
        "nccl": c10d_private.library_version(devices.default_backend(kind)),
        "bad_data_from": [],
        "bytes_per_second": 0,
        "transports": {},
    }


def problems(reports: list[Report]) -> Iterator[str]:
    """The reasons for which the ranks might not all connect."""
    yield from _differences(reports)
    needed = _FILES_PER_RANK * len(reports) + _OTHER_FILES
    if short := [report for report in reports if report["open_files_limit"] < needed]:
        limit = min(report["open_files_limit"] for report in short)
        yield (
            f"{name_ranks(report['rank'] for report in short)} may open only {limit} files, and a "
            f"job of {len(reports)} may need {needed}. Raise that with ulimit -n before the launch"
        )
    on_loopback = [
        report["rank"] for report in reports if addresses.is_loopback_everywhere(report["address"])
    ]
    if on_loopback and len({report["network"] for report in reports}) > 1:
        yield (
            f"the job spans several hosts, but {name_ranks(on_loopback)} published a loopback "
            f"address. {addresses.NAME_AN_INTERFACE}"
        )


def _differences(reports: list[Report]) -> Iterator[str]:
    """The packages of which the ranks have different releases."""
    from anyshard.comm.votes import ranks_by_value

    for package in ("torch", "anyshard", "nccl"):
        releases = ranks_by_value((report[package], [report["rank"]]) for report in reports)
        if len(releases) > 1:
            sides = (f"{each or 'none'} on {name_ranks(by)}" for each, by in releases.items())
            yield f"the ranks have different releases of {package}: {'; '.join(sides)}"


def advice(reports: list[Report]) -> Iterator[str]:
    from torch.torch_version import TorchVersion

    release = reports[0]["torch"]
    if TorchVersion(".".join(release.split(".")[:2])) > NEWEST_TORCH:
        yield (
            f"PyTorch {release} is newer than {NEWEST_TORCH}, the last that anyshard is tested on."
        )
    if reports[0]["nccl"] and len(reports) > 1 and "NCCL_LAUNCH_ORDER_IMPLICIT" not in os.environ:
        yield (
            "NCCL_LAUNCH_ORDER_IMPLICIT is not set. Only with 1 does NCCL promise that collectives "
            "on several groups at once, as on a hybrid mesh, cannot deadlock."
        )
