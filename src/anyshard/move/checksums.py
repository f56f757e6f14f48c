"""Checksums of a local tensor's bits. They catch accidents, and are not cryptographic.

Unlike a fingerprint, a checksum depends on how a tensor is sharded, and is faster for that.
"""

from __future__ import annotations

import torch
import xxhash

from anyshard.move.host_staging import HostBuffer

_WORDS_AT_A_TIME = 1 << 20  # bounds the temporary memory on an accelerator
_WORD_TYPES = {4: torch.int32, 2: torch.int16, 1: torch.uint8}
_SCRAMBLER = 0x5851F42D4C957F2D  # any large odd number
_SAMPLE_ELEMENTS = 4096


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a few thousand of a plain tensor's elements, spread over each of its dims."""
    count = max(int(_SAMPLE_ELEMENTS ** (1 / max(sum(size > 1 for size in tensor.shape), 1))), 1)
    return tensor[tuple(slice(None, None, max(size // count, 1)) for size in tensor.shape)]


def host_checksum(tensor: torch.Tensor, buffer: HostBuffer | None = None) -> int:
    """A checksum that is the same whichever device the tensor is on. It reads it on the host."""
    digest = xxhash.xxh3_64()
    if tensor.numel() and not tensor.is_meta:
        with torch.no_grad():
            for data in (buffer or HostBuffer()).stream(tensor):
                digest.update(data)
    return digest.intdigest() >> 1  # so that it fits in an int64


def checksum(tensor: torch.Tensor) -> int:
    """A checksum that is computed where the tensor is. The host waits for an accelerator."""
    return host_checksum(tensor) if tensor.is_cpu else int(queued_checksum(tensor))


@torch.no_grad()
def queued_checksum(tensor: torch.Tensor) -> torch.Tensor:
    """As `checksum`, but as a tensor with no dims on the same device, so the host does not wait."""
    if tensor.is_cpu or tensor.is_meta:
        return torch.tensor(host_checksum(tensor), device="cpu")
    dense = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    words = dense.view(_WORD_TYPES[min(tensor.itemsize, 4)])
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for start in range(0, len(words), _WORDS_AT_A_TIME):
        chunk = words[start : start + _WORDS_AT_A_TIME]
        # Each position has a scrambled odd weight. A plain sum would miss reordered elements.
        weights = torch.arange(start + 1, start + 1 + len(chunk), device=tensor.device)
        weights.mul_(_SCRAMBLER).bitwise_xor_(weights >> 29).mul_(_SCRAMBLER).bitwise_or_(1)
        total += weights.mul_(chunk).sum()
    return total
