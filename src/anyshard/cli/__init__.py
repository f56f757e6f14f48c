"""The `anyshard` command. It starts quickly: each command imports what it needs when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import anyshard
from anyshard.cli.output import guarded

MODULES = ("plans", "checkpoints", "snapshots", "doctor")
"""The modules of this package that have commands. Each lists its functions in `COMMANDS`."""


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"anyshard {anyshard.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Work with sharded tensors' checkpoints and plans.

    The exit code is 0 for success, 1 where the answer is no, and 2 for an error.
    """


def make_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for module in MODULES:
        for command in import_module(f"anyshard.cli.{module}").COMMANDS:
            app.command()(guarded(command))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command, and exits."""
    make_app()(arguments, prog_name="anyshard")
