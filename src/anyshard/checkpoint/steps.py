"""Steps that each rank takes alone, and that fail on all ranks if they fail on one."""

from __future__ import annotations

from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack
from typing import Any, TypeVar

from anyshard import errors
from anyshard.comm import settings
from anyshard.comm.call import Answer, Call, Ranks
from anyshard.comm.world import world
from anyshard.errors import AnyshardError, PeerError, name_ranks
from anyshard.formats.folder import Draft

T = TypeVar("T")


def together(call: Call, step: Callable[[], Any], outcome: str = "") -> list[Answer]:
    """Gathers what `step` returns on each rank. `outcome` ends the message of an error."""
    failure: Exception | None = None
    value = report = None
    try:
        value = step()
    except AnyshardError as error:
        error.args = (f"{error.args[0]}{outcome}",)
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        failure, report = error, [kind.__name__, str(error), getattr(error, "errno", None)]
    except Exception as error:
        failure, report = error, [None, f"{type(error).__name__}: {error}{outcome}", None]
    answers = call.gather([report, value])
    if failure is not None:
        raise failure
    for (report, _), ranks in answers:
        if report and report[0] is None:
            raise PeerError(f"{name_ranks(ranks)} failed during {call.label}: {report[1]}", ranks)
        if report:
            theirs = getattr(errors, report[0])(f"on {name_ranks(ranks)}: {report[1]}")
            theirs.errno = report[2]
            raise theirs
    return [Answer(answer.value[1], answer.ranks) for answer in answers]


def beside(ranks: Ranks, label: str, step: Callable[[], T]) -> T:
    """Runs `step` outside any call, as users' code may make calls of its own. Collective."""
    outcome: futures.Future[T] = futures.Future()
    try:
        outcome.set_result(step())
    except Exception as error:
        outcome.set_exception(error)

    def check() -> None:
        outcome.result()

    world().run(ranks, label, lambda call: together(call, check))
    return outcome.result()


def open_draft(call: Call, path: str, stack: ExitStack) -> tuple[Draft | None, str, str]:
    """The first rank's draft, until `stack` closes, and for all ranks its folder and token."""
    # The others must not give up on the first rank while it waits for its turn at the folder.
    draft = Draft(path, settings.timeout() / 2) if call.rank == call.ranks[0] else None
    answers = together(call, lambda: draft and (stack.enter_context(draft).folder, draft.token))
    folder, token = answers[0].value
    return draft, folder, token
