"""`Call`: one collective call, in which ranks agree on what to do before any of them does it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from anyshard import errors
from anyshard.comm.connections import Connections, Kind
from anyshard.errors import MismatchError, list_problems, name_ranks

Ranks = tuple[int, ...]

RADIX = 32  # up to this many ranks talk directly; more talk in several steps

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode
_decode_votes = msgspec.msgpack.Decoder(list[tuple[bytes, list[int]]]).decode


T = TypeVar("T")


class Answer(NamedTuple, Generic[T]):
    value: T
    ranks: list[int]


class Call:
    """A `gather` also sets two counters to the largest value that any rank has.

    `epoch` counts failed moves. `clock` orders calls, and is None until a gather has finished.
    """

    def __init__(
        self,
        links: Connections | None,
        rank: int,
        ranks: Ranks,
        label: str,
        epoch: int = 0,
        now: int = 0,
    ) -> None:
        self.rank, self.ranks, self.label, self.epoch = rank, ranks, label, epoch
        self.clock: int | None = None
        self._now = now
        self._links = links
        self._step = 0
        self.index = ranks.index(rank)
        self.group: Any = None

    @property
    def is_direct(self) -> bool:
        """Whether a `gather` connects every rank with every other."""
        return len(self.ranks) <= RADIX

    def gather(
        self, value: Any, kind: Any = Any, *, error: Exception | None = None
    ) -> list[Answer[Any]]:
        """Each different `value` that the ranks pass, with who passed it, by lowest rank.

        Values travel as msgpack, and come back as `kind`. If any rank passes an `error`, or is in
        another call, all of them raise.
        """
        self._step += 1
        refusal = error and _told(error)
        heading = [self.label, self._step, len(self.ranks), hash(self.ranks)]
        counters = self.epoch, self._now
        votes = self._disseminate(_encode([heading, counters, refusal, _encode(value)]))
        ballots = sorted((sorted(ranks), _decode(vote)) for vote, ranks in votes.items())
        self.epoch = max(ballot[1][0] for _, ballot in ballots)
        self.clock = self._now = max(ballot[1][1] for _, ballot in ballots)
        if error is not None:
            raise error
        name = self._links.name if self._links else name_ranks
        for ranks, (_, _, refusal, _) in ballots:
            if refusal:
                text = f"{self.label} failed on {name(ranks)}: {refusal[1]}"
                cls = getattr(errors, refusal[0])
                theirs = cls(text, ranks) if issubclass(cls, errors.PeerError) else cls(text)
                if refusal[2] is not None:
                    theirs.errno = refusal[2]
                raise theirs
        if any(ballot[0] != heading for _, ballot in ballots):
            calls = [f"{name(r)}: {b[0][0]} among {b[0][2]} ranks" for r, b in ballots]
            headline = "ranks are in different calls, or disagree about which ranks take part:"
            raise MismatchError(list_problems(headline, calls))
        merged: dict[bytes, list[int]] = {}
        for ranks, ballot in ballots:
            merged.setdefault(ballot[3], []).extend(ranks)
        return [
            Answer(msgspec.msgpack.decode(data, type=kind), sorted(ranks))
            for data, ranks in merged.items()
        ]

    def agree(
        self, terms: Mapping[str, str], own: Any = None, kind: Any = Any
    ) -> list[Answer[Any]]:
        """Raises on all ranks, showing the difference, unless they pass equal `terms`.

        `own` may differ, and is gathered.
        """
        answers = self.gather([terms, own], tuple[dict[str, str], kind])
        if any(answer.value[0] != terms for answer in answers):
            problems = differences([Answer(a.value[0], a.ranks) for a in answers])
            raise MismatchError(list_problems(f"ranks disagree about {self.label}:", problems))
        return [Answer(answer.value[1], answer.ranks) for answer in answers]

    def step(
        self, step: Callable[[], Any], kind: Any = Any, outcome: str = ""
    ) -> list[Answer[Any]]:
        """Gathers what `step` returns on each rank. If it raises on any, all raise.

        `outcome` ends the message of such an error.
        """
        try:
            value = step()
        except Exception as error:
            if isinstance(error, errors.AnyshardError):
                error.args = (f"{error.args[0]}{outcome}",)
            return self.gather(None, error=error)
        return self.gather(value, kind)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A block that every rank runs. If it raises on any, all raise."""
        try:
            yield
        except Exception as error:
            self.gather(None, error=error)
        self.gather(None)

    def _disseminate(self, vote: bytes) -> dict[bytes, set[int]]:
        """Every rank's vote. Each step multiplies what a rank knows by RADIX."""
        votes = {vote: {self.rank}}
        size, stride = len(self.ranks), 1
        position = self.ranks.index(self.rank)
        while stride < size:
            assert self._links is not None
            distances = range(stride, min(stride * RADIX, size), stride)
            known = _encode(list(votes.items()))
            for distance in distances:
                self._links.send(self.ranks[(position + distance) % size], Kind.VOTE, known)
            senders = [self.ranks[position - distance] for distance in distances]
            for frame in self._links.receive(senders, Kind.VOTE).values():
                for other, ranks in _decode_votes(frame.payload):
                    votes.setdefault(other, set()).update(ranks)
            stride *= RADIX
        return votes


def _told(error: Exception) -> tuple[str, str, int | None]:
    """The type in `errors` that the other ranks raise for `error`, and its message."""
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return kind.__name__, str(error), getattr(error, "errno", None)
    return "PeerError", f"{type(error).__name__}: {error}", None


def differences(answers: Iterable[Answer[Any]]) -> list[str]:
    """A line for each key on which the answers, which are mappings, differ."""
    listed, lines = list(answers), []
    for key in dict.fromkeys(key for answer in listed for key in answer.value):
        sides: dict[str, list[int]] = {}
        for value, ranks in listed:
            sides.setdefault(str(value.get(key, "nothing")), []).extend(ranks)
        if len(sides) > 1:
            told = "; ".join(f"{name_ranks(ranks)}: {text}" for text, ranks in sides.items())
            lines.append(f"{key} - {told}")
    return lines
