"""`Hosts`: which ranks share a `local` folder, and how to read the files of those that don't."""

from __future__ import annotations

import errno
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from anyshard.comm.call import Call
from anyshard.formats.snapshots import records
from anyshard.formats.snapshots.local_folder import SERVED_NAME, LocalFolder
from anyshard.formats.storage.base import failure, naming
from anyshard.net.file_server import FileClient, FileServer, LinkError, ServerAddress


class HostMap:
    """The ranks of each host. A host is known by its position in `ranks`."""

    def __init__(self, ranks: Sequence[Sequence[int]]) -> None:
        self.ranks = ranks
        self.host_of = {rank: host for host, some in enumerate(ranks) for rank in some}

    def partner(self, rank: int, host: int) -> int:
        """The rank on `host` that works with `rank`, so that a host's ranks share the work."""
        position = self.ranks[self.host_of[rank]].index(rank)
        return self.ranks[host][position % len(self.ranks[host])]

    def further(self, have_it: Sequence[int], copies: int) -> list[int]:
        """The hosts that must be sent a file, which the hosts in `have_it` have already."""
        count, found = len(self.ranks), list[int]()
        lacking, host = min(copies, count) - len(have_it), have_it[0]
        while len(found) < lacking:
            host = (host + 1) % count
            if host not in have_it:
                found.append(host)
        return found


class Hosts(HostMap):
    """The hosts of a group, as one rank sees them. Making one is collective."""

    def __init__(self, call: Call, folder: LocalFolder, run_path: str) -> None:
        self.folder, self.rank = folder, call.rank
        servers: list[FileServer] = []
        self.close = weakref.finalize(self, _close, folder, servers)
        self.close.atexit = False

        def enter() -> tuple[str, ServerAddress | None]:
            name = folder.enter(run_path)
            if len(call.ranks) == 1:
                return name, None
            servers.append(FileServer(folder.path, SERVED_NAME, call.channel.connections.host))
            return name, servers[0].address

        ranks_by_name: dict[str, list[int]] = {}
        self._addresses: dict[int, ServerAddress] = {}
        for (name, address), (rank,) in call.step(enter, tuple[str, ServerAddress | None]):
            ranks_by_name.setdefault(name, []).append(rank)
            self._addresses[rank] = address
        super().__init__(list(ranks_by_name.values()))
        self.own = self.host_of[self.rank]
        self.is_leader = self.ranks[self.own][0] == self.rank  # it looks after the host's folder

    def nearest_first(self, hosts: Iterable[int]) -> list[int]:
        """This rank's own host, and then the others in an order that spreads the readers."""
        ordered = sorted(set(hosts))
        turn = self.rank % len(ordered)
        return sorted([*ordered[turn:], *ordered[:turn]], key=lambda host: host != self.own)

    def describe(self, host: int, name: str) -> str:
        """A file, as messages name it."""
        if host == self.own:
            return self.folder.path_of(name)
        return f"{name} on the host of rank {self.ranks[host][0]}"

    def fetch_into(
        self, client: FileClient, host: int, name: str, start: int, out: memoryview
    ) -> None:
        with self._reading(host, name) as server:
            client.read_into(server, name, start, out)

    def read_record(self, client: FileClient, host: int, name: str) -> bytes:
        if host == self.own:
            return self.folder.read(name)
        with self._reading(host, name) as server:
            return client.read_whole(server, name, records.MAX_RECORD_BYTES)

    @contextmanager
    def _reading(self, host: int, name: str) -> Iterator[ServerAddress]:
        try:
            with naming(self.describe(host, name)):
                yield self._addresses[self.partner(self.rank, host)]
        except LinkError as error:
            raise failure(self.describe(host, name), "read", error, errno.ECOMM) from None


def _close(folder: LocalFolder, servers: list[FileServer]) -> None:
    folder.leave()
    for server in servers:
        server.close()
