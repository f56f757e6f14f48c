"""Reads another process's memory with `process_vm_readv`, where the kernel allows it.

It allows that where it would allow a debugger to attach. Nothing here changes that protection.
"""

from __future__ import annotations

import ctypes
import errno
import math
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anyshard.geometry import strided
from anyshard.geometry.box import Shape

_IOVEC = struct.Struct("PN")
_IOV_MAX = 1023  # runs in one call, on either side; a cut may leave a part of one more
_MOST_BYTES = 1 << 30  # in one call; the kernel stops short of 2 GiB

_readv: Any = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None)
if _readv is not None:
    _readv.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)
    _readv.restype = ctypes.c_ssize_t

_PROCESS_TOKEN = struct.Struct("<Q16s")
_token = ctypes.create_string_buffer(16)


def process_token() -> bytes:
    """An address in this process and the random bytes there, by which a reader knows it."""
    if not any(_token.raw):
        _token.raw = secrets.token_bytes(16)
    return _PROCESS_TOKEN.pack(ctypes.addressof(_token), _token.raw)


class StridedRuns(NamedTuple):
    """Strided memory, as runs of `run` bytes. The strides are in bytes."""

    address: int
    sizes: Shape
    strides: Shape
    run: int

    @staticmethod
    def of(address: int, sizes: Shape, strides: Shape, itemsize: int) -> StridedRuns:
        """From a tensor's sizes and strides."""
        return StridedRuns(address, *_as_runs(sizes, strides, itemsize))


@lru_cache(maxsize=4096)
def _as_runs(sizes: Shape, strides: Shape, itemsize: int) -> tuple[Shape, Shape, int]:
    dims, run = strided.trailing_run(sizes, strides)
    return tuple(sizes[:dims]), tuple(s * itemsize for s in strides[:dims]), run * itemsize


class Process:
    """The process at the other end of a Unix socket, which has sent its `process_token`."""

    def __init__(self, sock: socket.socket, process_token: bytes) -> None:
        self._pid = struct.unpack(
            "iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )[0]
        self._address, self._token = _PROCESS_TOKEN.unpack(process_token)
        self._seen = ctypes.create_string_buffer(len(self._token))

    def is_readable(self) -> bool:
        """Whether the kernel lets us read it now. In a container, its pid may mean another."""
        size = len(self._token)
        own, theirs = (
            StridedRuns(at, (), (), size) for at in (ctypes.addressof(self._seen), self._address)
        )
        try:
            self.read(own, theirs)
        except OSError:
            return False
        return bool(self._seen.raw == self._token)

    def read(self, own: StridedRuns, theirs: StridedRuns) -> None:
        """Fills `own` with the bytes of `theirs`, both in row-major order. Raises OSError."""
        if _readv is None:
            raise OSError(errno.ENOSYS, "this system has no process_vm_readv")
        for mine, their, nbytes in _vectors(own, theirs):
            counts = len(mine) // _IOVEC.size, len(their) // _IOVEC.size
            if (done := _readv(self._pid, mine, counts[0], their, counts[1], 0)) != nbytes:
                code = ctypes.get_errno() if done < 0 else errno.EFAULT
                raise OSError(code, f"process_vm_readv: {os.strerror(code)}")


def _vectors(own: StridedRuns, theirs: StridedRuns) -> Iterator[tuple[bytes, bytes, int]]:
    """For each system call: the two sides' arrays of `struct iovec`, and its number of bytes."""
    total = math.prod(own.sizes) * own.run
    step = min(_IOV_MAX * min(own.run, theirs.run), _MOST_BYTES)
    for start in range(0, total, step):
        stop = min(start + step, total)
        yield _runs(own, start, stop), _runs(theirs, start, stop), stop - start


@lru_cache(maxsize=256)
def _runs(region: StridedRuns, start: int, stop: int) -> bytes:
    """The runs that hold a region's bytes from `start` to `stop`, cut to those."""
    address, sizes, strides, run = region
    if not sizes:
        return _IOVEC.pack(address + start, stop - start)
    numbers = np.arange(start // run, -(-stop // run))
    table = np.empty((len(numbers), 2), np.int64)
    table[:] = address, run
    for size, stride in zip(sizes[:0:-1], strides[:0:-1], strict=True):
        numbers, index = np.divmod(numbers, size)
        table[:, 0] += index * stride
    table[:, 0] += numbers * strides[0]
    if start % run or stop % run:
        table[0] += start % run, -(start % run)
        table[-1, 1] -= -stop % run
    return table.tobytes()
