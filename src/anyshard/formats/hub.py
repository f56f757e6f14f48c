"""Hugging Face's hub, and its cache on this machine."""

from __future__ import annotations

import glob
import os
import re
from typing import NamedTuple

from anyshard.errors import CheckpointError, InvalidValueError, MissingFileError, explained
from anyshard.formats import huggingface, weight_sets
from anyshard.formats.storage import Location, inside, read_whole, storage_of

_NAME = r"\w[\w.-]*"
_URL = re.compile(rf"hf://({_NAME}(?:/{_NAME})?)((?:/[^/@]+)*)/?(?:@(\S+))?")
_BARE_ID = re.compile(rf"({_NAME}/{_NAME})()(?:@([\w./-]+))?")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")
_PIPELINE = "model_index.json"
_CANDIDATES = (
    *huggingface.WEIGHTS,
    *(huggingface.ADAPTER, huggingface.DIFFUSERS, f"{huggingface.DIFFUSERS}.index.json"),
    *("adapter_model.bin", "diffusion_pytorch_model.bin", _PIPELINE),
)
_REFUSALS = (401, 403, 404, 429)  # statuses that another rank would get too, or would make worse


class HubId(NamedTuple):
    """A model on the hub. `path` is that of a folder or a file within its repository."""

    repo: str
    path: str = ""
    revision: str | None = None


class UnreachableError(MissingFileError):
    """This process cannot ask the hub, though another might."""


def hub_id(location: Location) -> HubId | None:
    """The model for `hf://owner/name/path@revision`, or for `owner/name` with no such folder."""
    if not isinstance(location, str):
        return None
    is_local = os.path.lexists(location.partition("/")[0]) or location.endswith(_FILE_SUFFIXES)
    match = _URL.fullmatch(location) or (None if is_local else _BARE_ID.fullmatch(location))
    if match is None:
        return None
    steps = [step for step in match[2].split("/") if step not in ("", ".")]
    if ".." in steps:
        raise InvalidValueError(f"{location} must name a path within the repository, with no ..")
    return HubId(match[1], "/".join(steps), match[3])


def cached_snapshot(folder: str) -> str:
    """The present snapshot of a `models--owner--name` folder of the hub's cache."""
    snapshots, main = os.path.join(folder, "snapshots"), os.path.join(folder, "refs", "main")
    if (storage := storage_of(folder)).kind(main):
        return inside(snapshots, read_whole(main, 1024).decode(errors="replace").strip(), main)
    if len(names := storage.names(snapshots)) != 1:
        raise CheckpointError(f"{snapshots} has {len(names)} snapshots; name one of them")
    return os.path.join(snapshots, names[0])


def download(model: HubId) -> str:
    """Fetches a model's weights and configuration into the hub's cache, and returns their path."""
    repo, path, revision = model
    is_file = path.endswith(_FILE_SUFFIXES)
    subfolder, file_name = os.path.split(path) if is_file else (path, "")
    candidates = [file_name] if is_file else _CANDIDATES
    for name in candidates:
        wanted = [os.path.join(subfolder, each) for each in (name, *huggingface.SETTINGS)]
        root = _fetch(repo, revision, wanted)
        revision = os.path.basename(root)  # the commit, so that all files are of one
        if os.path.exists(file := os.path.join(root, wanted[0])):
            if name == _PIPELINE:
                raise weight_sets.pipeline_error(f"hf://{repo}", read_whole(file, 1 << 20))
            if name.endswith(".json"):  # only the index knows what the shards are called
                shards = set(huggingface.read_index(file).values())
                _fetch(repo, revision, [os.path.relpath(shard, root) for shard in sorted(shards)])
            return file if is_file else os.path.dirname(file)
    raise MissingFileError(
        f"{os.path.join(repo, subfolder).rstrip('/')} is not a file or folder here, and on the hub "
        f"it has none of {', '.join(candidates)}"
    )


def _fetch(repo: str, revision: str | None, names: list[str]) -> str:
    absent = f"{repo} is not a file or folder here"
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError
    except ImportError:
        raise UnreachableError(f"{absent}; for the hub, install anyshard[hub]") from None
    try:
        patterns = list(map(glob.escape, names))
        return str(snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except Exception as error:  # of whichever HTTP client the hub's library uses
        if (clearer := explained(error)) is not error:
            raise CheckpointError(f"cannot download {repo}: {clearer}") from error
        cause = error if hasattr(error, "response") else error.__cause__
        if isinstance(cause, GatedRepoError):
            raise MissingFileError(
                f"{repo} is gated (GatedRepoError). Accept its terms on its page on the hub, and "
                "set HF_TOKEN to a token of that account, or run `hf auth login`"
            ) from error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = str(error if status is None else cause).strip().partition("\n")[0]
        if status in (401, 403):
            reason += " If it is private, set HF_TOKEN"
        kind = MissingFileError if status in _REFUSALS else UnreachableError
        raise kind(f"{absent}, and the hub did not give it: {reason}") from error
