"""Encodes the difference between two messages as a patch, in the shortest of three forms.

| form | after the header |
| --- | --- |
| whole | the new bytes |
| sparse | the changed elements; a count for each 65,536 elements; each change's place in those |
| dense | the changed elements; a bit for each element |
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]

_HEADER = struct.Struct("<BBxxI")  # the form, an element's size, and how many changed
_WHOLE, _SPARSE, _DENSE = range(3)
_PAGE = 1 << 16


def encode(new: Bytes, old: Bytes | None, itemsize: int) -> bytes:
    """The patch that turns the old bytes into the new. `itemsize` is 1, 2, 4 or 8."""
    if old is new:
        return _HEADER.pack(_DENSE, itemsize, 0)
    whole: list[Any] = [_HEADER.pack(_WHOLE, 1, 0), new]
    if old is None:
        return b"".join(whole)
    elements = new.view(f"<u{itemsize}")
    differs = elements != old.view(elements.dtype)
    count, pages = int(np.count_nonzero(differs)), -(-len(elements) // _PAGE)
    sparse, dense = 4 * pages + 2 * count, -(-len(elements) // 8)
    if count * itemsize + min(sparse, dense) >= len(new):
        return b"".join(whole)
    places = np.flatnonzero(differs)
    where: list[Any] = [np.packbits(differs)]
    if sparse < dense:
        counts = np.diff(np.searchsorted(places, np.arange(pages + 1) * _PAGE))
        where = [counts.astype("<u4"), places.astype("<u2")]
    header = _HEADER.pack(_SPARSE if sparse < dense else _DENSE, itemsize, count)
    return b"".join([header, elements[places].data, *where])


def apply(patch: bytearray, old: Bytes) -> None:
    """Changes `old` in place. A patch that doesn't fit raises ValueError or IndexError."""
    form, itemsize, count = _HEADER.unpack_from(patch)
    rest = np.frombuffer(patch, np.uint8, offset=_HEADER.size)
    if form == _WHOLE:
        old[:] = rest.reshape(old.shape)
    elif count:
        elements, where = old.view(f"<u{itemsize}"), rest[count * itemsize :]
        if form == _SPARSE:
            pages = -(-len(elements) // _PAGE)
            counts = where[: 4 * pages].view("<u4")
            if counts.sum() != count:
                raise ValueError("a patch's counts don't add up")
            places = np.repeat(np.arange(pages) * _PAGE, counts) + where[4 * pages :].view("<u2")
        else:
            places = np.flatnonzero(np.unpackbits(where, count=len(elements)).view(np.bool_))
        elements[places] = rest[: count * itemsize].view(elements.dtype)
