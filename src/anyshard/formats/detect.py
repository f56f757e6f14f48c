"""Works out what kind of checkpoint a path or a hub id names, and opens it."""

from __future__ import annotations

import os
import re

from anyshard.errors import CheckpointError, MissingFileError
from anyshard.formats import hub, huggingface, manifest, pytorch, runs, weight_sets
from anyshard.formats.archive import LEGACY_MAGIC, ZIP_MAGIC
from anyshard.formats.hub import hub_id
from anyshard.formats.storage import (
    Location,
    as_place,
    for_each_file,
    is_url,
    open_file,
    read_whole,
    recording_in,
    storage_of,
)
from anyshard.formats.storage.recording import Recording
from anyshard.formats.stored import Stored
from anyshard.formats.transactions.base import OWN_FILE

_INDEX = re.compile(r"\.index(\.[\w-]+)?\.json$")  # a variant's name comes before the suffix
_EXPORTED_SHARD = re.compile(r"\.[0-9a-f]{16}\.safetensors$")


def open_checkpoint(
    location: Location, shared_only: bool = False, recording: Recording | None = None
) -> Stored:
    """Lists what a checkpoint of any format holds, from its headers alone. Not collective.

    With `shared_only`, ranks' own states may wait for `Stored.add_own_states`, and the
    comparison of ranks' files for `Stored.check_ranks`. An object store is asked only for what
    `recording` lacks.
    """
    place = hub.download(model) if (model := hub_id(location)) else as_place(location)
    with recording_in(Recording() if recording is None else recording):
        if (kind := storage_of(place).kind(place)) is None:
            is_name = isinstance(location, str) and re.fullmatch(r"[\w-]+", location)
            hint = " (a model on the hub is named as owner/name, or hf://name)" if is_name else ""
            raise MissingFileError(f"there is no checkpoint at {place}: it does not exist{hint}")
        stored = _folder(place) if kind == "folder" else _file(place)
    if not shared_only:
        stored.add_own_states(None)
        stored.leave_out_differing(set(stored.check_ranks(0, 1)))
    return stored


def home_of(stored: Stored) -> str:
    """The folder in which a checkpoint's files are, or else its configuration."""
    if stored.home is not None:
        return stored.home
    is_file = stored.location in stored.files or _INDEX.search(stored.location)
    return os.path.dirname(stored.location) if is_file else stored.location


def _folder(folder: str) -> Stored:
    names = storage_of(folder).names(folder)
    if (main := weight_sets.main_file(folder, names)) is not None:
        if f"{main}.index.json" in names and _is_rival(folder, main):
            raise weight_sets.several_sets(folder, [main, f"{main}.index.json"])
        return _file(os.path.join(folder, main))
    if "model_index.json" in names:
        raise weight_sets.pipeline_error(
            folder, read_whole(os.path.join(folder, "model_index.json"), 1 << 20)
        )
    if any(map(OWN_FILE.fullmatch, names)):
        raise MissingFileError(
            f"{os.path.join(folder, manifest.NAME)} is missing: it was deleted, or no save to "
            "this folder has finished"
        )
    if "snapshots" in names:
        return _folder(hub.cached_snapshot(folder))
    files = [name for name in names if name.endswith(".safetensors")]
    if indexes := list(filter(_INDEX.search, names)):
        listed = set(huggingface.read_index(os.path.join(folder, indexes[0])).values())
        unlisted = [name for name in files if os.path.join(folder, name) not in listed]
        if len(indexes) > 1 or unlisted:
            raise weight_sets.several_sets(folder, indexes if indexes[1:] else indexes + unlisted)
        return _file(os.path.join(folder, indexes[0]))
    if files:
        _check_all_there(folder, files)
        return huggingface.read_files(folder, [os.path.join(folder, name) for name in files])
    if pytorch.DCP_METADATA in names or any(name.endswith(".distcp") for name in names):
        return runs.open_dcp(folder, names)
    # Last, since a folder of any other kind may have files that are named like a run's.
    if (run := runs.open_run(folder, names)) is not None:
        return run
    raise MissingFileError(
        f"there is no checkpoint in {folder}: it has no {manifest.NAME}, no safetensors files, "
        f"no pytorch_model.bin and no {pytorch.DCP_METADATA}"
    )


def _is_rival(folder: str, single: str) -> bool:
    """Whether the index beside a model's single file lists other weights.

    An export to an object store can't delete the file until it has put its index, so for a moment
    it has both. The file counts until then.
    """
    files = set(huggingface.read_index(os.path.join(folder, f"{single}.index.json")).values())
    is_export = is_url(folder) and all(map(_EXPORTED_SHARD.search, files))
    return not is_export and files != {os.path.join(folder, single)}


def _ours(folder: str) -> Stored:
    with recording_in(None):  # a save may replace the manifest at any time
        return manifest.read(folder)


def _check_all_there(folder: str, names: list[str]) -> None:
    """Raises if a numbered shard is missing, going by names like `model-00002-of-00005`."""
    for match in filter(None, map(re.compile(r"(.*-)(\d{5})(-of-(\d{5})\..*)").fullmatch, names)):
        before = f"{match[1]}{int(match[2]) - 1:05d}{match[3]}"
        last = f"{match[1]}{match[4]}{match[3]}"
        for name in (last, before) if int(match[2]) > 1 else (last,):
            if name not in names and f"{match[1]}00000{match[3]}" not in names:
                raise MissingFileError(f"{os.path.join(folder, name)} is missing")


def _file(file: str) -> Stored:
    folder, name = os.path.split(file)
    if name == manifest.NAME:
        return _ours(folder)
    if name == pytorch.DCP_METADATA:
        return runs.open_dcp(folder, storage_of(folder).names(folder))
    return _indexed(file) if name.endswith(".json") else _weights(file)


def _weights(file: str) -> Stored:
    with open_file(file) as opened:
        lead = bytes(opened.read(0, min(opened.about.size, 32)))
    if lead.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file} is a Git LFS pointer, not the weights; run git lfs pull")
    if lead.startswith(ZIP_MAGIC) or LEGACY_MAGIC in lead:
        return pytorch.read_file(file)
    if lead[8:9] == b"{" or file.endswith(".safetensors"):
        return huggingface.read_files(file, [file])
    raise CheckpointError(
        f"{file} is corrupt, or was written by neither safetensors nor torch.save"
    )


def _indexed(index: str) -> Stored:
    homes = huggingface.read_index(index)
    files = list(dict.fromkeys(homes.values()))
    shards = dict(zip(files, for_each_file(_weights, files), strict=True))
    stored = Stored(index, next((shard.format for shard in shards.values()), "safetensors"))
    stored.is_published = all(s.is_published or s.format != "safetensors" for s in shards.values())
    for shard in shards.values():
        stored.files |= shard.files
        stored.versions |= shard.versions
        stored.blocked |= shard.blocked
        stored.blocked_tensors |= shard.blocked_tensors
        stored.caveats += shard.caveats[: not stored.caveats]
    for key, file in homes.items():
        if key in stored.blocked:
            continue
        if (tensor := shards[file].tensors.get(key)) is None:
            raise CheckpointError(f"{index} says that {key!r} is in {file}, but it is not")
        is_tied = homes.get(tensor.owner) == file and tensor.owner in stored.tensors
        stored.tensors[key] = tensor if is_tied else tensor._replace(owner=key)
    return stored
