"""The arithmetic of fingerprints: a tensor's bytes, as one huge integer, modulo three primes.

That integer is the sum of each byte times 256 to the power of its position. So any box's share can
be worked out alone, and the shares add up to the same residues however the tensor is cut. Rows are
summed by a float64 matrix product, in which every value is an integer below 2**53, and so exact.
"""

from __future__ import annotations

import ctypes
import operator
from functools import lru_cache

import numpy as np
import torch
import xxhash

from anyshard.geometry.box import Box, Shape
from anyshard.geometry.layout import IntArray, row_major_strides
from anyshard.move.dtypes import as_bits
from anyshard.move.shards import Shards

# Safe primes, so that the powers of 256 repeat only after 67 million bytes, and together never.
PRIMES = (134217323, 134216987, 134216543)
Residues = tuple[int, ...]
ZERO: Residues = (0,) * len(PRIMES)

_MODULI = np.array(PRIMES, np.int64)[:, None]
_ROW = 1024  # digits of 16 bits, times weights of 27 bits, times this many, stay below 2**53
_HOST_DIGITS = 1 << 18  # at a time, to stay in the cache
_DEVICE_DIGITS = 1 << 24


def add(a: Residues, b: Residues) -> Residues:
    return tuple((x + y) % prime for x, y, prime in zip(a, b, PRIMES, strict=True))


def shares(shards: Shards, shape: Shape) -> list[tuple[Box, Residues]]:
    """The share of each box that this rank holds of a tensor."""
    return [(box, residues(view, box, tuple(shape))) for box, view in shards.boxes()]


def checksum(shards: Shards) -> int:
    """Changes when this rank's bytes do. Faster than a fingerprint, but tied to the sharding."""
    digest = xxhash.xxh3_128()
    for part in (part for part in shards.parts if part.numel()):
        if part.is_cpu and part.is_contiguous() and not (part.is_conj() or part.is_neg()):
            digest.update((ctypes.c_char * part.nbytes).from_address(part.data_ptr()))
        else:
            digest.update(repr(residues(part.detach(), Box.whole(part.shape), part.shape)).encode())
    return digest.intdigest()


def residues(
    view: torch.Tensor, box: Box, shape: Shape, dtype: torch.dtype | None = None
) -> Residues:
    """The share of `view`, which holds `box` of a tensor of `shape`, after a cast to `dtype`."""
    dtype = dtype or view.dtype
    strides = tuple(stride * dtype.itemsize for stride in row_major_strides(shape))
    on_host = view.device.type in ("cpu", "mps")  # which has no float64
    digits = _HOST_DIGITS if on_host else _DEVICE_DIGITS
    total = ZERO
    for block in Box.whole(box.sizes).cut(2 * digits // dtype.itemsize):
        values = as_bits(view[block.slices].to(dtype)).resolve_conj().resolve_neg()
        share = _block_share(values.cpu() if on_host else values, strides)
        position = sum(map(operator.mul, block.shifted(box.offsets).offsets, strides))
        total = add(
            total, tuple(s * pow(256, position, p) for s, p in zip(share, PRIMES, strict=True))
        )
    return total


def _block_share(block: torch.Tensor, strides: Shape) -> list[int]:
    """The share of a block, as if it started at position 0. `strides` are global, in bytes."""
    sizes, dims, run = tuple(block.shape), block.ndim, block.itemsize
    while dims and (strides[dims - 1] == run or sizes[dims - 1] == 1):
        dims -= 1  # this dim's elements follow each other in the global tensor
        run *= sizes[dims]
    width = 2 - run % 2  # of a digit, in bytes
    data = block.reshape(-1, run // block.itemsize)
    if data.stride(1) != 1 or (
        block.itemsize < width and (data.storage_offset() | data.stride(0)) % 2
    ):
        data = data.clone(memory_format=torch.contiguous_format)
    data = data.view(torch.uint16 if width == 2 else torch.uint8)
    # Each run becomes rows of equal length, the last one padded with zeros.
    count = -(-data.shape[1] // _ROW)
    length = -(-data.shape[1] // count)
    rows = torch.empty((len(data), count * length), dtype=torch.float64, device=data.device)
    rows[:, : data.shape[1]] = data
    if count * length > data.shape[1]:
        rows[:, data.shape[1] :] = 0
    sums = _digit_weights(width, length, data.device) @ rows.view(-1, length).T
    weights = _row_weights((*sizes[:dims], count), (*strides[:dims], length * width))
    terms = sums.cpu().numpy().astype(np.int64) % _MODULI * weights % _MODULI
    share: list[int] = terms.sum(axis=1).tolist()
    return share


def _powers(step: int, count: int) -> IntArray:
    """256 ** (step * i) for i below `count`, modulo each prime."""
    powers = np.ones((len(PRIMES), 1), np.int64)
    while powers.shape[1] < count:
        leap = np.array([[pow(256, step * powers.shape[1], prime)] for prime in PRIMES])
        powers = np.hstack([powers, powers * leap % _MODULI])
    return powers[:, :count]


@lru_cache(maxsize=256)
def _digit_weights(width: int, length: int, device: torch.device) -> torch.Tensor:
    return torch.tensor(_powers(width, length), dtype=torch.float64, device=device)


@lru_cache(maxsize=32)
def _row_weights(sizes: Shape, strides: Shape) -> IntArray:
    weights = np.ones((len(PRIMES), 1), np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        outer = weights[:, :, None] * _powers(stride, size)[:, None, :]
        weights = outer.reshape(len(PRIMES), -1) % _MODULI
    return weights
