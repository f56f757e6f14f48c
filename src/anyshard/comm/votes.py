"""A vote: every rank learns what all the others said, in a logarithmic number of steps. No I/O.

In each step a rank sends all that it knows to the ranks at a few distances ahead of it, in a ring.
A step multiplies what it knows by `RADIX`, so 1,024 ranks need five steps, and each has 30 sockets.
Equal ballots travel once, with a bit for each rank that cast them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from anyshard import errors
from anyshard.errors import MismatchError, PeerError, list_problems, name_ranks

K = TypeVar("K")
T = TypeVar("T")
Ranks = tuple[int, ...]
Namer = Callable[[Iterable[int]], str]

RADIX = 4
CALL_BARRIER = "Call anyshard.barrier() on every rank, then go on from a point that all agree on"
SAME_STEPS = (
    "Every rank must take every step, or else all skip it. Ranks may run different numbers of "
    "micro-batches only with set_requires_gradient_sync(False) for all but their last"
)
DIFFERENT_CALLS = "ranks are in different calls, or disagree about which ranks take part:"


class Answer(NamedTuple, Generic[T]):
    """A value, and the ranks that gave it."""

    value: T
    ranks: list[int]


class Refusal(msgspec.Struct, array_like=True):
    """An exception on one rank, as the others are to raise it."""

    kind: str  # a class in `errors`
    text: str
    errno: int | None
    names_file_limit: bool = False

    @staticmethod
    def of(error: Exception) -> Refusal:
        for kind in type(error).__mro__:
            if kind.__module__ == errors.__name__:
                code, is_named = (
                    getattr(error, "errno", None),
                    getattr(error, "names_file_limit", False),
                )
                return Refusal(kind.__name__, str(error), code, is_named)
        return Refusal("PeerError", f"{type(error).__name__}: {error}", None)

    def error(self, label: str, ranks: list[int], name: Namer) -> Exception:
        return self.rebuilt(f"{label} failed on {name(ranks)}: {self.text}", ranks)

    def rebuilt(self, text: str, ranks: list[int]) -> errors.AnyshardError:
        kind = getattr(errors, self.kind)
        error: errors.AnyshardError = (
            kind(text, ranks) if issubclass(kind, PeerError) else kind(text)
        )
        if isinstance(error, OSError):
            error.errno = self.errno
        error.names_file_limit = self.names_file_limit
        return error


class VoteHeader(msgspec.Struct, array_like=True):
    """All that a rank says in a vote besides its value. It is usually the same on every rank."""

    label: str  # of the call
    step: int  # how many votes the call has taken
    terms: Mapping[str, str]  # which must be equal on all ranks
    refusal: Refusal | None
    history: tuple[int, int]  # of the calls that failed on this rank, in the group and above it
    desync_reason: str  # why this rank may have skipped a call, if it may
    epoch: int
    clock: int
    thread: str  # the kind of thread that calls; empty for the main one
    optimizer_steps: int | None = None


encode = msgspec.msgpack.Encoder().encode
_decode_header = msgspec.msgpack.Decoder(VoteHeader).decode
_decoders: dict[Any, Callable[[bytes], Any]] = {}
_decode_known = msgspec.msgpack.Decoder(dict[bytes, bytes]).decode


def steps(size: int) -> list[range]:
    """For each step among `size` ranks, the distances over which a rank sends and receives."""
    if 1 < size <= RADIX * RADIX // 2:  # as on one host, where a step costs more than a message
        return [range(1, size)]
    found, stride = [], 1
    while stride < size:
        found.append(range(stride, min(stride * RADIX, size), stride))
        stride *= RADIX
    return found


def as_bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8)


def positions(bits: int) -> list[int]:
    """The indices of the set bits of a mask, lowest first."""
    found = []
    while bits:
        found.append((bits & -bits).bit_length() - 1)
        bits &= bits - 1
    return found


class Tally:
    """The votes that one rank has heard so far.

    A ballot is a header's length, the header and a value. Bit i of a ballot's mask stands for the
    rank i places behind this one, which is `ranks[index]`.
    """

    def __init__(self, header: VoteHeader, value: Any, ranks: Ranks, index: int) -> None:
        self._ranks, self._index, data = ranks, index, encode(header)
        self._start = len(data).to_bytes(4) + data
        self._known = {self._start + encode(value): 1}
        self._message = b""

    def message(self) -> bytes:
        """What this rank sends in the next step."""
        self._message = encode({data: as_bytes(mask) for data, mask in self._known.items()})
        return self._message

    def add(self, messages: Iterable[tuple[int, bytes | bytearray]]) -> None:
        """Takes in a step's messages, each with the distance from which it came."""
        known, before = self._known, list(self._known.items())
        for distance, message in messages:
            theirs = before
            if message != self._message:
                theirs = [(d, int.from_bytes(mask)) for d, mask in _decode_known(message).items()]
            for data, mask in theirs:
                known[data] = known.get(data, 0) | mask << distance

    def is_unanimous(self) -> bool:
        """Whether all ranks have the same header."""
        start = self._start
        return len(self._known) == 1 or all([data.startswith(start) for data in self._known])  # noqa: C419

    def headers(self) -> list[Answer[VoteHeader]]:
        """Each different header, by lowest rank."""
        return self._parts(lambda data: data[4 : _end_of_header(data)], _decode_header)

    def values(self, kind: Any) -> list[Answer[Any]]:
        """Each different value, as the type `kind`, by lowest rank."""
        if (decode := _decoders.get(kind)) is None:
            decode = _decoders[kind] = msgspec.msgpack.Decoder(kind).decode
        return self._parts(lambda data: data[_end_of_header(data) :], decode)

    def _parts(
        self, part: Callable[[bytes], bytes], decode: Callable[[bytes], T]
    ) -> list[Answer[T]]:
        masks: dict[bytes, int] = {}
        for data, mask in self._known.items():
            key = part(data)
            masks[key] = masks.get(key, 0) | mask
        ranks, index = self._ranks, self._index
        if len(masks) == 1:
            return [Answer(decode(key), list(ranks))]
        once = (1 << len(ranks)) - 1  # the last step may go round the ring again
        found = [
            (sorted([ranks[index - i] for i in positions(m & once)]), d) for d, m in masks.items()
        ]
        return [Answer(decode(data), voters) for voters, data in sorted(found)]


