"""Opening a checkpoint's folder for all the ranks that write to it."""

from __future__ import annotations

from contextlib import ExitStack

from anyshard.comm.call import Call
from anyshard.formats.folder import Draft
from anyshard.runtime import settings


def open_draft(call: Call, path: str, stack: ExitStack) -> tuple[Draft | None, str, str]:
    """The first rank's draft, until `stack` closes, and for all ranks its folder and token."""
    # The others must not give up on the first rank while it waits for its turn at the folder.
    draft = Draft(path, settings.timeout() / 2) if call.rank == call.ranks[0] else None
    answers = call.step(lambda: draft and (stack.enter_context(draft).folder, draft.token))
    folder, token = answers[0].value
    return draft, folder, token
