"""Rewrites a checkpoint of any format as ours or Hugging Face's, in one process, piece by piece."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from functools import lru_cache

import torch

from anyshard import settings
from anyshard.checkpoint import output_tensors
from anyshard.checkpoint.computed import with_transforms
from anyshard.checkpoint.read import Reader
from anyshard.formats import manifest, tree
from anyshard.formats.data_files import DataFile, Part
from anyshard.formats.entries import State, TensorEntry, ValueEntry
from anyshard.formats.model_writer import write_model
from anyshard.formats.safetensors import Item, widest_first
from anyshard.formats.stored import DTYPES, Path, Stored, key_of
from anyshard.formats.transactions import new_transaction
from anyshard.formats.write_plan import WriteAssignment
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.sharding import Sharding
from anyshard.move import host_staging
from anyshard.move.dtypes import named_dtype
from anyshard.planner.batches import batches
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.progress import Advance
from anyshard.rules import Rule, View
from anyshard.rules.transforms import real_sources
from anyshard.runtime import devices, memory

WINDOW_BYTES = 32 << 20


class Conversion:
    """A conversion of `stored`. Making it checks the rules, and reads no tensor yet."""

    def __init__(
        self, stored: Stored, rules: Sequence[Rule], dtype: str | None, float32: Container[str] = ()
    ) -> None:
        self._cast = cast = output_tensors.checked_dtype(dtype and named_dtype(dtype))
        uncast = _of_optimizers(stored)
        self._views, self.items, transforms = output_tensors.output_items(
            stored.tensors, rules, cast, uncast, float32
        )
        self._stored, self._has_rules = with_transforms(stored, transforms, ()), bool(rules)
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
        extras = output_tensors.with_dtype(extras, self.items, self._cast)

        def bytes_of(item: Item) -> Iterator[memoryview]:
            return self._bytes_of(reader, [(item.name, item.dtype, Box.whole(item.shape))], advance)

        with Reader(self._stored) as reader:
            return write_model(path, self.items, limit, extras, self._is_published(), bytes_of)

    def _is_published(self) -> bool:
        """Whether the result has a hub model's layout.

        With rules it is taken to have the in-memory one.
        """
        return self._stored.is_published and not self._has_rules

    def to_ours(self, path: str, limit: int, advance: Advance) -> list[str]:
        """Returns the names of the data files."""
        tensors = [
            TensorEntry(self._path(key), dtype, shape, tied_to=None if owner == key else owner)
            for (key, dtype, shape), owner in zip(self.items, self.owners.values(), strict=True)
        ]
        tree.assemble({key_of(entry.path): entry.path for entry in tensors}, self._stored.values)
        values = [ValueEntry(*value) for value in self._stored.values]
        groups = [
            sorted(parts, key=lambda part: widest_first(part.dtype))
            for parts in batches(self._parts(limit), lambda part: part.item.nbytes, limit)
        ]
        held: dict[str, list[tuple[int, Shape, Shape]]] = {}
        for number, parts in enumerate(groups):
            for part in parts:
                held.setdefault(part.key, []).append((number, *part.box))
        assignments = {key: WriteAssignment(_sharding(tuple(boxes))) for key, boxes in held.items()}
        state = State(tensors, values, {} if self._has_rules else self._stored.versions)
        content = manifest.new_content(state, assignments, {n: n for n in range(len(groups))})
        content.is_published = self._is_published()
        files = [
            DataFile(n, parts, manifest.paging(content), None) for n, parts in enumerate(groups)
        ]
        with (
            Reader(self._stored) as reader,
            new_transaction(path, settings.timeout()) as transaction,
        ):
            for number, (file, parts) in enumerate(zip(files, groups, strict=True)):
                data = self._bytes_of(reader, [(p.key, p.dtype, p.box) for p in parts], advance)
                place = transaction.site.data_file(number)
                content.files[number] = file.write(place, data, DEFAULT_BUFFER_BYTES)
            transaction.commit(content)
        return list(manifest.sizes(content))

    def _path(self, key: str) -> Path:
        """A renamed tensor stays in the dict that it was in, if its new key allows."""
        for source in list(real_sources(self._views[key], self._stored.transforms))[:1]:
            if key_of(path := self._stored.tensors[source].path) == key:
                return path
            if len(path) > 1 and key.startswith(prefix := f"{key_of(path[:-1])}."):
                return *path[:-1], key.removeprefix(prefix)
        return (key,)

    def _parts(self, limit: int) -> Iterator[Part]:
        """The boxes to write. A tensor above the limit is cut."""
        for number, (key, dtype, shape) in enumerate(self.items):
            if self.owners[key] == key and 0 not in shape:
                for box in Box.whole(shape).cut(max(limit // DTYPES[dtype][0], 1)):
                    yield Part(key, number, shape, dtype, box)

    def _bytes_of(
        self, reader: Reader, boxes: list[tuple[str, str, Box]], advance: Advance
    ) -> Iterator[memoryview]:
        for key, dtype, box in boxes:
            for out in stream(
                reader, self._views[key].window(box), named_dtype(dtype), self._buffer
            ):
                yield memory.bytes_of(out)
                advance(out.nbytes)


@lru_cache(maxsize=1024)
def _sharding(boxes: tuple[tuple[int, Shape, Shape], ...]) -> Sharding:
    return Sharding.from_boxes(boxes) if len(boxes) > 1 else Sharding.replicated(boxes[0][:1])


def stream(
    reader: Reader, view: View, dtype: torch.dtype, buffer: torch.Tensor, step: int = 0
) -> Iterator[torch.Tensor]:
    """A tensor in row-major order, `step` elements or a full `buffer` at a time."""
    whole = Box.whole(view.shape)
    if whole.numel:
        for box in whole.cut(step or len(buffer) // dtype.itemsize):
            reader.fill(view, box, out := host_staging.typed(buffer, 0, box.sizes, dtype))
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
