"""Reads another process's memory with `process_vm_readv`, where the kernel allows it.

It allows that where it would allow a debugger to attach. Nothing here changes that protection.
"""

from __future__ import annotations

import ctypes
import errno
import os
import secrets
import socket
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anyshard.geometry.box import Shape

_IOV_MAX = 1024  # runs in one call, on either side

_readv: Any = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None)
if _readv is not None:
    _readv.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)
    _readv.restype = ctypes.c_ssize_t

_BADGE = struct.Struct("<Q16s")
_token = ctypes.create_string_buffer(16)


def badge() -> bytes:
    """An address in this process and the random bytes there, by which a reader knows it."""
    if not any(_token.raw):
        _token.raw = secrets.token_bytes(16)
    return _BADGE.pack(ctypes.addressof(_token), _token.raw)


class Region(NamedTuple):
    """Strided memory, as runs of `run` bytes. The strides are in bytes."""

    address: int
    sizes: Shape
    strides: Shape
    run: int

    @staticmethod
    def of(address: int, sizes: Shape, strides: Shape, itemsize: int) -> Region:
        """From a tensor's sizes and strides."""
        return Region(address, *_as_runs(sizes, strides, itemsize))


@lru_cache(maxsize=4096)
def _as_runs(sizes: Shape, strides: Shape, itemsize: int) -> tuple[Shape, Shape, int]:
    dims, run = len(sizes), 1
    while dims and (sizes[dims - 1] == 1 or strides[dims - 1] == run):
        dims -= 1
        run *= sizes[dims]
    return tuple(sizes[:dims]), tuple(s * itemsize for s in strides[:dims]), run * itemsize


class Process:
    """The process at the other end of a Unix socket, which has sent its `badge`."""

    def __init__(self, sock: socket.socket, badge: bytes) -> None:
        self._pid = struct.unpack(
            "iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )[0]
        self._address, self._token = _BADGE.unpack(badge)
        self._seen = ctypes.create_string_buffer(len(self._token))

    def is_readable(self) -> bool:
        """Whether the kernel lets us read it now. In a container, its pid may mean another."""
        size = len(self._token)
        own, theirs = (
            Region(at, (), (), size) for at in (ctypes.addressof(self._seen), self._address)
        )
        try:
            self.read([own], [theirs])
        except OSError:
            return False
        return bool(self._seen.raw == self._token)

    def read(self, own: Sequence[Region], theirs: Sequence[Region]) -> None:
        """Fills `own` with the bytes of `theirs`, both in row-major order. Raises OSError."""
        if _readv is None:
            raise OSError(errno.ENOSYS, "this system has no process_vm_readv")
        for *vectors, nbytes, _ in _calls(tuple(own), tuple(theirs)):
            if (done := _readv(self._pid, *vectors, 0)) != nbytes:
                code = ctypes.get_errno() if done < 0 else errno.EFAULT
                raise OSError(code, f"process_vm_readv: {os.strerror(code)}")


@lru_cache(maxsize=256)
def _calls(own: tuple[Region, ...], theirs: tuple[Region, ...]) -> list[tuple[Any, ...]]:
    """For each system call: each side's vector and count, the bytes, and the vectors' arrays."""
    sides = [_runs(own), _runs(theirs)]
    ends = [np.cumsum(runs[:, 1]) for runs in sides]
    step = _IOV_MAX - 1  # a cut may leave a part of one more run
    cuts = sorted({0, int(ends[0][-1])}.union(*(e[step - 1 :: step].tolist() for e in ends)))
    if max(map(len, sides)) <= _IOV_MAX:
        cuts = [0, cuts[-1]]
    calls = []
    for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        a, b = (_between(runs, end, start, stop) for runs, end in zip(sides, ends, strict=True))
        calls.append((a.ctypes.data, len(a), b.ctypes.data, len(b), stop - start, (a, b)))
    return calls


def _runs(regions: Sequence[Region]) -> Any:
    """A row for each run: its address and its length, as in `struct iovec`."""
    tables = []
    for address, sizes, strides, run in regions:
        starts = np.array([address], np.int64)
        for size, stride in zip(sizes, strides, strict=True):
            starts = (starts[:, None] + np.arange(size) * stride).reshape(-1)
        tables.append(table := np.empty((len(starts), 2), np.int64))
        table[:, 0], table[:, 1] = starts, run
    return tables[0] if len(tables) == 1 else np.concatenate(tables)


def _between(runs: Any, ends: Any, start: int, stop: int) -> Any:
    """The runs that hold bytes `start` to `stop` of them all, cut to those."""
    if not start and stop == ends[-1]:
        return runs
    first, last = np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop, "left")
    part = runs[first : last + 1].copy()
    before = start - (ends[first] - runs[first, 1])
    part[0] += before, -before
    part[-1, 1] -= ends[last] - stop
    return part
