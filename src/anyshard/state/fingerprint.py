"""Fingerprints, which are the same under every sharding, and checks that replicas are equal.

A tensor's bytes are read as one huge integer, whose remainders by three primes are its residues.
That integer is the sum of each byte times 256 to the power of its position. So any box's share can
be worked out alone, and the shares add up to the same residues however the tensor is cut. Rows are
summed by a float64 matrix product, in which every value is an integer below 2**53, and so exact.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from anyshard.comm.call import Answer, Call
from anyshard.comm.votes import versions_by_key
from anyshard.comm.world import as_group, current_job
from anyshard.errors import (
    AnyshardError,
    InvalidValueError,
    MismatchError,
    list_problems,
    name_ranks,
)
from anyshard.geometry import strided
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.layout import IntArray, row_major_strides
from anyshard.move.checksums import host_checksum
from anyshard.move.dtypes import as_bits, dtype_name
from anyshard.move.host_staging import HostBuffer
from anyshard.move.shards import Shards
from anyshard.state.describe import GlobalTensor, LocalState, describe
from anyshard.state.walk import flatten, name_key

# Safe primes, so that the powers of 256 repeat only after 67 million bytes, and together never.
PRIMES = (134217323, 134216987, 134216543)
Residues = tuple[int, ...]
Shares = dict[str, list[tuple[Box, Residues]]]  # by key, the residues of each box
Digest = TypeVar("Digest", bound=Hashable)
ZERO: Residues = (0,) * len(PRIMES)

_MODULI = np.array(PRIMES, np.int64)[:, None]
_ROW = 1024  # digits of 16 bits, times weights of 27 bits, times this many, stay below 2**53
_HOST_DIGITS = 1 << 18  # at a time, to stay in the cache
_DEVICE_DIGITS = 1 << 24
_UNEQUAL = "replicas differ, though a plain tensor means the same on every rank that passes it:"


def fingerprint(value: Any, *, group: Any = None) -> Any:
    """A digest of a tensor's shape, dtype and bits; a dict of them for a module or a state dict.

    It never depends on the sharding, and gathers no data. It raises if replicas differ or values
    are partial. It catches accidents, but is not cryptographic.

    A sharded tensor's is collective among the ranks of its mesh, and a plain tensor's is this
    rank's own. With `group`, every rank of it calls, and gets the fingerprints of all the tensors
    that any of them passes, plain ones being replicas.
    """
    job = current_job()
    given = None if group is None else as_group(group)
    ranks = given and given.ranks
    with (given or job.group((job.rank,))).refusing("fingerprint"):
        local = LocalState(flatten(value), "value to fingerprint")
        if not isinstance(value, Mapping | list | tuple | torch.nn.Module):
            local.require_tensors()
    by_ranks: dict[tuple[int, ...], dict[str, Any]] = {ranks: {}} if ranks else {}
    for key, tensor in local.tensors.items():
        own = (job.rank,) if tensor.sharding is None else tuple(sorted(tensor.sharding.mesh.ranks))
        by_ranks.setdefault(ranks or own, {})[key] = local.leaves[key]
    found: dict[str, str] = {}
    bare: dict[str, str] = {}
    failure = None
    for members, leaves in sorted(by_ranks.items()):  # one order, whatever else each rank passes
        try:
            if job.rank in members and failure is not None:
                (given or job.group(members)).refuse("fingerprint", failure)
            elif job.rank in members:
                body = partial(_fingerprints, LocalState(leaves))
                digests, bare_keys = (given or job.group(members)).run("fingerprint", body)
                found, bare = found | digests, bare | bare_keys
        except AnyshardError as error:  # the ranks of the other meshes are waiting too
            failure = failure or error
    if failure is not None:
        raise failure
    for key in local.tensors.keys() - found.keys():
        raise InvalidValueError(
            f"rank {job.rank} is outside the mesh of {name_key(key)}. Call fingerprint on its "
            "ranks alone, or on more of them with group="
        )
    if "" in found and not isinstance(value, Mapping):
        return found[""]
    digests = {key: found[key] for key in (*local.tensors, *found)}
    if bare and len({bare.get(key, key) for key in digests}) == len(digests):
        return _WrappedFingerprints(digests, bare)
    return digests


class _WrappedFingerprints(dict[str, str]):
    """A wrapped module's fingerprints. Lookups and `==` accept keys with or without prefixes."""

    def __init__(self, digests: Mapping[str, str], bare_keys: Mapping[str, str]) -> None:
        super().__init__(digests)
        self._bare = {bare_keys.get(key, key): digest for key, digest in digests.items()}

    def __missing__(self, key: str) -> str:
        return self._bare[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._bare

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self._bare.get(key, default))

    def __eq__(self, other: object) -> bool:
        # If `other` is of this class too, the second test comes back here with the sides swapped.
        return dict.__eq__(self, other) is True or other == self._bare

    def __ne__(self, other: object) -> bool:
        return not self == other