def _end_of_header(ballot: bytes) -> int:
    return 4 + int.from_bytes(ballot[:4])


def out_of_step(headers: Sequence[Answer[VoteHeader]], name: Namer) -> MismatchError | None:
    """The error to raise if the ranks may not be at the same point of their program."""
    reasons = ranks_by_value((b.desync_reason, ranks) for b, ranks in headers if b.desync_reason)
    lines = [f"{name(ranks)}: {desync_reason}" for desync_reason, ranks in reasons.items()]
    if not lines and len(sides := ranks_by_value((b.history, ranks) for b, ranks in headers)) > 1:
        lines = [f"earlier calls ended differently on {' and on '.join(map(name, sides.values()))}"]
    counts = ranks_by_value((b.optimizer_steps, ranks) for b, ranks in headers)
    if not lines and len(counts.keys() - {None}) > 1:
        lines = [f"{name(ranks)}: after {n} optimizer steps" for n, ranks in counts.items()]
        lines.append(SAME_STEPS)
    if not lines:
        return None
    headline = f"the ranks may be out of step, so {headers[0].value.label} could mix their values"
    return MismatchError(list_problems(f"{headline}. {CALL_BARRIER}:", lines))


def objection(
    headers: Sequence[Answer[VoteHeader]], own: VoteHeader, name: Namer
) -> Exception | None:
    """The error to raise if a rank has refused, is in another call, or has other terms."""
    for header, ranks in headers:
        if header.refusal is not None:
            return header.refusal.error(own.label, ranks, name)
    if any(header.label != own.label or header.step != own.step for header, _ in headers):
        calls = ranks_by_value((f"{b.label}, vote {b.step}", ranks) for b, ranks in headers)
        lines = [f"{name(ranks)}: {call}" for call, ranks in calls.items()]
        return MismatchError(list_problems(DIFFERENT_CALLS, lines))
    if any(header.terms != own.terms for header, _ in headers):
        lines = differences(Answer(header.terms, ranks) for header, ranks in headers)
        return MismatchError(list_problems(f"ranks disagree about {own.label}:", lines))
    return None


def differences(answers: Iterable[Answer[Any]]) -> list[str]:
    """A line for each key on which the answers, which are mappings, differ."""
    listed, lines = list(answers), []
    for key in dict.fromkeys(key for answer in listed for key in answer.value):
        sides = ranks_by_value((str(value.get(key, "nothing")), ranks) for value, ranks in listed)
        if len(sides) > 1:
            told = "; ".join(f"{name_ranks(ranks)}: {text}" for text, ranks in sides.items())
            lines.append(f"{key} - {told}")
    return lines


def versions_by_key(claims: Iterable[tuple[K, T, list[int]]]) -> dict[K, dict[T, list[int]]]:
    """For each key, the values that ranks claim for it, each with those ranks."""
    by_key: dict[K, list[tuple[T, list[int]]]] = {}
    for key, value, ranks in claims:
        by_key.setdefault(key, []).append((value, ranks))
    return {key: ranks_by_value(pairs) for key, pairs in by_key.items()}


def ranks_by_value(pairs: Iterable[tuple[T, list[int]]]) -> dict[T, list[int]]:
    """Each distinct value, with all the ranks that gave it."""
    merged: dict[T, list[int]] = {}
    for value, ranks in pairs:
        merged.setdefault(value, []).extend(ranks)
    return merged
