"""Finds the buffers in which a rank differs from the first, as BatchNorm's statistics do."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from anyshard.comm.call import Call
from anyshard.move.checksums import checksum, host_checksum, sample_of
from anyshard.move.dtypes import dtype_name
from anyshard.move.host_staging import HostBuffer

MAX_DESCRIBED_BYTES = 4 << 20  # a larger buffer that is not saved is not worth reading at each save


def described_part(buffer: torch.Tensor) -> torch.Tensor:
    """What a save takes the checksum of, for a buffer that it does not store."""
    return buffer if buffer.nbytes <= MAX_DESCRIBED_BYTES else sample_of(buffer)


def describe_bits(tensor: torch.Tensor, staging: HostBuffer | None = None) -> str:
    """A plain tensor's dtype and shape, a space, and a checksum that is the same on any device."""
    shape = "x".join(map(str, tensor.shape))
    return f"{dtype_name(tensor.dtype)}[{shape}] {host_checksum(tensor.detach(), staging):x}"


def compare_with_first(
    call: Call, buffers: Mapping[str, torch.Tensor]
) -> tuple[dict[str, str], list[str], list[str]]:
    """Compares each of this rank's buffers with that of the first rank that has it. Collective.

    Returns the first ranks' `describe_bits` by key, the keys that differ on any rank, and those
    that differ on this one. Only first ranks send checksums, so the votes stay small.
    """
    holders = call.agree_on_large({}, list(buffers), list[str])
    first_ranks: dict[str, int] = {}
    for keys, ranks in holders:
        for key in keys:
            first_ranks.setdefault(key, ranks[0])
    with call.refusing():
        staging = HostBuffer()
        own = {
            # An accelerator checks a large one itself. Across kinds of device it may then seem to
            # differ, which only stores a needless copy.
            key: describe_bits(tensor, staging)
            if tensor.nbytes <= MAX_DESCRIBED_BYTES
            else f"{checksum(tensor.detach()):x}"
            for key, tensor in buffers.items()
        }
    led = {key: bits for key, bits in own.items() if first_ranks[key] == call.rank}
    firsts = {k: v for said, _ in call.gather(led, dict[str, str]) for k, v in said.items()}
    here = [key for key in own if own[key] != firsts[key]]
    masks = [mask for mask, _ in call.gather(_as_mask(here, firsts), bytes)]
    union = 0
    for mask in masks:
        union |= int.from_bytes(mask)
    return firsts, [key for bit, key in enumerate(firsts) if union >> bit & 1], here


def _as_mask(chosen: Collection[str], keys: Collection[str]) -> bytes:
    """A bit for each of `keys`, which is set for the chosen ones."""
    wanted = set(chosen)
    mask = sum(1 << bit for bit, key in enumerate(keys) if key in wanted)
    return mask.to_bytes(len(keys) // 8 + 1)