def _fingerprints(local: LocalState, call: Call) -> tuple[dict[str, str], dict[str, str]]:
    """The fingerprint of each tensor that any rank passes, and the keys without their wrappers."""
    tensors, bare_keys, _ = describe(call, local, headline="cannot fingerprint:")[0]
    for key, tensor in tensors.items():
        if tensor.sharding.is_partial:
            raise InvalidValueError(
                f"{name_key(key)} has partial values ({tensor.sharding}), whose bits depend on how "
                "they are reduced; reshard() it first"
            )
    mine = [
        key
        for key in local.tensors
        if tensors[key].owner == key and call.rank in tensors[key].sharding.mesh
    ]

    def own_shares() -> Shares:
        local.require_readable(mine)
        return {key: shares(local.shards[key], tensors[key].shape) for key in mine}

    totals = add_up(call, own_shares, "replicas differ:")
    digests = {k: _digest(t.shape, t.dtype, totals.get(t.owner, ZERO)) for k, t in tensors.items()}
    return digests, bare_keys


def _digest(shape: Shape, dtype: torch.dtype, total: Residues) -> str:
    text = f"{dtype_name(dtype)} {list(shape)} {list(total)}"
    return xxhash.xxh3_128_hexdigest(text.encode())


def add_up(call: Call, own_shares: Callable[[], Shares], headline: str) -> dict[str, Residues]:
    """Each tensor's residues, from all the ranks' shares. Raises on all if replicas differ."""
    totals: dict[str, Residues] = {}
    answers = call.step(torch.inference_mode()(own_shares), Shares)
    for key, share in _agreed_digests(answers, headline):
        totals[key] = _add(totals.get(key, ZERO), share)
    return totals


def check_presumed_replicas(
    call: Call, local: LocalState, tensors: Mapping[str, GlobalTensor], headline: str = _UNEQUAL
) -> None:
    """Compares the tensors that are replicas only because several ranks pass them. Collective."""
    keys = dict.fromkeys(tensor.owner for tensor in tensors.values() if tensor.is_presumed)
    if not keys:
        return
    buffer = HostBuffer()

    def digests() -> dict[str, list[tuple[Box, int]]]:
        local.require_readable(keys)
        return {
            key: [(box, host_checksum(view, buffer)) for box, view in local.shards[key].boxes()]
            for key in keys
            if key in local.shards
        }

    answers = call.step(digests, dict[str, list[tuple[Box, int]]])
    _agreed_digests(answers, headline, "{key} differs between ranks at {box} - ")


def _agreed_digests(
    answers: Iterable[Answer[Mapping[str, Sequence[tuple[Box, Digest]]]]],
    headline: str,
    line: str = "{key} at {box} - ",
) -> list[tuple[str, Digest]]:
    """The key and digest of each distinct box, or an error that lists those whose ranks differ."""
    versions = versions_by_key(
        ((key, box), digest, ranks)
        for digests, ranks in answers
        for key, boxes in digests.items()
        for box, digest in boxes
    )
    problems = [
        line.format(key=name_key(key), box=box)
        + " against ".join(map(name_ranks, list(seen.values())[:4]))
        for (key, box), seen in versions.items()
        if len(seen) > 1
    ]
    if problems:
        raise MismatchError(list_problems(headline, problems))
    return [(key, next(iter(seen))) for (key, _), seen in versions.items()]


def _add(a: Residues, b: Residues) -> Residues:
    return tuple((x + y) % prime for x, y, prime in zip(a, b, PRIMES, strict=True))


def shares(shards: Shards, shape: Shape) -> list[tuple[Box, Residues]]:
    """Each local box's share: its term of the sum that is the tensor's fingerprint."""
    return [(box, residues(view, box, tuple(shape))) for box, view in shards.boxes()]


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
        total = _add(
            total, tuple(s * pow(256, position, p) for s, p in zip(share, PRIMES, strict=True))
        )
    return total


def _block_share(block: torch.Tensor, strides: Shape) -> list[int]:
    """The share of a block, as if it started at position 0. `strides` are global, in bytes."""
    sizes = tuple(block.shape)
    dims, run = strided.trailing_run(sizes, strides, block.itemsize)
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
