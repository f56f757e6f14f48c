"""`Call`: one collective call, in which ranks agree on what to do before any of them does it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from anyshard import errors
from anyshard.comm.links import Kind, Links
from anyshard.errors import MismatchError, list_problems, name_ranks

Ranks = tuple[int, ...]

RADIX = 32  # up to this many ranks talk directly; more talk in several steps

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode
_decode_votes = msgspec.msgpack.Decoder(list[tuple[bytes, list[int]]]).decode


class Answer(NamedTuple):
    value: Any
    ranks: list[int]


class Call:
    """A `gather` also sets two counters to the largest value that any rank has.

    `epoch` counts failed moves. `clock` orders calls, and is None until a gather has finished.
    """

    def __init__(
        self, links: Links | None, rank: int, ranks: Ranks, label: str, epoch: int = 0, now: int = 0
    ) -> None:
        self.rank, self.ranks, self.label, self.epoch = rank, ranks, label, epoch
        self.clock: int | None = None
        self._now = now
        self._links = links
        self._step = 0

    @property
    def is_direct(self) -> bool:
        """Whether a `gather` connects every rank with every other."""
        return len(self.ranks) <= RADIX

    def gather(self, value: Any, error: Exception | None = None) -> list[Answer]:
        """Each different `value` that the ranks pass, with who passed it, by lowest rank.

        Values are msgpack data: tuples come back as lists. If any rank passes an `error`, or is in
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
                kind = getattr(errors, refusal[0])
                raise kind(text, ranks) if issubclass(kind, errors.PeerError) else kind(text)
        if any(ballot[0] != heading for _, ballot in ballots):
            calls = [f"{name(r)}: {b[0][0]} among {b[0][2]} ranks" for r, b in ballots]
            headline = "ranks are in different calls, or disagree about which ranks take part:"
            raise MismatchError(list_problems(headline, calls))
        merged: dict[bytes, list[int]] = {}
        for ranks, ballot in ballots:
            merged.setdefault(ballot[3], []).extend(ranks)
        return [Answer(_decode(data), sorted(ranks)) for data, ranks in merged.items()]

    def agree(
        self, terms: Mapping[str, str], own: Any = None, error: Exception | None = None
    ) -> list[Answer]:
        """Raises on all ranks, showing the difference, unless they pass equal `terms`.

        `own` may differ, and is gathered.
        """
        answers = self.gather([terms, own], error)
        if any(answer.value[0] != terms for answer in answers):
            problems = differences([Answer(a.value[0], a.ranks) for a in answers])
            raise MismatchError(list_problems(f"ranks disagree about {self.label}:", problems))
        return [Answer(answer.value[1], answer.ranks) for answer in answers]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A block that every rank runs. If it raises on any, all raise."""
        try:
            yield
        except Exception as error:
            self.gather(None, error)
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


def _told(error: Exception) -> tuple[str, str]:
    """The type in `errors` that the other ranks raise for `error`, and its message."""
    for kind in type(error).__mro__:
        if kind.__module__ == errors.__name__:
            return kind.__name__, str(error)
    return "PeerError", f"{type(error).__name__}: {error}"


def differences(answers: Iterable[Answer]) -> list[str]:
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
