"""Opens a snapshot for the loader. A rank reads what its host has, and fetches the rest."""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self, TypeVar

from anyshard.checkpoint.snapshots.catalog import FoundSnapshot
from anyshard.checkpoint.snapshots.hosts import Hosts
from anyshard.checkpoint.snapshots.sealing import fetch_copy
from anyshard.checkpoint.snapshots.slots import new_mapped_file
from anyshard.checkpoint.source import Source, WantsOthers
from anyshard.comm.call import Call
from anyshard.errors import CheckpointError
from anyshard.formats import buffer_records, tree
from anyshard.formats.files import Files
from anyshard.formats.snapshots import contents, records
from anyshard.formats.snapshots.layout import ALONE, FileKey
from anyshard.formats.snapshots.local_folder import data_name, manifest_name, seal_name
from anyshard.formats.snapshots.records import Manifest, Seal
from anyshard.formats.storage import open_file
from anyshard.formats.storage.base import File
from anyshard.formats.stored import Extent, Stored, StoredFile
from anyshard.net.file_server import FileClient
from anyshard.runtime import memory

log = logging.getLogger("anyshard")

T = TypeVar("T")
_Record = TypeVar("_Record", Manifest, Seal)


class _FileByFunction(File):
    """A file whose bytes come from `read(start, out)`."""

    def __init__(self, path: str, size: int, read: Callable[[int, memoryview], None]) -> None:
        super().__init__(path, StoredFile(size))
        self._read = read

    def close(self) -> None:
        pass

    def read_into(self, start: int, out: memoryview) -> None:
        self._read(start, out)

    def identity(self) -> str:
        return self.path


class SnapshotReader:
    """Reads one snapshot on one rank. Each read is checked, and tries every copy if it must."""

    def __init__(self, hosts: Hosts, found: FoundSnapshot) -> None:
        self._hosts, self._found, self._slot = hosts, found, found.id.slot
        self.location = f"the snapshot of step {found.id.step}"
        self.keys: Collection[str] = ()  # of its tensors, once it has been opened
        self._files = {str(file): file for file in found.file_hosts}
        self._seals: dict[FileKey, Seal] = {}
        self._orders: dict[FileKey, list[int]] = {}  # in which the hosts of a file are tried
        self._copies: dict[str, tuple[int, FileKey]] = {}  # by the name that messages give it
        self._logged: set[int] = set()  # the hosts of which a fault has been logged
        self._closing = ExitStack()
        self._client = self._closing.enter_context(FileClient())
        copies = Stored(self.location, "", opener=self._open_copy)
        self._checked = self._closing.enter_context(Files(copies))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def open(self, call: Call, wants_others: WantsOthers) -> Source:
        """As `open_together`. Collective."""
        with call.refusing():
            hosts = self._hosts.nearest_first(self._found.manifest_hosts)
            manifest = self._read_record(hosts, manifest_name(self._slot), Manifest)
            stored = contents.as_stored(manifest, self._found.sizes, self.location)
            stored.opener, self.keys = self._open, list(stored.tensors)
            counts = tree.per_rank_counts(stored.values)
            keys = [key for key in counts if not key.startswith(buffer_records.ROOT)]
            wants_all = bool(keys) and wants_others(keys)
        writers: Sequence[int] = []
        if any(value for value, _ in call.gather(wants_all, bool)):
            writers = manifest.ranks
        elif len(call.ranks) in counts.values():
            writers = [manifest.ranks[call.index]]
        with call.attempt():
            for file in (FileKey(ALONE, rank) for rank in writers):
                if (own := self._seal(file).own) is not None:
                    contents.add_own_state(stored, file, own)
        stored, buffers = buffer_records.split(stored)
        return Source(stored, call.ranks, False, {}, buffers)

    def _open(self, name: str) -> File:
        file = self._files[name]
        return _FileByFunction(name, self._found.sizes[file], partial(self._read, file))

    def _read(self, file: FileKey, start: int, out: memoryview) -> None:
        seal = self._seal(file)

        def read_copy(host: int) -> None:
            name = self._hosts.describe(host, data_name(self._slot, file))
            self._copies[name] = host, file
            whole = Extent(name, 0, seal.size, (), seal.block, seal.checksums)
            self._checked.read(whole, start, out)

        self._from_any(self._orders[file], read_copy)

    def _open_copy(self, path: str) -> File:
        host, file = self._copies[path]
        if host == self._hosts.own:
            return open_file(path)
        fetch = partial(self._hosts.fetch_into, self._client, host, data_name(self._slot, file))
        return _FileByFunction(path, self._found.sizes[file], fetch)

    def _seal(self, file: FileKey) -> Seal:
        if file not in self._seals:
            hosts = self._orders[file] = self._hosts.nearest_first(self._found.file_hosts[file])
            self._seals[file] = self._read_record(hosts, seal_name(self._slot, file), Seal)
        return self._seals[file]

    def _read_record(self, hosts: list[int], name: str, kind: type[_Record]) -> _Record:
        def read_copy(host: int) -> _Record:
            data = self._hosts.read_record(self._client, host, name)
            record = records.decode(data, kind, path := self._hosts.describe(host, name))
            if record.serial != self._found.id.serial:
                raise CheckpointError(f"{path} has been replaced by a later snapshot's")
            return record

        return self._from_any(hosts, read_copy)

    def _from_any(self, hosts: list[int], read: Callable[[int], T]) -> T:
        """The result from the first host that works. One that fails goes to the end of `hosts`."""
        errors: list[CheckpointError] = []
        for host in hosts.copy():
            try:
                return read(host)
            except CheckpointError as error:
                errors.append(error)
                hosts.append(hosts.pop(0))
                if len(errors) < len(hosts) and host not in self._logged:
                    self._logged.add(host)
                    log.warning("%s: %s. Trying another copy", self.location, error)
        # A copy that is out of reach may be sound, so the run must not fall back for it.
        raise next((error for error in errors if error.errno == errno.ECOMM), errors[0])


def restore_copies(call: Call, hosts: Hosts, found: FoundSnapshot, copies: int) -> None:
    """Replaces the copies that went with a lost host, so that the next may be lost. Collective."""
    slot = found.id.slot
    with call.attempt(), FileClient() as client:
        for file, have_it in found.file_hosts.items():
            ranks = hosts.ranks[hosts.own]
            is_ours = ranks[file.rank % len(ranks)] == hosts.rank
            if is_ours and hosts.own in hosts.further(have_it, copies):
                out = new_mapped_file(hosts.folder, data_name(slot, file), found.sizes[file])
                fetch_copy(hosts, client, have_it[0], slot, file, memory.bytes_of(out))
        if hosts.is_leader and hosts.own not in found.manifest_hosts:
            host = hosts.nearest_first(found.manifest_hosts)[0]
            manifest = hosts.read_record(client, host, manifest_name(slot))
            hosts.folder.write(manifest_name(slot), manifest)
