"""Gives each rank back its own values of the buffers that differed between the ranks that saved."""

from __future__ import annotations

from dataclasses import replace

from anyshard.checkpoint.objects import rank_step
from anyshard.formats import buffer_records
from anyshard.formats.buffer_records import BufferRecords
from anyshard.formats.stored import Stored, key_of
from anyshard.rules import View


class RankBuffers:
    """Redirects one rank's reads, in a group of the size that saved. In another it does nothing."""

    def __init__(self, stored: Stored, records: BufferRecords, index: int, size: int) -> None:
        differing = records.differing if records.ranks == size else ()
        self._keys = {key for key, tensor in stored.tensors.items() if tensor.owner in differing}
        self._own_keys: dict[str, str] = {}
        for key in self._keys:
            tensor = stored.tensors[key]
            own_key = key_of((*buffer_records.RANKS, rank_step(index), tensor.owner))
            if (own := records.tensors.get(own_key)) is not None and own.shape == tensor.shape:
                self._own_keys[key] = own_key
        self.stored = stored  # with the ranks' own tensors, which it may read for others too
        if self._keys:
            self.stored = replace(stored, tensors=stored.tensors | records.tensors)

    def differs(self, view: View) -> bool:
        """Whether ranks may get different values for the view. All ranks give the same answer."""
        return bool(self._keys) and not self._keys.isdisjoint(view.sources)

    def own(self, view: View) -> View:
        """The view, with this rank's buffers in place of the first rank's."""
        box_maps = tuple((self._own_keys.get(key, key), box_map) for key, box_map in view.box_maps)
        return View(view.shape, box_maps)
