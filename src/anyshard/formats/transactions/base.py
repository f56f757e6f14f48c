"""`SaveTransaction`: a save's files have unique names, and count only once it commits."""

from __future__ import annotations

import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Self

import msgspec

from anyshard.errors import CheckpointError, MissingFileError, tolerating
from anyshard.formats import manifest
from anyshard.formats.entries import Content
from anyshard.formats.storage import is_url, read_whole, storage_of

OWN_FILE = re.compile(r"anyshard-([0-9a-f]{16})-(\d{5,}\.safetensors|[\w.-]+\.partial)")


class WriteLocation(NamedTuple):
    """Where the files of a transaction go. It is all that the other ranks need to know."""

    folder: str
    token: str
    has_index: bool = (
        False  # whether an object store has a model's index that the transaction replaces
    )

    def data_file(self, number: int) -> str:
        return os.path.join(self.folder, f"anyshard-{self.token}-{number:05d}.safetensors")

    def partial_file(self, name: str) -> str:
        return os.path.join(self.folder, f"anyshard-{self.token}-{name}.partial")

    @property
    def marker(self) -> str:
        """A file that is there from the transaction's start until its commit."""
        return self.partial_file(manifest.NAME)

    def final_name(self, name: str) -> str:
        """The name that a model's file ends up with.

        Objects can't be renamed, so a shard keeps the token.

        Only another index can replace an index in one step, so then even one file is a shard.
        """
        if self.has_index and "-of-" not in name:
            name = name.replace(".", "-00001-of-00001.", 1)
        is_shard = is_url(self.folder) and "-of-" in name
        return name.replace(".", f".{self.token}.", 1) if is_shard else name

    def model_file(self, name: str) -> str:
        """Where a model's file is written."""
        if is_url(self.folder):
            return os.path.join(self.folder, self.final_name(name))
        return self.partial_file(name)


class ModelFiles(NamedTuple):
    """The files of an export, by the names that a folder would have."""

    weights: Collection[str]  # which have been written
    extras: Mapping[str, bytes]
    index_name: str
    index_text: bytes | None  # None if the weights are one file
    is_weights: Callable[[str], object]  # says which of the folder's files they replace


class SaveTransaction(ABC):
    """A context manager.

    Its exit deletes the old files after a commit, and otherwise the new ones.
    """

    def __init__(self, path: str) -> None:
        self.path, self.site = path, WriteLocation(path, secrets.token_hex(8))

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @abstractmethod
    def commit(self, content: Content) -> None:
        """Makes `content`, whose files are written, the checkpoint."""

    @abstractmethod
    def commit_model(self, model: ModelFiles) -> None:
        """Makes these files the folder's model. No reader sees a mix of the old and the new."""

    def overtaken(self) -> CheckpointError:
        return CheckpointError(
            f"another save to {self.path} ran at the same time and has won, so this one was dropped"
        )

    def require_written(self, found: Mapping[str, int], sizes: Mapping[str, int | None]) -> None:
        """Raises unless the marker and the files are among those `found` in the folder."""
        if os.path.basename(self.site.marker) not in found:
            raise self.overtaken()
        for name, size in sizes.items():
            if name not in found or size not in (None, found[name]):
                file = os.path.join(self.site.folder, name)
                raise CheckpointError(f"{file} was written, but is not there in full")


def listed_files(folder: str) -> Collection[str] | None:
    """The files that a folder's manifest lists, or None if it is damaged."""
    file = os.path.join(folder, manifest.NAME)
    try:
        return manifest.read_sizes(folder).keys()
    except MissingFileError:
        return ()
    except CheckpointError as error:
        if error.errno is not None:  # it could not be read, which says nothing of what it holds
            raise
    is_ours = any(map(OWN_FILE.fullmatch, storage_of(folder).names(folder)))
    with tolerating(ValueError, RecursionError):
        data = read_whole(file, manifest.MAX_MANIFEST_BYTES)
        is_ours |= msgspec.json.decode(data, type=manifest.Envelope).format == manifest.FORMAT
    if not is_ours:
        raise CheckpointError(f"{file} is not a checkpoint's manifest; move it, or save elsewhere")
    return None
