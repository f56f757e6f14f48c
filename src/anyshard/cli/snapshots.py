"""`snapshots`: lists what runs have in this host's `local` folder, and clears it."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from anyshard.cli import output
from anyshard.cli.output import JsonFlag, human_bytes, print_json, print_table, say

if TYPE_CHECKING:
    from anyshard.formats.snapshots.local_folder import LocalFolder


def _describe(folder: "LocalFolder") -> dict[str, Any]:
    headings = (folder.listing(slot).heading for slot in folder.slots())
    return {
        "run": folder.run_path(),
        "folder": folder.path,
        "steps": sorted({heading.step for heading in headings if heading is not None}),
        "bytes": folder.nbytes(),
        "state": "running" if folder.is_in_use() else "ended",
    }


def snapshots(
    local: Annotated[str, typer.Argument(help="The managers' local folder.")] = "/dev/shm",
    run: Annotated[str | None, typer.Option(help="Take only the run with this path.")] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove the snapshots of the runs that have ended.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List your runs' snapshots on this host. With --clear, remove what crashed runs have left.

    The exit code is 1 if --clear has left those of a run that is still going.
    """
    from anyshard.formats.snapshots.local_folder import LocalFolder
    from anyshard.formats.storage import as_place

    rows = []
    for folder in LocalFolder.all_in(as_place(local)):
        if run is None or folder.run_path() == as_place(run):
            rows.append(row := _describe(folder))
            if clear and row["state"] == "ended":
                folder.remove_all()
                row["state"] = "removed"
    if as_json:
        print_json({"runs": rows})
    elif rows:
        cells = (
            (row["run"], row["state"], row["steps"], human_bytes(row["bytes"]), row["folder"])
            for row in rows
        )
        print_table(("run", "state", "steps", "size", "folder"), cells)
    else:
        say(f"{local} has no snapshots of {run or 'yours'}")
    if clear and any(row["state"] == "running" for row in rows):
        raise typer.Exit(output.NO)


COMMANDS = (snapshots,)
