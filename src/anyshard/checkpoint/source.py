"""Opens a checkpoint on all ranks of a call, of which only some may be able to read it."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash

from anyshard.checkpoint.fetching import agreed_place, shared_headers
from anyshard.comm.call import Answer, Call, Ranks
from anyshard.comm.votes import ranks_by_value
from anyshard.errors import (
    CheckpointError,
    MismatchError,
    MissingFileError,
    list_problems,
    name_ranks,
)
from anyshard.formats import buffer_records, huggingface, manifest, tree
from anyshard.formats.buffer_records import BufferRecords
from anyshard.formats.detect import home_of, open_checkpoint
from anyshard.formats.files import Files
from anyshard.formats.storage import Location, is_url, open_file, read_whole, storage_of
from anyshard.formats.stored import Extent, ListedBoxes, Path, Stored, StoredFile, StoredTensor
from anyshard.geometry.box import Shape

_HEADER_BYTES = 1 << 20  # that each rank checks, of headers that a load doesn't need
_CHUNK_BYTES = 64 << 20  # of files whose copies are compared
_CHUNKS_PER_VOTE = 16


class Source(NamedTuple):
    """A checkpoint that the ranks of a call have opened together."""

    stored: Stored  # with no boxes, on a rank that is not among the `readers`
    readers: Ranks
    is_one_copy: bool  # whether they all read the very same files
    companions: dict[str, bytes]  # the configuration files beside a hub model's weights
    buffers: BufferRecords = BufferRecords()


WantsOthers = Callable[[Collection[str]], bool]  # given the keys of the saved `PerRank` state
Opener = Callable[[Call, WantsOthers], Source]


class _FileSignature(msgspec.Struct, array_like=True):
    """What a rank finds at the path."""

    contents: str  # equal for checkpoints that may be the same
    identities: list[str]  # of the files that no checksum vouches for


class _Catalog(msgspec.Struct, array_like=True):
    """What a rank that cannot read a checkpoint is told about it."""

    tensors: dict[str, tuple[Path, Shape, str, str]]
    sizes: dict[str, int]
    fields: dict[str, Any]


_FIELDS = (
    *("location", "format", "values", "versions"),
    *("blocked", "blocked_tensors", "caveats", "is_published", "weights_key"),
)


def open_together(
    call: Call,
    location: Location,
    wants_others: WantsOthers = lambda _: False,
) -> Source:
    """Raises on all ranks unless some can read the checkpoint, and those see the same. Collective.

    Each rank's `Stored` has its own `PerRank` state. All have all ranks' if on any of them
    `wants_others` says so, given the keys of such state.
    """
    place = agreed_place(call, location)
    recording = shared_headers(call, place)
    found: list[Stored] = []
    failures: list[CheckpointError] = []

    def look() -> _FileSignature | None:
        try:
            stored = open_checkpoint(place, shared_only=True, recording=recording)
            identities = _identities(stored)
            signature = _FileSignature(_contents(stored), identities)
        except CheckpointError as error:
            if not isinstance(error, MissingFileError) and error.errno != errno.EACCES:
                raise
            failures.append(error)
            return None
        found.append(stored)
        return signature

    signatures = [
        answer for answer in call.step(look, _FileSignature | None) if answer.value is not None
    ]
    if not signatures:
        call.gather(None, error=failures[0])
    readers = tuple(sorted(rank for _, ranks in signatures for rank in ranks))
    if len({signature.contents for signature, _ in signatures}) > 1:
        raise _differing(
            str(location), [Answer(signature.contents, ranks) for signature, ranks in signatures]
        )
    some_cannot_read = len(readers) < len(call.ranks)
    counts = tree.per_rank_counts(found[0].values) if found else {}
    keys = [key for key in counts if not key.startswith(buffer_records.ROOT)]
    every_rank = some_cannot_read or (
        keys and any(v for v, _ in call.step(lambda: wants_others(keys), bool))
    )

    def check() -> tuple[_Catalog | None, list[str]]:
        if not found:
            return None, []
        stored, turn = found[0], readers.index(call.rank)
        if stored.format in (manifest.FORMAT, "dcp") or not is_url(place):  # or it has opened each
            Files(stored).check(list(stored.files)[turn :: len(readers)], _HEADER_BYTES)
        differing = stored.check_ranks(turn, len(readers))
        if every_rank:
            stored.add_own_states(None)
        elif len(call.ranks) in counts.values():
            stored.add_own_states([call.index])
        return _catalog(stored) if some_cannot_read and not turn else None, differing

    checked = [value for value, _ in call.step(check, tuple[_Catalog | None, list[str]])]
    stored = found[0] if found else _stand_in(next(catalog for catalog, _ in checked if catalog))
    stored.leave_out_differing({key for _, differing in checked for key in differing})
    if len(signatures) > 1 and stored.format != manifest.FORMAT:
        _compare_copies(call, stored, signatures)
    companions: dict[str, bytes] = {}
    if stored.format != "dcp" and (stored.format != manifest.FORMAT or stored.is_published):
        answers = call.step(
            lambda: _companions(stored) if call.rank == readers[0] else {}, dict[str, bytes]
        )
        companions = {name: data for some, _ in answers for name, data in some.items()}
    stored, buffers = buffer_records.split(stored)
    return Source(stored, readers, len(signatures) == 1, companions, buffers)


def _companions(stored: Stored) -> dict[str, bytes]:
    files = {name: os.path.join(home_of(stored), name) for name in huggingface.SETTINGS}
    return {
        name: read_whole(file, huggingface.MAX_JSON_BYTES)
        for name, file in files.items()
        if storage_of(file).exists(file)
    }


def _contents(stored: Stored) -> str:
    """A checksum of all that is known about a checkpoint before its tensors are read."""
    if stored.checksum:
        return stored.checksum
    tensors = {key: (t.shape, t.dtype, t.owner) for key, t in stored.tensors.items()}
    sizes = [file.size for file in stored.files.values()]
    return xxhash.xxh3_64_hexdigest(repr((tensors, sizes, stored.values)).encode(errors="replace"))


def _identities(stored: Stored) -> list[str]:
    """Of the files to compare between hosts. In our format the manifest covers the rest."""
    if stored.format == manifest.FORMAT:
        return [_identity(os.path.join(stored.location, manifest.NAME), None)]
    return [_identity(path, about) for path, about in stored.files.items()]


def _identity(path: str, known: StoredFile | None) -> str:
    with open_file(path, known) as file:
        return xxhash.xxh3_64_hexdigest(file.identity().encode())


def _differing(what: str, answers: Sequence[Answer[Any]]) -> MismatchError:
    sides = ranks_by_value(answers)
    headline = (
        f"{what} is not the same on all hosts, or was replaced as they opened it. Make the copies "
        "equal, or delete the wrong ones, whose ranks the others will then serve:"
    )
    lines = [f"{name_ranks(ranks)}: version {i}" for i, ranks in enumerate(sides.values(), 1)]
    return MismatchError(list_problems(headline, lines))


def _compare_copies(
    call: Call, stored: Stored, signatures: Sequence[Answer[_FileSignature]]
) -> None:
    """Compares files that have no checksums. The ranks of each copy share its reading."""
    sharers = next((ranks for _, ranks in signatures if call.rank in ranks), [])
    stride = _CHUNKS_PER_VOTE * min(len(ranks) for _, ranks in signatures)
    with Files(stored) as files:
        for number, (file, about) in enumerate(stored.files.items()):
            if len({signature.identities[number] for signature, _ in signatures}) == 1:
                continue
            starts = range(0, about.size, _CHUNK_BYTES)
            for some in (starts[at : at + stride] for at in range(0, len(starts), stride)):
                own = some[sharers.index(call.rank) :: len(sharers)] if sharers else ()
                answers = call.step(lambda: sum(_hashes(files, file, about, own)) % 2**63, int)  # noqa: B023
                sums = {rank: value for value, ranks in answers for rank in ranks}
                totals = [
                    Answer(sum(map(sums.__getitem__, by)) % 2**63, by) for _, by in signatures
                ]
                if len({total for total, _ in totals}) > 1:
                    raise _differing(file, totals)


def _hashes(files: Files, file: str, about: StoredFile, starts: Sequence[int]) -> Iterator[int]:
    for start in starts:
        digest = xxhash.xxh3_64(seed=start)
        for piece in files.scan(Extent(file, start, min(_CHUNK_BYTES, about.size - start), ())):
            digest.update(piece)
        yield digest.intdigest()


def _catalog(stored: Stored) -> _Catalog:
    return _Catalog(
        {key: (t.path, t.shape, t.dtype, t.owner) for key, t in stored.tensors.items()},
        {file: about.size for file, about in stored.files.items()},
        {name: getattr(stored, name) for name in _FIELDS},
    )


def _stand_in(catalog: _Catalog) -> Stored:
    stored = Stored(**catalog.fields)
    stored.values = [(tuple(path), value) for path, value in stored.values]
    stored.files = {file: StoredFile(size) for file, size in catalog.sizes.items()}
    for key, (path, shape, dtype, owner) in catalog.tensors.items():
        stored.tensors[key] = StoredTensor(path, shape, dtype, ListedBoxes([]), owner)
    return stored
