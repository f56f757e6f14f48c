"""What a disk and an object store have in common. Every error names the file."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple, Self

from anyshard.errors import AnyshardError, CheckpointError, MissingFileError, explained
from anyshard.formats.stored import StoredFile

Write = Callable[[memoryview], None]


class Listing(NamedTuple):
    """What is in a folder of an object store."""

    files: dict[str, StoredFile]
    folders: list[str]

    def names(self) -> list[str]:
        return sorted({*self.files, *self.folders})


class File(ABC):
    """A file that is open for reading."""

    def __init__(self, path: str, about: StoredFile) -> None:
        self.path, self.about = path, about

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def read_into(self, start: int, out: memoryview) -> None:
        """Fills all of `out`, or raises."""

    def read(self, start: int, count: int) -> memoryview:
        self.read_into(start, out := memoryview(bytearray(count)))
        return out

    @abstractmethod
    def identity(self) -> str:
        """Text that is equal, on any host, only for files with the same bytes.

        Copies may differ in it.
        """

    def require(self, expected: StoredFile, found: StoredFile) -> None:
        """Raises unless the file is still the one that was described."""
        if expected.modified not in (None, found.modified):
            raise CheckpointError(f"{self.path} changed while it was being read")
        if found.size != expected.size:
            fault = "truncated" if found.size < expected.size else "corrupt"
            raise CheckpointError(
                f"{self.path} is {fault}: it has {found.size} bytes, and should have "
                f"{expected.size}"
            )

    def truncated(self, position: int) -> CheckpointError:
        return CheckpointError(f"{self.path} is truncated: it ends before byte {position + 1}")


class Storage(ABC):
    """The operations on files and folders that a disk and an object store both have."""

    @abstractmethod
    def open(self, path: str, known: StoredFile | None = None) -> File:
        """Opens a file.

        If it is no longer as `known` says, this raises, or else every read does.
        """

    @abstractmethod
    def create(self, path: str, size: int, cap: int) -> AbstractContextManager[Write]:
        """A new file of `size` bytes, written in order, through buffers of about `cap` bytes.

        It is durable after a normal exit, and gone after an exception.
        """

    @abstractmethod
    def kind(self, path: str) -> Literal["file", "folder"] | None:
        """What is at `path`, if anything."""

    def exists(self, file: str) -> bool:
        """Whether there is a file at this path."""
        return self.kind(file) == "file"

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The files and folders in a folder, sorted. There are none in one that doesn't exist."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file in a folder."""

    @abstractmethod
    def remove(self, paths: Iterable[str]) -> None:
        """Deletes those files that it can. What stays is cleared by a later save."""


def failure(file: str, action: str, reason: object, code: int | None) -> CheckpointError:
    """The error for a file that cannot be read or written, with an `errno`."""
    error: CheckpointError
    if isinstance(reason, FileNotFoundError) and action == "read":
        error = MissingFileError(f"{file} is missing")
    else:
        error = CheckpointError(
            f"cannot {action} {file}: {getattr(reason, 'strerror', 0) or reason}"
        )
    error.errno = code
    return error


@contextmanager
def naming(file: str, action: str = "read") -> Iterator[None]:
    """Turns an OSError into a CheckpointError that names `file`."""
    try:
        yield
    except AnyshardError:
        raise
    except OSError as error:
        raise explained(failure(file, action, error, error.errno)) from error
