"""Has few ranks ask a hub or an object store for what all of them need to open a checkpoint."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

import msgspec
import xxhash

from anyshard import settings
from anyshard.comm.call import Call, Ranks
from anyshard.errors import CheckpointError
from anyshard.formats import hub, manifest
from anyshard.formats.detect import open_checkpoint
from anyshard.formats.storage import Location, as_place, is_url, open_file, recording_in, storage_of
from anyshard.formats.storage.credentials import VARIABLES
from anyshard.formats.storage.recording import Recording
from anyshard.runtime.threads import in_thread

_HUB_VARIABLES = ("HF_", "HUGGINGFACE_", "HTTP_PROXY", "HTTPS_PROXY")


def agreed_place(call: Call, location: Location) -> str:
    """The path or URL at which all ranks are to look. A hub model is downloaded first. Collective.

    The first rank downloads it for all. If that can't reach the hub, one rank of each host tries.
    """
    answers = call.step(lambda: hub.hub_id(location), hub.HubId | None)
    if not all(model for model, _ in answers):  # a rank that lacks a folder may take it for an id
        with call.refusing():
            place = as_place(location)
        call.agree({"path": ascii(place)})
        return place
    call.agree({"path": ascii(location)})
    model = answers[0].value
    if len(call.ranks) == 1:
        return hub.download(model)
    failures: list[CheckpointError] = []

    def download() -> str:
        try:
            return hub.download(model)
        except hub.UnreachableError as error:
            failures.append(error)
            return ""

    if folder := _patiently(call, call.ranks[:1], download):
        return folder
    others = tuple(ranks[0] for ranks in _alike(call, _HUB_VARIABLES)[1:])
    if not (folder := _patiently(call, others, download)):
        call.gather(None, error=failures[0] if call.index == 0 else None)
    return folder


def _alike(call: Call, prefixes: tuple[str, ...]) -> list[list[int]]:
    """The ranks, grouped by their host and by their variables with these prefixes. Collective."""
    variables = sorted(item for item in os.environ.items() if item[0].upper().startswith(prefixes))
    digest = xxhash.xxh3_64_intdigest(ascii((socket.gethostname(), variables)).encode())
    return [ranks for _, ranks in call.gather(digest, int)]


def _patiently(call: Call, workers: Ranks, work: Callable[[], str]) -> str:
    """Has `workers` do `work`, which has deadlines of its own, however long it takes. Collective.

    Returns the first result that is not empty, if there is one.
    """
    outcome = in_thread(work, "download") if call.rank in workers else None

    def poll() -> str | None:
        if outcome is None:
            return ""
        return outcome.result() if futures.wait([outcome], settings.pause()).done else None

    while True:
        results = [result for result, _ in call.step(poll, str | None)]
        if None not in results:
            return next(filter(None, results), "")


def shared_headers(call: Call, place: str) -> Recording:
    """What the first rank has read to open a checkpoint in an object store. Collective.

    It is empty on a rank that does not see the same files there, which one rank of each host
    checks.
    """
    if not is_url(place) or len(call.ranks) == 1 or os.path.basename(place) == manifest.NAME:
        return Recording()

    def record() -> bytes:
        recording = Recording()
        with suppress(CheckpointError):  # which each rank then meets itself, unless it can read
            with recording_in(recording):
                is_ours = manifest.NAME in storage_of(place).names(place)
            if not is_ours:  # of which each rank reads just its own pages
                open_checkpoint(place, shared_only=True, recording=recording)
                return zlib.compress(msgspec.msgpack.encode(recording), 1)
        return b""

    data = call.step(lambda: b"" if call.index else record(), bytes)[0].value
    if not data:
        return Recording()
    recording = msgspec.msgpack.decode(zlib.decompress(data), type=Recording)
    (checker,) = [ranks[0] for ranks in _alike(call, VARIABLES) if call.rank in ranks]
    answers = call.step(lambda: call.rank != checker or not call.index or _holds(recording), bool)
    is_refuted = any(checker in ranks for holds, ranks in answers if not holds)
    return Recording() if is_refuted else recording


def _holds(recording: Recording) -> bool:
    """Whether this rank finds the same files, by their sizes and tags, and may read them."""
    own = Recording()
    try:
        with recording_in(own):
            for file in recording.unlisted:
                open_file(file).close()
            for folder in recording.listings:
                storage_of(folder).names(folder)
            for file in list(recording.reads)[:1]:
                open_file(file).read(0, 1)
    except CheckpointError:
        return False
    return (own.listings, own.unlisted) == (recording.listings, recording.unlisted)
