"""Rewrites a checkpoint of any format as ours or Hugging Face's, in one process, piece by piece."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from anyshard import settings
from anyshard.checkpoint import export
from anyshard.checkpoint.read import Reader, window
from anyshard.checkpoint.save import item_name
from anyshard.formats import huggingface, manifest, tree
from anyshard.formats.folder import Draft, data_file, partial_file
from anyshard.formats.safetensors import Item, Writer, widest_first
from anyshard.formats.stored import DTYPES, Path, Stored, key_of
from anyshard.geometry.box import Box
from anyshard.move.dtypes import named_dtype
from anyshard.planner.batches import batches
from anyshard.rules import Rule, View
from anyshard.runtime import devices, memory
from anyshard.state import staging

WINDOW_BYTES = 32 << 20

Advance = Callable[[int], object]  # is told each number of bytes done


class _StoredPart(NamedTuple):
    key: str
    box: Box
    item: Item


class Conversion:
    """A conversion of `stored`. Making it checks the rules, and reads no tensor yet."""

    def __init__(self, stored: Stored, rules: Sequence[Rule], dtype: str | None) -> None:
        self._stored = stored
        forms = {key: (tensor.shape, tensor.dtype) for key, tensor in stored.tensors.items()}
        cast = export.checked_dtype(dtype and named_dtype(dtype))
        self._views, self.items = export.shaped(forms, rules, cast, _of_optimizers(stored))
        self._buffer = torch.empty(WINDOW_BYTES, dtype=torch.uint8, device=devices.CPU)
        first: dict[object, str] = {}
        self.owners = {
            item.name: first.setdefault(self._origin(item), item.name) for item in self.items
        }

    def _origin(self, item: Item) -> object:
        return item.dtype, item.shape, self._views[item.name].origin(self._stored.tensors)

    def to_huggingface(
        self, path: str, limit: int, extras: dict[str, bytes], advance: Advance
    ) -> list[str]:
        """Returns the names of the weights' files. A tied tensor is written under each name."""
        files = huggingface.shards(self.items, limit)
        extras = export.with_dtype(extras, self.items)
        with Reader(self._stored) as reader, Draft(path, settings.timeout()) as draft:
            for name, items in files.items():
                parts = [_StoredPart(item.name, Box.whole(item.shape), item) for item in items]
                self._write(reader, partial_file(draft.folder, draft.token, name), parts, advance)
            huggingface.commit(draft, files, extras)
        return list(files)

    def to_ours(self, path: str, limit: int, advance: Advance) -> list[str]:
        """Returns the names of the data files."""
        tensors = {
            key: manifest.TensorEntry(
                self._path(key), dtype, shape, tied_to=None if owner == key else owner
            )
            for (key, dtype, shape), owner in zip(self.items, self.owners.values(), strict=True)
        }
        values = [manifest.ValueEntry(*value) for value in self._stored.values]
        content = manifest.Content([], list(tensors.values()), values)
        tree.assemble({key: entry.path for key, entry in tensors.items()}, self._stored.values)
        with Reader(self._stored) as reader, Draft(path, settings.timeout()) as draft:
            files = batches(self._boxes(limit), lambda part: part.item.nbytes, limit)
            for number, parts in enumerate(files):
                parts.sort(key=lambda part: widest_first(part.item.dtype))
                file = data_file(draft.folder, draft.token, number)
                writer = self._write(reader, file, parts, advance)
                content.files.append(manifest.FileEntry.of(file, writer.file))
                for (key, box, _), extent in zip(parts, writer.extents, strict=True):
                    tensors[key].boxes.append(manifest.BoxEntry.of(box, number, extent))
            draft.commit(content)
        return [entry.name for entry in content.files]

    def _path(self, key: str) -> Path:
        """A renamed tensor stays in the dict that it was in, if its new key allows."""
        for source in self._views[key].sources[:1]:
            if key_of(path := self._stored.tensors[source].path) == key:
                return path
            if len(path) > 1 and key.startswith(prefix := f"{key_of(path[:-1])}."):
                return *path[:-1], key.removeprefix(prefix)
        return (key,)

    def _boxes(self, limit: int) -> Iterator[_StoredPart]:
        """The boxes to write. A tensor above the limit is cut."""
        for key, dtype, shape in self.items:
            if self.owners[key] == key and 0 not in shape:
                for box in Box.whole(shape).cut(max(limit // DTYPES[dtype][0], 1)):
                    yield _StoredPart(key, box, Item(item_name(key, box, shape), dtype, box.sizes))

    def _write(
        self, reader: Reader, file: str, parts: list[_StoredPart], advance: Advance
    ) -> Writer:
        with Writer(file, [part.item for part in parts]) as writer:
            for key, box, item in parts:
                view = window(self._views[key], box)
                for out in stream(reader, view, named_dtype(item.dtype), self._buffer):
                    writer.write(memory.bytes_of(out))
                    advance(out.nbytes)
        return writer


def stream(
    reader: Reader, view: View, dtype: torch.dtype, buffer: torch.Tensor, step: int = 0
) -> Iterator[torch.Tensor]:
    """A tensor in row-major order, `step` elements or a full `buffer` at a time."""
    whole = Box.whole(view.shape)
    for box in whole.cut(step or len(buffer) // dtype.itemsize) if whole.numel else ():
        reader.fill(view, box, out := staging.typed(buffer, 0, box.sizes, dtype))
        yield out


def _of_optimizers(stored: Stored) -> set[str]:
    """The keys of optimizers' state, which is never cast: bfloat16 cannot count past 256 steps."""
    homes = {
        path[: path.index("param_groups")] for path, _ in stored.values if "param_groups" in path
    }
    return {
        key
        for key, tensor in stored.tensors.items()
        if any(tensor.path[: len(home)] == home for home in homes)
    }
