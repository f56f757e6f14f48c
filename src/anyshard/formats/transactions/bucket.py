"""A transaction in an object store.

The commit is a put that succeeds only over the index that it saw.

So once a transaction has committed, no transaction that began before can. What was in the folder
just before the commit, and is not the transaction's, can therefore be deleted.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from anyshard.errors import CheckpointError
from anyshard.formats import manifest
from anyshard.formats.entries import Content
from anyshard.formats.storage import read_whole
from anyshard.formats.storage.bucket import ConflictError, bucket_of
from anyshard.formats.transactions.base import OWN_FILE, ModelFiles, SaveTransaction, listed_files
from anyshard.formats.weight_sets import require_no_other_kind


class BucketTransaction(SaveTransaction):
    """A save to an object store."""

    def __init__(self, path: str, index: str) -> None:
        super().__init__(path)
        self._bucket, self._index = bucket_of(path), os.path.join(path, index)
        self._may_count = False  # whether the transaction is committed, or could yet turn out to be

    def __enter__(self) -> Self:
        names = self._bucket.names(self.path)
        require_no_other_kind(self.path, names, os.path.basename(self._index))
        self._version = self._bucket.version(self._index)
        if self._version is not None and os.path.basename(self._index) == manifest.NAME:
            listed_files(self.path)
        self.site = self.site._replace(has_index=self._version is not None)
        self._bucket.put(self.site.marker, self.site.token.encode())
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(CheckpointError):
            if not self._may_count:
                self._remove(n for n in self._bucket.sizes(self.path) if self.site.token in n)

    def _remove(self, names: Iterable[str]) -> None:
        self._bucket.remove(os.path.join(self.path, name) for name in names)

    def commit(self, content: Content) -> None:
        found = self._bucket.sizes(self.path)
        if self._bucket.version(self._index) != self._version:
            raise self.overtaken()
        self.require_written(found, sizes := manifest.sizes(content))
        self._swap(manifest.encode(content, self.site.token))
        self._remove(name for name in found if OWN_FILE.fullmatch(name) and name not in sizes)

    def commit_model(self, model: ModelFiles) -> None:
        names = set(map(self.site.final_name, model.weights))
        self.require_written(found := self._bucket.sizes(self.path), dict.fromkeys(names))
        for name, data in model.extras.items():
            self._bucket.put(os.path.join(self.path, name), data)
        if model.index_text is None:  # the one file has replaced any other as its upload ended
            self._remove([os.path.basename(self.site.marker)])
            return
        self._swap(model.index_text)
        self._remove(
            name
            for name in found
            if name.endswith(f"{manifest.NAME}.partial")
            or (model.is_weights(name) and name not in names)
        )
        if self._bucket.exists(single := self._index.removesuffix(".index.json")):
            raise CheckpointError(
                f"{single} was not deleted, or has just been written, and readers take it before "
                "the model that this export has put beside it"
            )

    def _swap(self, text: bytes) -> None:
        self._may_count = True
        try:
            self._bucket.put(self._index, text, self._version or "create")
        except CheckpointError as error:
            try:  # the store may have taken it, and its answer been lost
                is_ours = read_whole(self._index, manifest.MAX_MANIFEST_BYTES) == text
            except CheckpointError:
                is_ours = None
            if is_ours is False and isinstance(error, ConflictError):
                self._may_count = False
                raise self.overtaken() from None
            if not is_ours:
                error.args = (f"{error}. It holds the old checkpoint or the new one, whole",)
                raise
