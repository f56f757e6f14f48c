"""Refuses a release of another package that anyshard's tests have not run with."""

from __future__ import annotations

import re
from importlib import metadata

from anyshard.errors import UnsupportedError

Release = tuple[int, int]


def release_of(package: str) -> Release:
    """The first two numbers of its version."""
    major, minor = re.findall(r"\d+", f"{metadata.version(package)}.0")[:2]
    return int(major), int(minor)


def require_release(package: str, oldest: Release, newest: Release) -> None:
    """Engines change what they derive from their weights, which an update would leave stale."""
    if not oldest <= release_of(package) <= newest:
        known = " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in (oldest, newest)))
        raise UnsupportedError(
            f"anyshard can update weights with {package} {known}, but this is {package} "
            f"{metadata.version(package)}. Install one of those, or upgrade anyshard"
        )
