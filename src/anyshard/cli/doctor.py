"""`doctor`, which every rank of a job runs. It loads torch only then."""

import os
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

import anyshard as ash
from anyshard import patches
from anyshard.cli import setup_checks
from anyshard.cli.output import NO, JsonFlag, human_bytes, print_json, print_table, say
from anyshard.errors import UnsupportedError, name_ranks

if TYPE_CHECKING:
    import torch

    from anyshard.comm.call import Call

_ELEMENTS = 1 << 22  # that each rank sends


def doctor(
    timeout: Annotated[float, typer.Option(help="Seconds to wait for another rank.")] = 60,
    as_json: JsonFlag = False,
) -> None:
    """Check limits, releases and addresses, and that every rank reaches every other.

    Start it as you start your job: torchrun --nproc-per-node 8 -m anyshard doctor
    """
    import torch.distributed as dist

    from anyshard.comm import world
    from anyshard.net.rendezvous import job_store
    from anyshard.runtime import c10d_private, devices

    os.environ["ANYSHARD_TIMEOUT"] = str(timeout)
    kind = devices.default_device_type()
    if dist.is_initialized():
        store, rank, size = c10d_private.default_store(), dist.get_rank(), dist.get_world_size()
    else:
        store, rank, size = job_store()
    reports = setup_checks.facts_of_all_ranks(store, rank, size)
    problems, is_first = list(setup_checks.problems(reports)), rank == 0
    if not problems:
        if not dist.is_initialized():
            world.start_default_group(kind, store, rank, size)
        reports = [report | traffic for report, traffic in zip(reports, _traffic(), strict=True)]
        dist.destroy_process_group()
    problems += [
        f"rank {report['rank']} got wrong data from {name_ranks(report['bad_data_from'])}"
        for report in reports
        if report["bad_data_from"]
    ]
    changes = [_describe(patch) for patch in patches.ALL] if is_first else []
    warnings = list(setup_checks.advice(reports))
    if is_first and as_json:
        findings = {"ok": not problems, "problems": problems, "warnings": warnings}
        print_json({**findings, "ranks": reports, "patches": changes})
    elif is_first:
        print_table(
            ["what anyshard may change in the process", "when", "status"],
            ([change["change"], change["when"], change["status"]] for change in changes),
        )
        say("")
        print_table(
            ["rank", "host", "address", "device", "torch", "receives", "transports"],
            (
                [
                    *(report[field] for field in ("rank", "host", "address", "device", "torch")),
                    f"{human_bytes(report['bytes_per_second'])}/s",
                    "; ".join(f"{k} to {name_ranks(v)}" for k, v in report["transports"].items()),
                ]
                for report in reports
            ),
        )
        alone = "One rank, so there was nothing to reach: start it under torchrun."
        fine = alone if len(reports) == 1 else f"All {len(reports)} ranks reach each other."
        say("\n".join(["", *warnings, *(problems or [fine])]))
    if problems:
        raise typer.Exit(NO)


def _describe(patch: patches.Patch) -> dict[str, str]:
    """A patch, and whether the installed packages have what it needs."""
    status = "ok"
    if any(not target.startswith("torch") for target in patch.targets):
        status = "checked when used"  # importing vLLM for this would take many seconds
    else:
        try:
            patch.check()
        except UnsupportedError as error:
            status = str(error)
    return {"change": patch.change, "purpose": patch.purpose, "when": patch.when, "status": status}


def _traffic() -> list[setup_checks.Report]:
    """What each rank finds when all send to all. Collective."""
    from anyshard.comm import world
    from anyshard.move.transports.peers import PeerTransports
    from anyshard.runtime import devices

    job, kind = world.current_job(), devices.default_device_type()
    device = devices.current_device(kind)
    report: setup_checks.Report = {"rank": job.rank, "bad_data_from": []}
    for place in dict.fromkeys((devices.CPU, device)):
        wrong, rate = _all_to_all(job.rank, job.size, place)
        report["bad_data_from"] += wrong
        report["bytes_per_second"] = rate

    def body(call: "Call") -> list[dict[str, Any]]:
        call.gather(None)
        transports, others = (
            PeerTransports.of(call),
            [rank for rank in call.ranks if rank != call.rank],
        )
        own = None if kind == "cpu" else transports.accelerator(call, device)
        transports.connect_to(call, others)
        routes: dict[str, list[int]] = {}
        for peer in others:
            routes.setdefault(
                "shared memory" if peer in transports.same_host else "gloo", []
            ).append(peer)
            if own is not None:
                routes.setdefault(own.name, []).append(peer)
        return [answer.value for answer in call.gather({**report, "transports": routes})]

    return job.group(job.everyone).run("doctor", body)


def _all_to_all(rank: int, size: int, device: "torch.device") -> tuple[list[int], int]:
    """The ranks whose numbers arrived wrong, and how fast this rank received."""
    import torch

    mesh, length = ash.Mesh.from_shape([size]), max(_ELEMENTS // size, 1)
    pairs = torch.arange(size, device=device).reshape(1, size, 1) + rank * size
    local = pairs.repeat(1, 1, length)
    x = ash.ShardedTensor.from_local(local, mesh, [ash.Shard(0)], (size, size, length))
    x.redistribute(mesh, [ash.Shard(1)])  # connects
    start = time.perf_counter()
    arrived = x.redistribute(mesh, [ash.Shard(1)]).to_local().reshape(size, length)
    rate = int((size - 1) * length * arrived.itemsize / (time.perf_counter() - start))
    expected = torch.arange(size, device=device).reshape(size, 1) * size + rank
    return (arrived != expected).any(dim=1).nonzero().flatten().tolist(), rate


COMMANDS = [doctor]
