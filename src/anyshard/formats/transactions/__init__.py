"""Replaces what is at a place in one step, so that it is always whole."""

from __future__ import annotations

from anyshard.formats import manifest
from anyshard.formats.storage import is_url, storage_of
from anyshard.formats.transactions.base import SaveTransaction
from anyshard.formats.transactions.folder import FolderTransaction


def new_transaction(place: str, timeout: float, index: str = manifest.NAME) -> SaveTransaction:
    """A transaction for a folder or a URL.

    `index` is the name of the file that lists the others.
    """
    if not is_url(place):
        return FolderTransaction(place, timeout, index)
    storage_of(place)  # which says what to install
    from anyshard.formats.transactions.bucket import BucketTransaction

    return BucketTransaction(place, index)
