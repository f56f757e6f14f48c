"""A checkpoint under other names and shapes, whose boxes are parts of the stored ones."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from anyshard.formats.stored import Boxes, Extent, Stored, StoredBox, StoredTensor
from anyshard.geometry import strided
from anyshard.geometry.box import Box
from anyshard.geometry.box_map import DROPPED, BoxMap
from anyshard.rules import View


def viewed(stored: Stored, views: Mapping[str, View]) -> Stored:
    """Just these views of its tensors. Its format must have no checksums by block."""
    tensors = {
        key: StoredTensor(
            (key,), view.shape, stored.tensors[view.sources[0]].dtype, _ViewBoxes(stored, view), key
        )
        for key, view in views.items()
    }
    return replace(
        stored, tensors=tensors, values=[], versions={}, blocked={}, blocked_tensors={}, caveats=[]
    )


class _ViewBoxes(Boxes):
    def __init__(self, stored: Stored, view: View) -> None:
        self._stored, self._view = stored, view

    def __iter__(self) -> Iterator[StoredBox]:
        return self.touching(Box.whole(self._view.shape))

    def touching(self, region: Box) -> Iterator[StoredBox]:
        for key, box_map in self._view.box_maps:
            if (wanted := box_map.to_source(region)) is not None:
                source = self._stored.tensors[key]
                for part in source.boxes.touching(wanted):
                    box = box_map.to_target(part.box)
                    assert box is not None
                    yield StoredBox(
                        box, part.file, partial(_extent, part, box_map, source.itemsize)
                    )


def _extent(part: StoredBox, box_map: BoxMap, itemsize: int) -> Extent:
    """Of what the map takes of a stored box, with its strides in the order of the view's dims."""
    whole, taken = part.extent, part.box.intersect(box_map.source)
    assert taken is not None and not whole.block
    skipped = sum(map(operator.mul, taken.relative_to(part.box).offsets, whole.strides))
    strides = [1] * len(box_map.target.sizes)
    for dim, stride in zip(box_map.dims, whole.strides, strict=True):
        if dim != DROPPED:
            strides[dim] = stride
    nbytes = strided.span(taken.sizes, whole.strides) * itemsize
    return whole._replace(
        start=whole.start + skipped * itemsize, nbytes=nbytes, strides=tuple(strides)
    )
