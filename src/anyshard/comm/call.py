"""`Call`: one collective call, in which ranks agree on what to do before any of them does it."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist
import xxhash

from anyshard.comm import threads, votes
from anyshard.comm.call_channel import CallChannel
from anyshard.comm.connections import Kind
from anyshard.comm.group_state import GroupState
from anyshard.comm.votes import Answer as Answer
from anyshard.comm.votes import Ranks as Ranks
from anyshard.comm.votes import Refusal, Tally, VoteHeader
from anyshard.errors import AnyshardError, MismatchError, explained, list_problems
from anyshard.runtime import interrupts


class CallingThread(NamedTuple):
    """The thread that asked for a call, which may then run on another."""

    thread: threading.Thread
    kind: str
    has_own_group: bool  # it named a group, and so says that no other thread is using that
    optimizer_steps: int | None = None  # so far; None if the call runs beside the training


class Call:
    """One rank's side of a collective call. Its methods are votes among the call's ranks.

    The first vote also checks that every rank is at the same point of its program.
    """

    def __init__(
        self,
        group: GroupState,
        label: str,
        caller: CallingThread,
        channel: CallChannel | None,
        clock: int = 0,
    ) -> None:
        self.group, self.label = group, label
        self.rank, self.ranks, self.index = group.rank, group.ranks, group.index
        self.clock = clock  # after a vote, the latest of the ranks' clocks
        self.has_met = False  # whether a vote has ended
        self.has_threads = False  # whether some rank calls from a thread other than its main one
        self.is_moving = False  # whether a failure now could leave a transport in mid-message
        self.verdict: Exception | None = None  # what a vote made every rank raise
        self._caller, self._channel, self._step = caller, channel, 0

    @property
    def is_in_background(self) -> bool:
        return self._caller.thread is not threading.current_thread()

    @property
    def channel(self) -> CallChannel:
        """The channel for this call's frames. A call of a single rank has none."""
        assert self._channel is not None
        return self._channel

    def gather(
        self, value: Any, kind: Any = Any, *, error: Exception | None = None
    ) -> list[Answer[Any]]:
        """Each distinct `value` that the ranks pass, with those ranks, in the order of the lowest.

        Values travel as msgpack, and come back as the type `kind`. If any rank passes an `error`,
        or is in another call, all of them raise.
        """
        return self._gather({}, value, kind, error)

    def _gather(
        self, terms: Mapping[str, str], value: Any, kind: Any, error: Exception | None
    ) -> list[Answer[Any]]:
        self._step += 1
        history, name = self.group.history, self.group.shared.name
        refusal = None if error is None else Refusal.of(error)
        own = VoteHeader(
            self.label,
            self._step,
            terms,
            refusal,
            (history.digest, history.failures_above),
            history.desync_reason,
            history.epoch,
            self.clock,
            self._caller.kind,
            self._caller.optimizer_steps,
        )
        tally = self._vote(Tally(own, value, self.ranks, self.index))
        self.has_met, self.group.last_vote = True, history.number
        kinds = {own.thread}
        if own.desync_reason or error is not None or not tally.is_unanimous():
            headers = tally.headers()
            kinds = {header.thread for header, _ in headers}
            self.clock = max(header.clock for header, _ in headers)
            if (epoch := max(header.epoch for header, _ in headers)) > history.epoch:
                history.epoch = epoch
                self.group.retire_transports()
            self.verdict = (
                votes.out_of_step(headers, name) or error or votes.objection(headers, own, name)
            )
            if self.verdict is not None:
                raise self.verdict
        if self._step == 1 and self._channel is not None and any(kinds):
            self._check_threads(kinds - {threads.MAIN})
        return tally.values(kind)

    def _vote(self, tally: Tally) -> Tally:
        if self.group.is_dry_run:
            return tally  # with only one ballot, which counts for all
        for distances, receivers, senders in self.group.steps:
            channel, message = self.channel, tally.message()
            for peer in receivers:
                channel.send(peer, Kind.VOTE, message)
            messages = channel.receive(senders, Kind.VOTE)
            tally.add(zip(distances, map(messages.__getitem__, senders), strict=True))
        return tally

    def _check_threads(self, kinds: set[str]) -> None:
        """Refuses the call if the threads that make it on the ranks may not belong together."""
        self.has_threads = True
        thread, kind, has_own_group, _ = self._caller
        if has_own_group:
            own = threads.on_its_own_group(thread, kind, list(self.group.callers))
        else:
            own = threads.on_a_shared_group(thread, kind, kinds)
        if rivals := threads.rivals(self.gather(own, threads.ThreadCensus)):
            name = self.group.shared.name
            headline = (
                f"{self.label} cannot tell which threads of the ranks belong together. Give each "
                "thread a process group of its own as group=, or make the calls from one thread:"
            )
            lines = [
                f"{name(by)}: another {k or 'main thread'} is at work" for k, by in rivals.items()
            ]
            self.group.history.desync_reason = "several threads have made calls on one group"
            self.verdict = MismatchError(list_problems(headline, lines))
            raise self.verdict

    def agree(
        self, terms: Mapping[str, str], own: Any = None, kind: Any = Any
    ) -> list[Answer[Any]]:
        """Raises on all ranks, showing the difference, unless they pass equal `terms`.

        `own` may differ, and is gathered as the type `kind`.
        """
        return self._gather(terms, own, kind, None)

    def agree_on_large(self, terms: Mapping[str, str], own: Any, kind: Any) -> list[Answer[Any]]:
        """As `agree`, for a large value that many ranks share. Only the lowest of them sends it."""
        data = votes.encode(own)
        alike = self.agree(terms, xxhash.xxh3_128_digest(data), bytes)
        texts = {alike[0].ranks[0]: data}
        if len(alike) > 1:
            is_first = any(ranks[0] == self.rank for _, ranks in alike)
            texts = {by[0]: text for text, by in self.gather(data if is_first else b"", bytes)}
        return [Answer(msgspec.msgpack.decode(texts[by[0]], type=kind), by) for _, by in alike]

    def step(
        self, step: Callable[[], Any], kind: Any = Any, outcome: str = ""
    ) -> list[Answer[Any]]:
        """Gathers what `step` returns on each rank. If it raises on any, all raise.

        `outcome` ends the message of such an error.
        """
        with self.refusing(outcome):
            value = step()
        return self.gather(value, kind)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Runs the block and then a vote. If the block raises on any rank, all ranks raise."""
        with self.refusing():
            yield
        self.gather(None)

    @contextmanager
    def refusing(self, outcome: str = "") -> Iterator[None]:
        """If the block raises, the other ranks' next vote raises too.

        Otherwise it costs no vote.
        """
        try:
            # The block may take long, and has no part in the protocol.
            with interrupts.deferred(is_deferring=False):
                yield
        except Exception as error:
            if isinstance(clearer := explained(error), AnyshardError):
                clearer.args = (f"{clearer.args[0]}{outcome}",)
                error = clearer
            self.gather(None, error=error)

    def is_one_host(self) -> bool:
        """Whether all the ranks can share memory. Collective, after a vote."""
        if len(self.ranks) > 1 and self.group.is_one_host is None:
            # If each rank can with the one before it, all can.
            is_local = self.channel.connections.local_socket(self.ranks[self.index - 1]) is not None
            self.group.is_one_host = all(a.value for a in self.gather(is_local, bool))
        return self.group.is_one_host is not False

    def new_token(self) -> str:
        """Random text that all the ranks share. Collective."""
        token: str = self.gather(secrets.token_hex(8) if self.index == 0 else "", str)[0].value
        return token

    def new_store(self, token: str) -> dist.Store:
        """A part of the job's store for new c10d groups, under a `new_token`."""
        store = self.group.shared.store
        assert store is not None
        is_main_thread = not (self._caller.kind or self.group.is_independent)
        return store.for_group(token, is_main_thread)
