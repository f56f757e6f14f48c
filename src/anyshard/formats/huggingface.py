"""Hugging Face folders: safetensors files with or without an index, and what lies beside them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from anyshard.errors import CheckpointError, InvalidTypeError, InvalidValueError
from anyshard.formats import safetensors
from anyshard.formats.storage import for_each_file, inside, read_whole, storage_of
from anyshard.formats.stored import DTYPES, ListedBoxes, OneBox, Stored, StoredBox, StoredTensor
from anyshard.formats.transactions.base import ModelFiles, SaveTransaction
from anyshard.geometry.box import Box
from anyshard.planner.batches import batches

SINGLE, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
WEIGHTS = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
DIFFUSERS = "diffusion_pytorch_model.safetensors"
DIFFUSERS_CLASS = "_class_name"  # the entry of config.json that only diffusers writes
GENERATION = "generation_config.json"
SETTINGS = (CONFIG, GENERATION, ADAPTER_CONFIG)
MAX_JSON_BYTES = 100_000_000

_COMPANION = re.compile(
    r"(\w*config|tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|(vocab|merges)\.txt|\w+(\.bpe)?\.model|chat_template\.jinja",
    re.ASCII,
)
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?")


class _WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _Offsets(msgspec.Struct):
    saved_offsets: tuple[int, ...]


def read_index(index: str) -> dict[str, str]:
    """The path of the file that holds each tensor."""
    try:
        names = msgspec.json.decode(read_whole(index, MAX_JSON_BYTES), type=_WeightIndex).weight_map
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{index} is corrupt, or not an index of tensors: {error}") from None
    return {key: inside(os.path.dirname(index), name, index) for key, name in names.items()}


def read_files(location: str, files: Sequence[str]) -> Stored:
    """The tensors of safetensors files. Those that DCP wrote may each hold a box of a tensor."""
    stored = Stored(location, "safetensors", is_published=True)
    homes: dict[str, str] = {}
    parts: dict[str, list[StoredBox]] = {}
    for file, header in zip(files, for_each_file(safetensors.read_header, files), strict=True):
        stored.files[file] = header.file
        stored.blocked |= header.blocked
        stored.blocked_tensors |= dict.fromkeys(header.blocked, "")
        stored.is_published &= header.is_published
        try:
            text = header.metadata.get("DCP_SHARDING_INFO", "{}")
            places = msgspec.json.decode(text, type=dict[str, _Offsets])
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file} is corrupt: {error}") from None
        for (name, dtype, sizes), extent in header.items.items():
            if name in homes and not (
                name in places and name in parts and stored.tensors[name].dtype == dtype
            ):
                raise CheckpointError(
                    f"{name!r} is in both {homes[name]} and {file}; name one file"
                )
            homes[name] = file
            if name in places:
                box = Box(places[name].saved_offsets, sizes)
                parts.setdefault(name, []).append(StoredBox.at(box, extent))
            # `read_header` has checked the shape. A tensor that comes in parts is replaced below.
            stored.tensors[name] = StoredTensor((name,), sizes, dtype, OneBox(sizes, extent), name)
    for name, some in parts.items():
        shape = tuple(map(max, zip(*(part.box.ends for part in some), strict=False)))
        boxes = ListedBoxes(part for part in some if part.box.numel)
        stored.add(name, stored.tensors.pop(name)._replace(shape=shape, boxes=boxes), location)
    if parts:
        stored.caveats.append(
            f"the shapes in {location} can't be checked: DCP's safetensors shards don't record "
            "them, so if the last files are missing, the tensors just seem smaller"
        )
    return stored


def companions(source: str) -> dict[str, bytes]:
    """The configuration and the tokenizer's files in a folder, or just a configuration file."""
    if (storage := storage_of(source)).kind(source) == "folder":
        names = filter(_COMPANION.fullmatch, storage.names(source))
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


def diffusers_settings(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    """What config.json among these `companions` says, if it is a diffusers model's."""
    settings = json.loads(files.get(CONFIG, b"{}"))
    return settings if DIFFUSERS_CLASS in settings and "model_type" not in settings else None


def weights_name(files: Mapping[str, bytes]) -> str:
    """That of a model's one file of weights, beside these `companions`."""
    return DIFFUSERS if diffusers_settings(files) else SINGLE


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "5GB" or "512MiB"."""
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
        if (nbytes := int(float(match[1]) * unit)) > 0:
            return nbytes
    raise InvalidValueError(f"a size is a number of bytes, or like '5GB' or '512MiB': got {size!r}")


def shards(
    items: Sequence[safetensors.Item], limit: int, single: str = SINGLE
) -> dict[str, list[safetensors.Item]]:
    """The files of a model. A tensor above the limit has a file to itself."""
    for item in items:
        if (code := DTYPES[item.dtype][1]) is None or (code == "F4" and not item.shape):
            raise InvalidTypeError(f"{item.name!r} is {item.dtype}, which safetensors lacks")
    if not items:
        raise InvalidValueError("there is no tensor to write")
    groups = list(batches(items, lambda item: item.nbytes, limit))
    names = [
        single.replace(".", f"-{number + 1:05d}-of-{len(groups):05d}.")
        for number in range(len(groups))
    ]
    return {
        name: sorted(group, key=lambda item: (safetensors.widest_first(item.dtype), item.name))
        for name, group in zip(names if len(groups) > 1 else [single], groups, strict=True)
    }


def index_name(single: str = SINGLE) -> str:
    return f"{single}.index.json"


def commit(
    transaction: SaveTransaction,
    files: Mapping[str, list[safetensors.Item]],
    extras: Mapping[str, bytes],
    single: str = SINGLE,
) -> None:
    """Puts the written `files` in the place of the folder's old weights."""
    homes = {
        item: transaction.site.final_name(name) for name, group in files.items() for item in group
    }
    index = {
        "metadata": {"total_size": sum(item.nbytes for item in homes)},
        "weight_map": dict(sorted((item.name, name) for item, name in homes.items())),
    }
    stem = re.escape(single.partition(".")[0])
    old = re.compile(rf"{stem}(-\d{{5,}}-of-\d{{5,}}(\.[0-9a-f]{{16}})?)?\.safetensors")
    text = None if single in homes.values() else pretty(index)
    transaction.commit_model(
        ModelFiles(list(files), extras, index_name(single), text, old.fullmatch)
    )


def pretty(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"
