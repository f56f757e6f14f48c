"""Replaces the checkpoint at a path in one step.

A save writes files under names that no other save has, and then renames its manifest over the old
one. A path that doesn't exist yet is built under a hidden name beside it, and renamed as a whole.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

from anyshard.errors import CheckpointError, tolerating
from anyshard.formats import manifest
from anyshard.formats.files import naming, read_whole, remove

OWN_FILE = re.compile(r"anyshard-[0-9a-f]{16}-(\d{5,}\.safetensors|[\w.-]+\.partial)")

_locks: set[int] = set()


def data_file(folder: str, token: str, number: int) -> str:
    return os.path.join(folder, f"anyshard-{token}-{number:05d}.safetensors")


def partial_file(folder: str, token: str, name: str) -> str:
    return os.path.join(folder, f"anyshard-{token}-{name}.partial")


class Draft:
    """A new checkpoint for `path`. As a context it locks the folder, so saves take turns.

    New files go in `folder`, with `token` in their names. On leaving the context, all files that
    saves have made and that the manifest doesn't list are deleted.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self.path, self.token = os.path.realpath(path), secrets.token_hex(8)
        parent, name = os.path.split(self.path)
        self._hidden = os.path.join(parent, f".{name[:200]}.anyshard-partial")
        self._deadline = time.monotonic() + timeout
        self._listed: Collection[str] | None = None  # None if the manifest cannot be read

    def __enter__(self) -> Draft:
        with naming(self.path, "write"):
            if os.path.exists(self.path) and not os.path.isdir(self.path):
                raise CheckpointError(f"{self.path} is a file, and a checkpoint is a folder")
            while not self._lock():
                if time.monotonic() > self._deadline:
                    raise CheckpointError(f"another process is still saving to {self.path}")
                time.sleep(0.02)
            try:
                self._listed = self._read_listed()
                self._sweep(self.folder)
                if self.folder != self._hidden:
                    self._sweep_hidden()
            except BaseException:
                self._unlock()
                raise
        return self

    def _lock(self) -> bool:
        self.folder = self.path if os.path.isdir(self.path) else self._hidden
        _make_folders(self.folder)
        try:
            self._fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return False
        _locks.add(self._fd)
        with suppress(FileNotFoundError):  # the save before us may have renamed the folder
            if _try_lock(self._fd) and os.path.samestat(os.fstat(self._fd), os.stat(self.folder)):
                return True
        self._unlock()
        return False

    def _unlock(self) -> None:
        _locks.discard(self._fd)
        os.close(self._fd)

    def _read_listed(self) -> Collection[str] | None:
        """The files that the present manifest lists, or None if it is damaged."""
        file = os.path.join(self.folder, manifest.NAME)
        if self.folder == self._hidden:
            remove(file)
        if not os.path.lexists(file):
            return ()
        with tolerating(CheckpointError):
            return {entry.name for entry in manifest.read_content(self.folder)[0].files}
        damaged = any(map(OWN_FILE.fullmatch, os.listdir(self.folder)))
        with tolerating(ValueError, RecursionError):
            data = read_whole(file, manifest.MAX_MANIFEST_BYTES)
            damaged |= msgspec.json.decode(data, type=manifest.Envelope).format == manifest.FORMAT
        if not damaged:
            raise CheckpointError(
                f"{file} is not a checkpoint's manifest; move it, or save elsewhere"
            )
        return None

    def _sweep(self, folder: str) -> None:
        """Deletes saves' files that are not listed; with a damaged manifest, only our own."""
        for name in filter(OWN_FILE.fullmatch, os.listdir(folder)):
            if self.token in name if self._listed is None else name not in self._listed:
                remove(os.path.join(folder, name))

    def _sweep_hidden(self) -> None:
        """Clears the remains of a first save to a path that has since been made."""
        with suppress(OSError):
            fd = os.open(self._hidden, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if _try_lock(fd):
                    self._sweep(self._hidden)
                    remove(os.path.join(self._hidden, manifest.NAME))
                    os.rmdir(self._hidden)
            finally:
                os.close(fd)

    def stage(self, name: str, data: bytes) -> None:
        """Writes a small file to disk, for `place` to give it its name."""
        file = partial_file(self.folder, self.token, name)
        with naming(file, "write"), open(file, "xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())

    def place(self, name: str) -> None:
        file = os.path.join(self.folder, name)
        with naming(file, "write"):
            os.replace(partial_file(self.folder, self.token, name), file)

    def publish(self) -> None:
        """Syncs the folder to disk, and renames it to `path` if it was built under another name."""
        with naming(self.path, "write"):
            sync_folder(self.folder)
            if self.folder == self._hidden:
                try:
                    os.rename(self._hidden, self.path)
                    self.folder = self.path
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
                    self._move_in()
                sync_folder(os.path.dirname(self.path))

    def _move_in(self) -> None:
        """Moves the files into a folder that has appeared at `path`. JSON indexes go last."""
        for name in sorted(os.listdir(self._hidden), key=lambda name: name.endswith(".json")):
            os.replace(os.path.join(self._hidden, name), os.path.join(self.path, name))
            sync_folder(self.path)
        self.folder = self.path
        os.rmdir(self._hidden)

    def commit(self, content: manifest.Content) -> None:
        """Makes `content`, whose files are on disk, the checkpoint."""
        for entry in content.files:
            file = os.path.join(self.folder, entry.name)
            if not os.path.isfile(file) or os.path.getsize(file) != entry.size:
                raise CheckpointError(
                    f"{file} was written, but is not there in full. All ranks must save to one "
                    "shared file system"
                )
        self.stage(manifest.NAME, manifest.encode(content))
        with naming(self.path, "write"):
            sync_folder(self.folder)
            # Until the rename is known to be on disk, either manifest may be the one that counts.
            old, new = self._listed, {entry.name for entry in content.files}
            self._listed = {*new, *(os.listdir(self.folder) if old is None else old)}
        try:
            self.place(manifest.NAME)
        except CheckpointError:
            if os.path.exists(partial_file(self.folder, self.token, manifest.NAME)):
                self._listed = old
            raise
        self.publish()
        self._listed = new

    def __exit__(self, *_: object) -> None:
        try:
            with suppress(OSError):
                if self.folder == self._hidden:
                    self._listed = ()
                    remove(os.path.join(self._hidden, manifest.NAME))
                self._sweep(self.folder)
                if self.folder == self._hidden:
                    os.rmdir(self._hidden)
        finally:
            self._unlock()


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks on folders
        return not isinstance(error, BlockingIOError)
    return True


def _make_folders(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folders(parent := os.path.dirname(folder))
        try:
            os.mkdir(folder)
        except FileExistsError:
            if os.path.isfile(folder) or os.path.islink(folder):
                raise
        sync_folder(parent)


def sync_folder(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # as on some mounted object stores
            raise
    finally:
        os.close(fd)


def _drop_locks() -> None:
    while _locks:
        os.close(_locks.pop())


# A forked data loader would otherwise hold the lock for as long as it lives.
os.register_at_fork(after_in_child=_drop_locks)
