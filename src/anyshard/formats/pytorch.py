"""Finds the tensors in `torch.save` files and in folders of torch.distributed.checkpoint (DCP)."""

from __future__ import annotations

import functools
import operator
import os
from typing import Any

from anyshard.errors import CheckpointError
from anyshard.formats import pickles
from anyshard.formats.archive import Archive, note_file, parsing, stream_of
from anyshard.formats.storage import inside, open_file
from anyshard.formats.stored import (
    DTYPES,
    Extent,
    ListedBoxes,
    Path,
    Stored,
    StoredBox,
    StoredTensor,
    UnreadableError,
    key_of,
)
from anyshard.geometry.box import Box

DCP_METADATA = ".metadata"


def read_file(file: str) -> Stored:
    is_published = os.path.basename(file).startswith("pytorch_model")
    stored = Stored(file, "torch.save", is_published=is_published)
    archive = Archive.of_file(file, stored)
    if isinstance(state := archive.value, dict) and {"module", "param_shapes"} <= state.keys():
        _refuse_a_part_of_zero3(file, state)
    archive.add_to(stored, ())
    return stored


def _refuse_a_part_of_zero3(file: str, state: dict[str, Any]) -> None:
    tensors = state["module"].values() if isinstance(state["module"], dict) else ()
    if state["param_shapes"] and any(getattr(each, "shape", None) == (0,) for each in tensors):
        raise UnreadableError(
            f"{file} is one file of a ZeRO 3 checkpoint, and its own tensors are empty. Name the "
            f"folder instead: {os.path.dirname(file) or '.'}"
        )


def read_dcp(folder: str) -> Stored:
    stored, file = Stored(folder, "dcp"), os.path.join(folder, DCP_METADATA)
    with open_file(file) as raw, parsing(file):
        top = pickles.load(stream_of(raw, 0, raw.about.size), is_dcp=True)[0]
        if isinstance(top, pickles.BlockedObject):
            raise UnreadableError(top.refusal(file))
        metadata = top.state
        places = {
            (index.state["fqn"], pickles.sizes(index.state.get("offset") or ())): _place(
                info.state, stored, file
            )
            for index, info in metadata["storage_data"].items()
        }
        paths, lists = metadata.get("planner_data") or {}, set()
        for key, entry in metadata["state_dict_metadata"].items():
            path = tuple(paths.get(key, [key]))
            lists |= {path[:depth] for depth, step in enumerate(path) if isinstance(step, int)}
            if entry.name == "TensorStorageMetadata":
                stored.add(key_of(path), _dcp_tensor(key, path, entry.state, places), file)
            else:
                Archive(*places[key, ()]).add_to(stored, path)
        stored.values += [(path, []) for path in sorted(lists, key=len)]
    return stored


def _place(info: dict[str, Any], stored: Stored, metadata: str) -> tuple[str, int, int]:
    file = inside(stored.location, info["relative_path"], metadata)
    if info.get("transform_descriptors"):
        raise UnreadableError(f"{file} was written through a DCP extension, such as compression")
    note_file(stored, file)
    start, size = operator.index(info["offset"]), operator.index(info["length"])
    if min(start, size) < 0 or start + size > stored.files[file].size:
        raise CheckpointError(f"{file} is truncated: it ends before byte {start + size}")
    return file, start, size


def _dcp_tensor(
    key: str, path: Path, entry: dict[str, Any], places: dict[Any, tuple[str, int, int]]
) -> StoredTensor:
    properties = entry["properties"].state
    dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).data
    boxes = []
    for chunk in entry["chunks"]:
        box = Box(pickles.sizes(chunk.state["offsets"]), pickles.sizes(chunk.state["sizes"]))
        if 0 not in box.sizes:
            place = places[key, box.offsets]
            locate = functools.partial(_chunk_extent, place, box, dtype)
            boxes.append(StoredBox(box, place[0], functools.cache(locate)))
    if dtype not in DTYPES:
        raise ValueError(f"{key!r} has the dtype {dtype}")
    return StoredTensor(path, pickles.sizes(entry["size"]), dtype, ListedBoxes(boxes), key_of(path))


def _chunk_extent(place: tuple[str, int, int], box: Box, dtype: str) -> Extent:
    archive = Archive(*place)
    with parsing(place[0]):
        if (archive.value.shape, archive.value.dtype) != (box.sizes, dtype):
            raise ValueError(f"the chunk at byte {place[1]} is not what the metadata describes")
        return archive.extent(archive.value)
