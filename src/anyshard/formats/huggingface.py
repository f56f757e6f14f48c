"""Hugging Face models: safetensors files with or without an index, and the hub's cache."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from anyshard.errors import (
    CheckpointError,
    InvalidTypeError,
    InvalidValueError,
    MissingFileError,
    explained,
)
from anyshard.formats import safetensors
from anyshard.formats.files import inside, read_whole, remove
from anyshard.formats.folder import Draft
from anyshard.formats.stored import DTYPES, Stored, StoredBox, StoredTensor
from anyshard.geometry.box import Box
from anyshard.planner.batches import batches

SINGLE, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
WEIGHTS = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
MAX_JSON_BYTES = 100_000_000

_COMPANION = re.compile(
    r"(\w*config|tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|(vocab|merges)\.txt|\w+(\.bpe)?\.model|chat_template\.jinja",
    re.ASCII,
)
_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}\.safetensors")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Offsets(msgspec.Struct):
    saved_offsets: tuple[int, ...]


def read_index(index: str) -> dict[str, str]:
    """The path of the file that holds each tensor."""
    try:
        names = msgspec.json.decode(read_whole(index, MAX_JSON_BYTES), type=_Index).weight_map
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{index} is corrupt, or not an index of tensors: {error}") from None
    return {key: inside(os.path.dirname(index), name, index) for key, name in names.items()}


def read_files(location: str, files: Iterable[str]) -> Stored:
    """The tensors of safetensors files. Those that DCP wrote may each hold a box of a tensor."""
    stored = Stored(location, "safetensors")
    found: dict[str, list[tuple[str, StoredBox]]] = {}
    for file in files:
        header = safetensors.read_header(file)
        stored.files[file] = header.file
        try:
            text = header.metadata.get("DCP_SHARDING_INFO", "{}")
            places = msgspec.json.decode(text, type=dict[str, _Offsets])
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file} is corrupt: {error}") from None
        for (name, dtype, sizes), extent in header.items.items():
            box = Box(places[name].saved_offsets, sizes) if name in places else Box.whole(sizes)
            if name in found and (name not in places or found[name][0][0] != dtype):
                other = found[name][0][1].extent.file
                raise CheckpointError(f"{name!r} is in both {other} and {file}; name one file")
            found.setdefault(name, []).append((dtype, StoredBox(box, extent)))
    for name, parts in found.items():
        shape = tuple(map(max, zip(*(part.box.ends for _, part in parts), strict=False)))
        boxes = [part for _, part in parts if part.box.numel]
        stored.add(name, StoredTensor((name,), shape, parts[0][0], boxes, name), location)
    return stored


def cached_snapshot(folder: str) -> str:
    """The present snapshot of a `models--owner--name` folder of the hub's cache."""
    snapshots, main = os.path.join(folder, "snapshots"), os.path.join(folder, "refs", "main")
    if os.path.exists(main):
        return inside(snapshots, read_whole(main, 1024).decode(errors="replace").strip(), main)
    if len(names := os.listdir(snapshots)) != 1:
        raise CheckpointError(f"{snapshots} has {len(names)} snapshots; name one of them")
    return os.path.join(snapshots, names[0])


def download(repo: str, revision: str | None) -> str:
    """Fetches a model's weights and configuration into the hub's cache, and returns the folder."""
    absent = f"{repo} is not a file or folder here"
    try:
        import huggingface_hub as hub
    except ImportError:
        raise MissingFileError(f"{absent}; for the hub, install anyshard[hub]") from None
    try:
        for weights in ([SINGLE, INDEX, "model-*.safetensors"], ["pytorch_model*.bin*"]):
            patterns = [*weights, CONFIG, "generation_config.json"]
            folder = hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
            if any(os.path.exists(os.path.join(folder, name)) for name in WEIGHTS):
                return str(folder)
    except Exception as error:  # of whichever HTTP client the hub's library uses
        if (clearer := explained(error)) is not error:
            raise CheckpointError(f"cannot download {repo}: {clearer}") from error
        reason = str(error).strip().partition("\n")[0]
        raise MissingFileError(f"{absent}, and the hub did not give it: {reason}") from error
    raise MissingFileError(f"{absent}, and on the hub it has none of {', '.join(WEIGHTS)}")


def companions(source: str) -> dict[str, bytes]:
    """The configuration and the tokenizer's files in a folder, or just a configuration file."""
    if os.path.isdir(source):
        names = filter(_COMPANION.fullmatch, sorted(os.listdir(source)))
        files = {name: os.path.join(source, name) for name in names}
    else:
        files = {CONFIG: source}
    found = {name: read_whole(file, MAX_JSON_BYTES) for name, file in files.items()}
    try:
        if not isinstance(json.loads(found.get(CONFIG, b"{}")), dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{files[CONFIG]} is not a JSON configuration: {error}") from None
    return found


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "5GB" or "512MiB"."""
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
        if (nbytes := int(float(match[1]) * unit)) > 0:
            return nbytes
    raise InvalidValueError(f"a size is a number of bytes, or like '5GB' or '512MiB': got {size!r}")


def shards(items: Sequence[safetensors.Item], limit: int) -> dict[str, list[safetensors.Item]]:
    """The files of a model. A tensor above the limit has a file to itself."""
    for item in items:
        if DTYPES[item.dtype][1] is None:
            raise InvalidTypeError(f"{item.name!r} is {item.dtype}, which safetensors lacks")
    if not items:
        raise InvalidValueError("there is no tensor to write")
    groups = list(batches(items, lambda item: item.nbytes, limit))
    names = [f"model-{i + 1:05d}-of-{len(groups):05d}.safetensors" for i in range(len(groups))]
    return {
        name: sorted(group, key=lambda item: safetensors.widest_first(item.dtype))
        for name, group in zip(names if len(groups) > 1 else [SINGLE], groups, strict=True)
    }


def commit(
    draft: Draft, files: Mapping[str, list[safetensors.Item]], extras: Mapping[str, bytes]
) -> None:
    """Names the written `files`, in place of the folder's old weights.

    The old index goes first and the new one comes last, so that no reader sees a mix of the two.
    """
    small = dict(extras)
    if SINGLE not in files:
        items = {item: name for name, group in files.items() for item in group}
        index = {
            "metadata": {"total_size": sum(item.nbytes for item in items)},
            "weight_map": dict(sorted((item.name, name) for item, name in items.items())),
        }
        small[INDEX] = pretty(index)
    for name, data in small.items():
        draft.stage(name, data)
    old = {SINGLE} - files.keys()
    if os.path.exists(index_file := os.path.join(draft.folder, INDEX)):
        listed = map(os.path.basename, read_index(index_file).values())
        old |= set(filter(_SHARD.fullmatch, listed))
    for name in (INDEX, *old):
        remove(os.path.join(draft.folder, name))
    for name in dict.fromkeys([*extras, *files, *small]):
        draft.place(name)
    draft.publish()


def pretty(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
