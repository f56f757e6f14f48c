"""`doctor`, which every rank of a job runs."""

import os
from typing import Annotated

import typer

from anyshard.cli.output import NO, JsonFlag, human_bytes, print_json, print_table, say
from anyshard.errors import name_ranks


def doctor(
    timeout: Annotated[float, typer.Option(help="Seconds to wait for another rank.")] = 60,
    as_json: JsonFlag = False,
) -> None:
    """Check that every rank reaches every other, and list devices and transports.

    Start it as you start your job: torchrun --nproc-per-node 8 -m anyshard doctor
    """
    import torch.distributed as dist

    from anyshard.cli.checkup import check_up

    os.environ["ANYSHARD_TIMEOUT"] = str(timeout)
    reports = check_up()
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    problems = [
        f"rank {report['rank']} got wrong data from {name_ranks(report['bad_data_from'])}"
        for report in reports
        if report["bad_data_from"]
    ]
    for package in ("torch", "anyshard"):
        if len(versions := {report[package] for report in reports}) > 1:
            problems.append(f"the ranks have different releases of {package}: {sorted(versions)}")
    if is_first and as_json:
        print_json({"ok": not problems, "problems": problems, "ranks": reports})
    elif is_first:
        print_table(
            ["rank", "host", "device", "torch", "receives", "transports"],
            (
                [
                    *(report[field] for field in ("rank", "host", "device", "torch")),
                    f"{human_bytes(report['bytes_per_second'])}/s",
                    "; ".join(f"{k} to {name_ranks(v)}" for k, v in report["transports"].items()),
                ]
                for report in reports
            ),
        )
        alone = "One rank, so there was nothing to reach: start it under torchrun."
        fine = alone if len(reports) == 1 else f"All {len(reports)} ranks reach each other."
        say("\n".join(["", *(problems or [fine])]))
    if problems:
        raise typer.Exit(NO)


COMMANDS = [doctor]
