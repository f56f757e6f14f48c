"""A transaction that the first rank holds, and all ranks write to."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from anyshard import settings
from anyshard.comm.call import Call
from anyshard.comm.dry_run import needs_real_ranks
from anyshard.errors import CheckpointError, name_ranks
from anyshard.formats import manifest
from anyshard.formats.storage import is_url, storage_of
from anyshard.formats.transactions import new_transaction
from anyshard.formats.transactions.base import SaveTransaction, WriteLocation

Commit = Callable[[SaveTransaction], None]

UNCHANGED = ". What was at the path is unchanged"
_PATIENCE = 2.0  # seconds for a new file to show on another host


@contextmanager
def shared_transaction(
    call: Call, place: str, index: str = manifest.NAME
) -> Iterator[tuple[WriteLocation, Callable[[Commit], object]]]:
    """Starts a new checkpoint at `place`. Collective.

    It gives where to write, and a collective function that has the first rank commit the
    transaction. Without that, the transaction is discarded.
    """
    if call.group.is_dry_run:
        raise needs_real_ranks(call.label)
    transactions: list[SaveTransaction] = []
    with ExitStack() as stack:

        def start() -> WriteLocation | None:
            if call.index:
                return None
            # The others must not give up on this rank while it waits for its turn.
            transactions.append(
                stack.enter_context(new_transaction(place, settings.timeout() / 2, index))
            )
            return transactions[0].site

        def end(commit: Commit) -> None:
            with stack:
                for transaction in transactions:
                    commit(transaction)

        site = call.step(start, WriteLocation | None)[0].value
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


def _sees(site: WriteLocation) -> bool:
    deadline, storage = (
        time.monotonic() + min(_PATIENCE, settings.pause() * 4),
        storage_of(site.folder),
    )
    while not storage.exists(site.marker):
        if time.monotonic() > deadline:
            return False
        with suppress(CheckpointError):  # listing makes NFS forget that a name was absent
            storage.names(os.path.dirname(site.folder))
        time.sleep(0.1)
    return True


def _require_ticket(transaction: SaveTransaction) -> None:
    if not storage_of(transaction.path).exists(transaction.site.marker):
        raise transaction.overtaken()
