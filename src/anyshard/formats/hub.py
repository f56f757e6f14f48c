"""Hugging Face's hub, and its cache on this machine."""

from __future__ import annotations

import glob
import os
import re

from anyshard.errors import CheckpointError, MissingFileError, explained
from anyshard.formats import huggingface
from anyshard.formats.storage import Location, inside, read_whole, storage_of

_HUB_ID = re.compile(r"(?:hf://(\w[\w.-]*(?:/\w[\w.-]*)?)|(\w[\w.-]*/\w[\w.-]*))(?:@([\w./-]+))?")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")
_CANDIDATES = (*huggingface.WEIGHTS, huggingface.ADAPTER)


def hub_id(location: Location) -> tuple[str, str | None] | None:
    """The repository and revision, for `hf://owner/name`, or `owner/name` with no such folder."""
    if isinstance(location, str) and (match := _HUB_ID.fullmatch(location)):
        is_local = os.path.lexists(location.partition("/")[0]) or location.endswith(_FILE_SUFFIXES)
        if match[1] or not is_local:
            return match[1] or match[2], match[3]
    return None


def cached_snapshot(folder: str) -> str:
    """The present snapshot of a `models--owner--name` folder of the hub's cache."""
    snapshots, main = os.path.join(folder, "snapshots"), os.path.join(folder, "refs", "main")
    if (storage := storage_of(folder)).kind(main):
        return inside(snapshots, read_whole(main, 1024).decode(errors="replace").strip(), main)
    if len(names := storage.names(snapshots)) != 1:
        raise CheckpointError(f"{snapshots} has {len(names)} snapshots; name one of them")
    return os.path.join(snapshots, names[0])


def download(repo: str, revision: str | None) -> str:
    """Fetches a model's weights and configuration into the hub's cache, and returns the folder."""
    for name in _CANDIDATES:
        folder = _fetch(repo, revision, [name, *huggingface.SETTINGS])
        revision = os.path.basename(folder)  # the commit, so that all files are of one
        if os.path.exists(file := os.path.join(folder, name)):
            if name.endswith(".json"):  # only the index knows what the shards are called
                shards = set(huggingface.read_index(file).values())
                _fetch(repo, revision, [os.path.relpath(shard, folder) for shard in sorted(shards)])
            return folder
    raise MissingFileError(
        f"{repo} is not a file or folder here, and on the hub it has none of "
        f"{', '.join(_CANDIDATES)}"
    )


def _fetch(repo: str, revision: str | None, names: list[str]) -> str:
    absent = f"{repo} is not a file or folder here"
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise MissingFileError(f"{absent}; for the hub, install anyshard[hub]") from None
    try:
        patterns = list(map(glob.escape, names))
        return str(snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:  # of whichever HTTP client the hub's library uses
        if (clearer := explained(error)) is not error:
            raise CheckpointError(f"cannot download {repo}: {clearer}") from error
        reason = str(error).strip().partition("\n")[0]
        raise MissingFileError(f"{absent}, and the hub did not give it: {reason}") from error
