"""Shared memory that this process has exported to its peers, and that it has attached from them.

A peer is sent a storage's file once, maps it, and knows it by a number from then on. The mapping
keeps the memory alive, so the peer is told to drop it when the storage has been freed here.
"""

from __future__ import annotations

import errno
import itertools
import os
import weakref
from collections import deque
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import torch

from anyshard.net.frames import LOST_FILE
from anyshard.runtime import segments

_MOST_LOANS = 4096  # each is a mapping in every reader, and Linux allows a process 65,530


@dataclass
class ExportedMemory:
    """A storage in shared memory, and the peers that have been sent its file."""

    number: int
    fd: int
    inode: int  # a storage can be given another file, even at the same address
    peers: set[int] = field(default_factory=set)  # that may have mapped it
    sent_to: set[int] = field(default_factory=set)  # that need not be sent the file again


class Mappings:
    """This process's exported storages, and its mappings of its peers'."""

    def __init__(self) -> None:
        self.freed: deque[ExportedMemory] = deque()  # whose peers have yet to be told
        self._numbers = itertools.count(1)
        self._exports: dict[
            int, tuple[ExportedMemory, weakref.finalize[Any, Any]]
        ] = {}  # by the storage's id
        self._attached: dict[tuple[int, int], torch.Tensor | OSError] = {}

    def export(self, storage: torch.UntypedStorage) -> ExportedMemory | None:
        """The record under which `storage` is exported, or None if it is not in shared memory."""
        fd, key = segments.shared_fd(storage), id(storage)
        if key in self._exports:
            exported, end = self._exports[key]
            if fd == exported.fd and os.fstat(fd).st_ino == exported.inode:
                return exported
            end()
        if fd is None:
            return None
        exported = ExportedMemory(next(self._numbers), fd, os.fstat(fd).st_ino)
        end = weakref.finalize(storage, self._loan_finalizer, key)
        end.atexit = False
        self._exports[key] = exported, end
        return exported

    def _loan_finalizer(self, key: int) -> None:
        if (entry := self._exports.pop(key, None)) is not None:
            self.freed.append(entry[0])

    def can_lend(self, storage: torch.UntypedStorage) -> bool:
        has_room = len(self._exports) < _MOST_LOANS or id(storage) in self._exports
        return has_room and segments.shared_fd(storage) is not None

    def send_again(self, peers: Set[int]) -> None:
        """Forgets which peers have which file, since a failure may have kept one from arriving."""
        for exported, _ in list(self._exports.values()):
            exported.sent_to -= peers

    def attach(self, peer: int, number: int, fd: int) -> None:
        """Maps a peer's file, and closes it. A failure is kept for whoever needs the memory."""
        if fd == LOST_FILE:
            self._attached[peer, number] = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            return
        try:
            self._attached[peer, number] = segments.map_file(fd, is_writable=False)
        except OSError as error:
            self._attached[peer, number] = error
        finally:
            os.close(fd)

    def attached(self, peer: int, number: int) -> torch.Tensor | None:
        """The bytes of a peer's storage, or None if they have been withdrawn."""
        if isinstance(found := self._attached.get((peer, number)), OSError):
            raise found
        return found

    def drop(self, peer: int, number: int | None = None) -> None:
        """Unmaps one of a peer's storages, or all."""
        numbers = [n for p, n in self._attached if p == peer] if number is None else [number]
        for each in numbers:
            self._attached.pop((peer, each), None)

    def clear(self) -> None:
        self._attached.clear()
        self._exports.clear()
