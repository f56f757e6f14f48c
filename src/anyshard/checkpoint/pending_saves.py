"""The saves that run in the background, and their failures that the program has yet to hear of."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent import futures

from anyshard import patches
from anyshard.comm.call import Call
from anyshard.errors import CheckpointError, list_problems


class SaveFuture(futures.Future[None]):
    """Done when the checkpoint is on disk. `wait` is another name for `result`.

    A failure that the program has not seen through `result` or `exception` is raised by the next
    save.
    """

    queues: set[Hashable]  # its thread and its group: it waits for the earlier saves of either
    token: str  # the same on every rank
    place: str
    owner: Hashable  # its manager, or else its group

    def wait(self, timeout: float | None = None) -> None:
        self.result(timeout)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unchecked.pop(self.token, None)
        return error


_running: list[SaveFuture] = []
_unchecked: dict[str, SaveFuture] = {}  # by token: those running, and those that failed unseen


def add(future: SaveFuture) -> None:
    _running.append(future)
    _unchecked[future.token] = future
    patches.AFTER_FORK.install(_forget_all)  # a child has none of their threads
    future.add_done_callback(_note_end)


def _note_end(future: futures.Future[None]) -> None:
    assert isinstance(future, SaveFuture)
    _running.remove(future)
    if _peek(future) is None:
        _unchecked.pop(future.token, None)


def _forget_all() -> None:
    _running.clear()
    _unchecked.clear()


def _peek(future: SaveFuture) -> BaseException | None:
    """The error of a save that has failed, without counting it as seen."""
    return futures.Future.exception(future) if future.done() else None


def running() -> list[SaveFuture]:
    return [future for future in _running.copy() if not future.done()]


def wait_for_saves(but: int = 0) -> None:
    """Waits until at most `but` of this process's saves are running. Each has its own deadline."""
    saves = running()
    futures.wait(saves[: max(len(saves) - but, 0)])


def _unseen_failures(owner: Hashable) -> dict[str, str]:
    """By its token, a line about each of the owner's saves that has failed unseen."""
    return {
        token: f"{future.place}: {error}"
        for token, future in _unchecked.copy().items()
        if future.owner == owner and (error := _peek(future)) is not None
    }


def raise_unseen_failures(owner: Hashable, call: Call | None = None) -> None:
    """Raises, once, if any of the owner's saves has failed unseen.

    With a `call` it is collective, and raises on all ranks if any of them knows of a failure.
    """
    failures, headline = _unseen_failures(owner), "an earlier async_save has failed"
    if call is not None:
        failed = {token for tokens, _ in call.gather(list(failures), list[str]) for token in tokens}
        if not failed:
            return
        # One rank says why, since each rank's own message may differ.
        answers = call.gather(bool(failures), bool)
        speaker = next(ranks[0] for knows, ranks in answers if knows)
        said = call.gather(failures if call.rank == speaker else {}, dict[str, str])
        failures = {token: line for lines, _ in said for token, line in lines.items()}
        headline += f", so this {call.label} has written nothing. Mend the cause, and save again"
    if not failures:
        return
    seen = [future for token in failures if (future := _unchecked.pop(token, None))]
    error = CheckpointError(list_problems(f"{headline}:", list(failures.values())))
    error.__cause__ = next(map(_peek, seen), None)
    if call is not None:
        call.gather(None, error=error)
    raise error
