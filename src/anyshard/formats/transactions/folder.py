"""A transaction on a disk. The commit renames its marker, which by then holds the manifest.

A lock makes saves take turns, but nothing depends on it, since some file systems' locks hold only
on one host. A save deletes the tickets that it finds, and with no marker no transaction can commit.
A path that doesn't exist yet is built under a hidden name beside it, and renamed as a whole.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time
from contextlib import suppress
from typing import Self

from anyshard import patches
from anyshard.errors import CheckpointError
from anyshard.formats import manifest
from anyshard.formats.entries import Content
from anyshard.formats.storage.base import naming
from anyshard.formats.storage.disk import Disk
from anyshard.formats.transactions.base import (
    OWN_FILE,
    ModelFiles,
    SaveTransaction,
    WriteLocation,
    listed_files,
)
from anyshard.formats.weight_sets import require_no_other_kind

LOCK, HIDDEN_SUFFIX = ".anyshard-lock", ".anyshard-partial"

_disk = Disk()
_locks: set[int] = set()


class FolderTransaction(SaveTransaction):
    """A save to a folder."""

    def __init__(self, path: str, timeout: float, index: str = manifest.NAME) -> None:
        super().__init__(os.path.realpath(path))
        parent, name = os.path.split(self.path)
        self._hidden = os.path.join(parent, f".{name[:200]}{HIDDEN_SUFFIX}")
        self._index = index
        self._deadline = time.monotonic() + timeout
        self._is_unsure = False  # which manifest would count after a power cut

    def __enter__(self) -> Self:
        with naming(self.path, "write"):
            if os.path.exists(self.path) and not os.path.isdir(self.path):
                raise CheckpointError(f"{self.path} is a file, and a checkpoint is a folder")
            while not self._take_turn():
                if time.monotonic() > self._deadline:
                    raise CheckpointError(f"another process is still saving to {self.path}")
                time.sleep(0.02)
            try:
                if self.site.folder == self._hidden:
                    _empty(self._hidden, but=self._index)
                else:
                    require_no_other_kind(self.path, os.listdir(self.path), self._index)
                    _sweep(self.path, ends_drafts=True)
                    clear_hidden(self._hidden)
                open(self.site.marker, "xb").close()
            except BaseException:
                self._leave()
                raise
        return self

    def _take_turn(self) -> bool:
        folder = self.path if os.path.isdir(self.path) else self._hidden
        _make_folders(folder)
        if (fd := _lock(folder)) is None:
            return False
        self._fd, self.site = fd, self.site._replace(folder=folder)
        if is_late := folder == self._hidden and os.path.isdir(self.path):
            self._leave()
        return not is_late

    def _leave(self) -> None:
        _unlock(self._fd, self.site.folder)
        with suppress(OSError):
            os.rmdir(self._hidden)

    def __exit__(self, *_: object) -> None:
        try:
            with suppress(OSError):
                _disk.remove(filter(os.path.lexists, [self.site.marker]))
                if not self._is_unsure:
                    _sweep(self.site.folder, own=self.site.token)
        finally:
            self._leave()

    def commit(self, content: Content) -> None:
        self.require_written(_disk.sizes(self.site.folder), manifest.sizes(content))
        with naming(self.path, "write"):
            try:
                _write(self.site.marker, "r+b", manifest.encode(content, self.site.token))
                _sync(self.site.folder)
                self._place(manifest.NAME)
                self._is_unsure = True
                self._publish(manifest.NAME)
                os.stat(os.path.join(self.path, manifest.NAME))
            except FileNotFoundError:
                raise self.overtaken() from None
        self._is_unsure = False

    def commit_model(self, model: ModelFiles) -> None:
        """Swaps in a model's files.

        The old index is deleted first, and the new one is written last.
        """
        folder, small = self.site.folder, dict(model.extras)
        written = [os.path.basename(self.site.model_file(name)) for name in model.weights]
        self.require_written(found := _disk.sizes(folder), dict.fromkeys(written))
        if model.index_text is not None:
            small[model.index_name] = model.index_text
        with naming(self.path, "write"):
            for name, data in small.items():
                _write(self.site.partial_file(name), "xb", data)
            kept = model.weights if model.index_text is None else ()  # one rename replaces it
            old = [name for name in found if model.is_weights(name) and name not in kept]
            for name in (model.index_name, *old):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, name))
            for name in (names := list(dict.fromkeys([*model.extras, *model.weights, *small]))):
                self._place(name)
            _disk.remove([self.site.marker])
            self._publish(names[-1])

    def _place(self, name: str) -> None:
        os.replace(self.site.partial_file(name), os.path.join(self.site.folder, name))

    def _publish(self, last: str) -> None:
        """Syncs the folder to disk, and renames it to `path` if it was built under another name."""
        _sync(self.site.folder)
        if self.site.folder == self._hidden:
            try:
                os.rename(self._hidden, self.path)
                self.site = self.site._replace(folder=self.path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                self._move_in(last)
            _sync(os.path.dirname(self.path))

    def _move_in(self, last: str) -> None:
        """Moves the files into a folder that has appeared at `path`, with `last` as the marker."""
        site = self.site._replace(folder=self.path)
        os.replace(os.path.join(self._hidden, last), site.marker)
        for name in set(os.listdir(self._hidden)) - {LOCK}:
            os.replace(os.path.join(self._hidden, name), os.path.join(self.path, name))
        _sync(self.path)
        os.replace(site.marker, os.path.join(self.path, last))
        _sync(self.path)


def _sweep(folder: str, ends_drafts: bool = False, own: str = "") -> None:
    """Deletes the files of transactions that can no longer commit, unless the manifest lists them.

    The order matters: the manifest is read once those transactions are known to have no marker. If
    it is damaged, only the files with the token `own` go.
    """
    tokens = {name: found[1] for name in os.listdir(folder) if (found := OWN_FILE.fullmatch(name))}
    tickets = {token: WriteLocation(folder, token).marker for token in tokens.values()}
    if ends_drafts:
        _disk.remove(filter(os.path.lexists, tickets.values()))
    ended = {token for token, marker in tickets.items() if not os.path.lexists(marker)}
    if (listed := listed_files(folder)) is None:
        listed, ended = (), {own}
    stale = [name for name, token in tokens.items() if token in ended and name not in listed]
    if stale and ends_drafts:  # a save that was killed may not have synced its commit
        _sync(folder)
    _disk.remove(os.path.join(folder, name) for name in stale)


def _empty(hidden: str, but: str = "") -> None:
    """Deletes what a first save or export has left in its hidden folder.

    A save leaves a manifest until it replaces it: with no lock, it may be about to be published.
    """
    kept = {LOCK, but} & {LOCK, manifest.NAME}
    _disk.remove(
        os.path.join(hidden, name)
        for name in os.listdir(hidden)
        if name not in kept and not OWN_FILE.fullmatch(name)
    )
    _sweep(hidden, ends_drafts=True)


def clear_hidden(hidden: str) -> None:
    """Deletes a hidden folder, unless a save is at work in it."""
    with suppress(OSError):
        if not os.path.islink(hidden) and (fd := _lock(hidden)) is not None:
            try:
                _empty(hidden)
            finally:
                _unlock(fd, hidden)
            os.rmdir(hidden)


def _lock(folder: str) -> int | None:
    """Locks a file, since on NFS a folder's lock holds only on one host."""
    file = os.path.join(folder, LOCK)
    try:
        fd = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except FileNotFoundError:
        return None
    except PermissionError:
        if not os.path.exists(file):
            raise
        fd = os.open(file, os.O_RDONLY | os.O_NOFOLLOW)  # another user's, which only NFS won't lock
    _locks.add(fd)
    patches.AFTER_FORK.install(_drop_locks)
    with suppress(
        FileNotFoundError, BlockingIOError
    ):  # whoever held it has deleted it, or holds it
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks
            if isinstance(error, BlockingIOError):
                raise
        if os.path.samestat(os.fstat(fd), os.stat(file)):
            return fd
    _locks.discard(fd)
    os.close(fd)
    return None


def _unlock(fd: int, folder: str) -> None:
    _disk.remove([os.path.join(folder, LOCK)])
    _locks.discard(fd)
    os.close(fd)


def _write(file: str, mode: str, data: bytes) -> None:
    with open(file, mode) as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def _make_folders(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folders(parent := os.path.dirname(folder))
        try:
            os.mkdir(folder)
        except FileExistsError:
            if os.path.isfile(folder) or os.path.islink(folder):
                raise
        _sync(parent)


def _sync(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as on some mounted object stores
            raise
    finally:
        os.close(fd)


def _drop_locks() -> None:
    """Closes the locks in a forked child, or a data loader's worker would keep them."""
    while _locks:
        os.close(_locks.pop())
