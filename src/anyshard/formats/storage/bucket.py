"""Objects in S3, Google Cloud Storage or Azure, through obstore, which retries what may pass."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, Literal

import obstore
from obstore import exceptions
from obstore.store import from_url

from anyshard import settings
from anyshard.errors import CheckpointError, MissingFileError
from anyshard.formats.storage.base import File, Listing, Storage, Write, failure
from anyshard.formats.storage.credentials import VARIABLES, store_options
from anyshard.formats.stored import StoredFile

_PART_BYTES, _MIN_PART_BYTES, _MOST_PARTS = 8 << 20, 5 << 20, 10_000
_MOST_UPLOADS = 8
_LONGEST_RETRY = 180.0  # seconds. A request's signature lasts little longer
_DENIED = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)

Version = dict[str, str]  # of an object, for a conditional put

_users: set[int] = set()  # the process that has started obstore's threads


class ConflictError(CheckpointError):
    """A conditional put found another version of its object."""


@contextmanager
def _naming(url: str, action: str = "read") -> Iterator[None]:
    try:
        yield
    except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
        raise ConflictError(f"{url} has been replaced") from None
    except CheckpointError:
        raise
    except (exceptions.BaseError, OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and action == "read":
            raise failure(url, action, error, errno.ENOENT) from None
        reason, _, detail = str(error).partition("\n\nDebug source")
        causes = re.findall(r'message: "([^"]+)"', detail)[-1:]  # such as a refused connection
        causes += ["it timed out"] if "TimedOut" in detail else []
        reason = re.sub(r"<\?xml.*?<Code>(.*?)</Code>.*", r"\1", reason, flags=re.DOTALL)
        is_denied = isinstance(error, _DENIED) or re.search(r"status code: 40[13]", reason)
        text = " ".join(": ".join([reason, *causes]).split())[:600]
        raise failure(url, action, text, errno.EACCES if is_denied else errno.ECOMM) from None


def bucket_of(url: str) -> Bucket:
    if _users - {os.getpid()}:
        raise CheckpointError(
            f"cannot reach {url} from a process that was forked after its parent used an object "
            "store; start it with multiprocessing's spawn or forkserver"
        )
    _users.add(os.getpid())
    variables = frozenset(item for item in os.environ.items() if item[0].startswith(VARIABLES))
    with _naming(url):
        return _bucket("/".join(url.split("/")[:3]), variables, settings.timeout())


@lru_cache(maxsize=16)
def _bucket(root: str, variables: object, timeout: float) -> Bucket:
    """A client for a bucket. Its requests time out before the ranks that wait for this one do."""
    config, client = store_options(root.partition(":")[0])
    patience = timedelta(seconds=min(timeout / 4, _LONGEST_RETRY))
    first = timedelta(seconds=0.1)
    backoff = {"init_backoff": first, "max_backoff": max(patience / 8, 2 * first), "base": 2}
    options: dict[str, Any] = {
        "client_options": {"timeout": patience / 3, **client},
        "retry_config": {"backoff": backoff, "max_retries": 100, "retry_timeout": patience},
    }
    return Bucket(root, from_url(root, **options, **config))


def _described(meta: Any) -> StoredFile:
    """Some stores put the tag in quotes, but not in a listing."""
    return StoredFile(meta["size"], meta["e_tag"] and meta["e_tag"].strip('"'))


class _Object(File):
    def __init__(self, url: str, about: StoredFile, store: Any, key: str) -> None:
        super().__init__(url, about)
        self._store, self._key = store, key

    def close(self) -> None:
        """It holds nothing open."""

    def read(self, start: int, count: int) -> memoryview:
        if not count:
            return memoryview(b"")
        if start + count > self.about.size:
            raise self.truncated(self.about.size)
        with _naming(self.path):
            result = obstore.get(self._store, self._key, options={"range": (start, start + count)})
            self.require(self.about, _described(result.meta))
            data = memoryview(result.bytes())
        if len(data) != count:
            raise self.truncated(start + len(data))
        return data

    def read_into(self, start: int, out: memoryview) -> None:
        out[:] = self.read(start, len(out))

    def identity(self) -> str:
        return repr(self.about[:2])


class Bucket(Storage):
    """An object store as a `Storage`. A folder is a prefix, and exists while an object has it."""

    def __init__(self, root: str, store: Any) -> None:
        self._root, self._store = root, store

    def _key(self, url: str) -> str:
        return url[len(self._root) + 1 :]

    def _head(self, url: str) -> Any:
        with _naming(url):
            return obstore.head(self._store, self._key(url))

    def open(self, path: str, known: StoredFile | None = None) -> File:
        return _Object(path, known or _described(self._head(path)), self._store, self._key(path))

    @contextmanager
    def create(self, path: str, size: int, cap: int) -> Iterator[Write]:
        part = max(min(_PART_BYTES, cap // 4), _MIN_PART_BYTES, -(-size // _MOST_PARTS))
        uploads = min(max(cap // (2 * part) - 1, 1), _MOST_UPLOADS)
        with _naming(path, "write"):
            writer = obstore.open_writer(
                self._store, self._key(path), buffer_size=part, max_concurrency=uploads
            )

        def write(data: memoryview) -> None:
            with _naming(path, "write"):
                writer.write(bytes(data))  # it may keep what it is given

        try:
            yield write
        except BaseException as error:
            with suppress(CheckpointError), _naming(path, "write"):
                writer.__exit__(type(error), error, None)  # which aborts the upload
            raise
        with _naming(path, "write"):
            writer.close()  # until which there is no object

    def version(self, url: str) -> Version | None:
        """The object's version, or None if there is no such object."""
        with suppress(MissingFileError):
            meta = self._head(url)
            return {name: meta[name] for name in ("e_tag", "version") if meta[name] is not None}
        return None

    def put(self, url: str, data: bytes, mode: Any = "overwrite") -> None:
        """Writes a small object. `mode` may also be "create", or the `Version` to replace."""
        with _naming(url, "write"):
            obstore.put(self._store, self._key(url), data, mode=mode, use_multipart=False)

    def listing(self, folder: str) -> Listing:
        with _naming(folder, "list"):
            found = obstore.list_with_delimiter(self._store, key := self._key(folder))
        objects = (meta for meta in found["objects"] if meta["path"] != key)
        files = {os.path.basename(meta["path"]): _described(meta) for meta in objects}
        return Listing(files, [os.path.basename(prefix) for prefix in found["common_prefixes"]])

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        if self.names(path):
            return "folder"
        with suppress(MissingFileError):  # some stores mark a folder with an empty object
            return "file" if self._key(path) and self._head(path)["size"] else None
        return None

    def exists(self, file: str) -> bool:
        return self.version(file) is not None

    def names(self, folder: str) -> list[str]:
        return self.listing(folder).names()

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: about.size for name, about in self.listing(folder).files.items()}

    def remove(self, paths: Iterable[str]) -> None:
        if keys := list(map(self._key, paths)):
            with suppress(CheckpointError), _naming(self._root, "write"):
                obstore.delete(self._store, keys)
