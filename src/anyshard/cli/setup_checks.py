"""What `doctor` can tell about a job before its ranks connect. It loads torch only when called."""

from __future__ import annotations

import os
import resource
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import anyshard as ash
from anyshard.errors import name_ranks
from anyshard.net import addresses
from anyshard.private_names import NEWEST_TORCH

if TYPE_CHECKING:
    from anyshard.comm.job import Job

Report = dict[str, Any]  # of one rank, as `doctor --json` prints it

# The store's process has three sockets for each rank. A move of host tensors from all ranks to all
# takes up to four descriptors for each.
_FILES_PER_RANK, _OTHER_FILES = 4, 256


def own_facts(job: Job) -> Report:
    import torch

    from anyshard.runtime import c10d_private, devices

    kind, connections = devices.default_device_type(), job.shared.connections
    device, backend = devices.current_device(kind), job.shared.backends.get(kind)
    name = getattr(torch.get_device_module(kind), "get_device_name", str)
    return {
        "rank": job.rank,
        "host": socket.gethostname(),
        "address": addresses.LOOPBACK if connections is None else connections.host,
        "network": addresses.network_id(),
        "open_files_limit": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "device": kind if kind == "cpu" else f"{device} ({name(device)})",
        "torch": str(torch.__version__),
        "anyshard": ash.__version__,
        "nccl": c10d_private.library_version(backend) if backend else "",
        "bad_data_from": [],
        "bytes_per_second": 0,
        "transports": {},
    }


def obstacles(reports: list[Report]) -> Iterator[str]:
    """The reasons for which the ranks could not all connect."""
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


def differences(reports: list[Report]) -> Iterator[str]:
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
