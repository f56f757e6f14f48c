"""`LocalFolder`: one run's snapshots on one host.

anyshard-<digest of the run>/
    host                  a random name for this folder, and the path of the run
    <plan>-<n>/           a slot, which holds one snapshot after another
        manifest          written last, once every file has all its copies
        <file>.data
        <file>.seal       removed before its data file is written again
"""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import xxhash

from anyshard.errors import CheckpointError, MissingFileError, NewerFormatError
from anyshard.formats.snapshots import records
from anyshard.formats.snapshots.layout import FileKey
from anyshard.formats.snapshots.records import Heading, Seal
from anyshard.formats.storage import read_whole, storage_of
from anyshard.formats.storage.base import naming

DEFAULT_LOCAL = "/dev/shm"
SERVED_NAME = re.compile(r"[0-9a-f]{16}-\d+/(manifest|\d+-\d+\.(data|seal))", re.ASCII)

_FOLDER = re.compile(r"anyshard-[0-9a-f]{32}")
_SLOT = re.compile(r"[0-9a-f]{16}-\d+", re.ASCII)
_SEAL = re.compile(r"(\d+)-(\d+)\.seal", re.ASCII)
_HOST = "host"
_MAX_HOST_BYTES = 1 << 16


def manifest_name(slot: str) -> str:
    return f"{slot}/manifest"


def data_name(slot: str, file: FileKey) -> str:
    return f"{slot}/{file}.data"


def seal_name(slot: str, file: FileKey) -> str:
    return f"{slot}/{file}.seal"


class SlotListing(NamedTuple):
    """What one host has of a snapshot."""

    slot: str
    heading: Heading | None  # None if the manifest is missing or damaged
    files: list[tuple[FileKey, int, int]]  # each with the serial in its seal, and its size
    faults: list[str]


class LocalFolder:
    """A folder that only this user can enter. Nothing here is collective."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._in_use: BinaryIO | None = None

    @staticmethod
    def of_run(local: str, run_path: str, token: str) -> LocalFolder:
        """The path counts too: a copy of a run's folder has its token, but is another run."""
        digest = xxhash.xxh3_128_hexdigest(ascii((token, run_path, os.geteuid())).encode())
        return LocalFolder(os.path.join(local, f"anyshard-{digest}"))

    @staticmethod
    def all_in(local: str) -> list[LocalFolder]:
        """Those of all this user's runs."""
        with naming(local):
            paths = [os.path.join(local, n) for n in os.listdir(local) if _FOLDER.fullmatch(n)]
        return [LocalFolder(path) for path in sorted(paths) if _is_ours(path)]

    def enter(self, run_path: str) -> str:
        """Makes the folder if need be, marks it as in use, and returns its random name.

        Ranks that get the same name share the folder, and so count as one host.
        """
        file = os.path.join(self.path, _HOST)
        with naming(self.path, "write"):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            if not _is_ours(self.path):
                raise CheckpointError(f"{self.path} is not a folder of this user's; remove it")
            draft = self._draft(_HOST, f"{secrets.token_hex(16)} ".encode() + os.fsencode(run_path))
            with suppress(FileExistsError):  # another rank was first
                os.link(draft, file)
            os.unlink(draft)
            self._in_use = open(file, "rb")  # noqa: SIM115
            fcntl.flock(self._in_use, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return self._in_use.read(32).hex()

    def leave(self) -> None:
        if self._in_use is not None:
            self._in_use.close()

    def is_in_use(self) -> bool:
        """Whether a running process has entered it."""
        with suppress(FileNotFoundError), open(os.path.join(self.path, _HOST), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def run_path(self) -> str:
        """The `path` of the run, or nothing if a kill came before that was written."""
        with suppress(MissingFileError):
            data = read_whole(os.path.join(self.path, _HOST), _MAX_HOST_BYTES)
            return os.fsdecode(data.partition(b" ")[2])
        return ""

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def slots(self) -> list[str]:
        return list(filter(_SLOT.fullmatch, storage_of(self.path).names(self.path)))

    def nbytes(self) -> int:
        disk = storage_of(self.path)
        return sum(sum(disk.sizes(self.path_of(slot)).values()) for slot in self.slots())

    def free_bytes(self) -> int:
        with naming(self.path):
            return shutil.disk_usage(self.path).free

    def listing(self, slot: str) -> SlotListing:
        sizes = storage_of(self.path).sizes(self.path_of(slot))
        heading, files, faults = None, [], []
        for name in sizes:
            path = self.path_of(f"{slot}/{name}")
            try:
                if f"{slot}/{name}" == manifest_name(slot):
                    heading = records.decode(self.read(f"{slot}/{name}"), Heading, path)
                elif match := _SEAL.fullmatch(name):
                    seal = records.decode(self.read(f"{slot}/{name}"), Seal, path)
                    file = FileKey(int(match[1]), int(match[2]))
                    if sizes.get(f"{file}.data") == seal.size:
                        files.append((file, seal.serial, seal.size))
                    else:
                        faults.append(f"{self.path_of(data_name(slot, file))} is missing or cut")
            except CheckpointError as error:
                if isinstance(error, NewerFormatError):
                    raise
                faults.append(str(error))
        return SlotListing(slot, heading, files, faults)

    def read(self, name: str) -> bytes:
        return read_whole(self.path_of(name), records.MAX_RECORD_BYTES)

    def write(self, name: str, data: bytes) -> None:
        """Writes a record in one step. Its checksum, not a flush, guards against a power cut."""
        with naming(self.path_of(name), "write"):
            self._make_slot(name)
            os.rename(self._draft(name, data), self.path_of(name))

    def _draft(self, name: str, data: bytes) -> str:
        path = self.path_of(f"{name}.{secrets.token_hex(4)}.partial")
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        return path

    def _make_slot(self, name: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(self.path_of(name)), 0o700)

    def allocate(self, name: str, size: int) -> BinaryIO:
        """A new data file with all its pages, so that no write to a mapping of it can fail."""
        self.remove(name)
        with naming(path := self.path_of(name), "write"):
            self._make_slot(name)
            file = open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "rb")  # noqa: SIM115
            try:
                if size:
                    os.posix_fallocate(file.fileno(), 0, size)
            except BaseException:
                file.close()
                self.remove(name)
                raise
        return file

    def remove(self, name: str) -> None:
        with naming(self.path_of(name), "write"), suppress(FileNotFoundError):
            os.unlink(self.path_of(name))

    def remove_slots(self, but: Collection[str]) -> None:
        for slot in set(self.slots()).difference(but):
            self.remove(manifest_name(slot))  # first, so that the rest doesn't look like damage
            shutil.rmtree(self.path_of(slot), ignore_errors=True)

    def remove_all(self) -> None:
        self.remove_slots(but=())
        shutil.rmtree(self.path, ignore_errors=True)


def _is_ours(path: str) -> bool:
    with suppress(FileNotFoundError):
        status = os.lstat(path)
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return False
