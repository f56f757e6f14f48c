"""A draft that the first rank holds, and all ranks write to."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from anyshard import settings
from anyshard.comm.call import Call
from anyshard.errors import CheckpointError, name_ranks
from anyshard.formats import manifest
from anyshard.formats.drafts import new_draft
from anyshard.formats.drafts.base import Draft, Site
from anyshard.formats.storage import is_url, storage_of

Commit = Callable[[Draft], None]

UNCHANGED = ". What was at the path is unchanged"
_PATIENCE = 2.0  # seconds for a new file to show on another host


@contextmanager
def shared_draft(
    call: Call, place: str, index: str = manifest.NAME
) -> Iterator[tuple[Site, Callable[[Commit], object]]]:
    """Starts a new checkpoint at `place`. Collective.

    It gives where to write, and a collective function that has the first rank commit the draft.
    Without that, the draft is discarded.
    """
    drafts: list[Draft] = []
    with ExitStack() as stack:

        def start() -> Site | None:
            if call.index:
                return None
            # The others must not give up on this rank while it waits for its turn.
            drafts.append(stack.enter_context(new_draft(place, settings.timeout() / 2, index)))
            return drafts[0].site

        def end(commit: Commit) -> None:
            with stack:
                for draft in drafts:
                    commit(draft)

        site = call.step(start, Site | None)[0].value
        answers = call.step(lambda: not call.index or _sees(site), bool, UNCHANGED)
        if blind := [rank for sees, ranks in answers if not sees for rank in ranks]:
            call.step(lambda: end(_require_ticket))
            remedy = "the same endpoint" if is_url(place) else "a file system that they share"
            raise CheckpointError(
                f"cannot save to {place}: {name_ranks(blind)} cannot see the file that "
                f"{name_ranks(call.ranks[:1])} has just made there. All ranks write, so they need "
                f"{remedy}, or a URL such as s3://bucket/run{UNCHANGED}"
            )
        yield site, lambda commit: call.step(lambda: end(commit))


def _sees(site: Site) -> bool:
    deadline, storage = (
        time.monotonic() + min(_PATIENCE, settings.pause() * 4),
        storage_of(site.folder),
    )
    while not storage.exists(site.ticket):
        if time.monotonic() > deadline:
            return False
        with suppress(CheckpointError):  # listing makes NFS forget that a name was absent
            storage.names(os.path.dirname(site.folder))
        time.sleep(0.1)
    return True


def _require_ticket(draft: Draft) -> None:
    if not storage_of(draft.path).exists(draft.site.ticket):
        raise draft.overtaken()
