"""Replaces what is at a place in one step, so that it is always whole."""

from __future__ import annotations

from anyshard.formats import manifest
from anyshard.formats.drafts.base import Draft
from anyshard.formats.drafts.folder import FolderDraft
from anyshard.formats.storage import is_url, storage_of


def new_draft(place: str, timeout: float, index: str = manifest.NAME) -> Draft:
    """`index` is the name of the file that lists the others."""
    if not is_url(place):
        return FolderDraft(place, timeout, index)
    storage_of(place)  # which says what to install
    from anyshard.formats.drafts.bucket import BucketDraft

    return BucketDraft(place, index)
