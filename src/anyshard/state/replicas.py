"""Checks that ranks which hold the same box of a tensor hold the same bits."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import torch
import xxhash

from anyshard.comm.call import Answer, Call
from anyshard.errors import MismatchError, list_problems, name_ranks
from anyshard.geometry.box import Box
from anyshard.state.describe import GlobalTensor, LocalState
from anyshard.state.staging import Staging
from anyshard.state.walk import name_key

Digest = TypeVar("Digest", bound=Hashable)

_HEADLINE = "replicas differ, though a plain tensor means the same on every rank that passes it:"


def check_presumed_replicas(
    call: Call, local: LocalState, tensors: Mapping[str, GlobalTensor], headline: str = _HEADLINE
) -> None:
    """Compares the tensors that are replicas only because several ranks pass them. Collective."""
    keys = dict.fromkeys(tensor.owner for tensor in tensors.values() if tensor.is_presumed)
    if not keys:
        return
    staging = Staging()

    def digest_of(view: torch.Tensor) -> int:
        digest = xxhash.xxh3_64()
        for data in staging.stream(view):
            digest.update(data)
        return digest.intdigest()

    @torch.no_grad()
    def digests() -> dict[str, list[tuple[Box, int]]]:
        local.require_readable(keys)
        own = (key for key in keys if key in local.shards)
        return {k: [(box, digest_of(view)) for box, view in local.shards[k].boxes()] for k in own}

    answers = call.step(digests, dict[str, list[tuple[Box, int]]])
    agreed_digests(answers, headline, "{key} differs between ranks at {box} - ")


def agreed_digests(
    answers: Iterable[Answer[Mapping[str, Sequence[tuple[Box, Digest]]]]],
    headline: str,
    line: str = "{key} at {box} - ",
) -> list[tuple[str, Digest]]:
    """The key and digest of each distinct box, or an error that lists those whose ranks differ."""
    versions: dict[tuple[str, Box], dict[Digest, list[int]]] = {}
    for digests, ranks in answers:
        for key, boxes in digests.items():
            for box, digest in boxes:
                versions.setdefault((key, box), {}).setdefault(digest, []).extend(ranks)
    problems = [
        line.format(key=name_key(key), box=box)
        + " against ".join(map(name_ranks, list(seen.values())[:4]))
        for (key, box), seen in versions.items()
        if len(seen) > 1
    ]
    if problems:
        raise MismatchError(list_problems(headline, problems))
    return [(key, next(iter(seen))) for (key, _), seen in versions.items()]
