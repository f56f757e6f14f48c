"""Where files live: on a disk, or in an object store. A place is an absolute path or a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

from anyshard.errors import CheckpointError, InvalidTypeError, InvalidValueError
from anyshard.formats.storage.base import File, Storage
from anyshard.formats.storage.disk import Disk
from anyshard.formats.storage.recording import RecordedBucket, Recording
from anyshard.formats.stored import StoredFile

T = TypeVar("T")
Location = str | os.PathLike[str]

SCHEMES = ("s3", "gs", "az")
_OTHER_SCHEMES = ("s3a", "gcs", "abfs", "abfss", "azure", "hf", "hdfs", "http", "https", "file")
_URL = re.compile(r"(\w+):(/+)(.*)", re.DOTALL)
_DISK = Disk()
_HEADERS_AT_ONCE = 32

_recorded: ContextVar[tuple[Recording, dict[str, bytes]] | None]
_recorded = ContextVar("recorded", default=None)


def as_place(location: Location) -> str:
    """An absolute path, or a URL with no slash at its end."""
    is_path = isinstance(location, str | os.PathLike)
    if not is_path or not (text := os.fsdecode(location)) or "\0" in text:
        raise InvalidTypeError(f"a checkpoint's place is a path or a URL, not {location!r:.80}")
    if (url := _URL.fullmatch(text)) and url[1].lower() in SCHEMES:  # pathlib leaves one slash
        steps = [step for step in url[3].split("/") if step]
        if not steps or {".", ".."} & set(steps):
            raise InvalidValueError(f"{text} must be like {url[1]}://bucket/folder, with no dots")
        return f"{url[1].lower()}://{'/'.join(steps)}"
    if url and (len(url[2]) > 1 or url[1].lower() in _OTHER_SCHEMES):
        raise InvalidTypeError(
            f"{text} is a URL, but not s3://, gs:// or az://; mount the storage and give a path"
        )
    path = os.path.abspath(os.path.expanduser(text))
    mangled = re.match(rf".*?/({'|'.join(SCHEMES)}):(?=/)", path)
    if mangled and not os.path.exists(mangled[0]):
        raise InvalidValueError(f"{path} is a URL that has been made into a path; pass the URL")
    return path


def is_url(place: str) -> bool:
    return place.partition("://")[0] in SCHEMES


def storage_of(place: str) -> Storage:
    if not is_url(place):
        return _DISK
    try:
        from anyshard.formats.storage.bucket import bucket_of
    except ImportError as error:
        raise CheckpointError(f"for {place}, install anyshard[cloud]: {error}") from None
    if (recorded := _recorded.get()) is not None:
        return RecordedBucket(bucket_of(place), *recorded)
    return bucket_of(place)


@contextmanager
def recording_in(recording: Recording | None) -> Iterator[None]:
    """Within the block, object stores are read through `recording`, or with None directly."""
    token = _recorded.set(None if recording is None else (recording, {}))
    try:
        yield
    finally:
        _recorded.reset(token)


def for_each_file(function: Callable[[str], T], files: Sequence[str]) -> list[T]:
    """The result of `function` for each file. Those in an object store are read side by side."""
    if len(files) < 2 or not is_url(files[0]):
        return list(map(function, files))
    with ThreadPoolExecutor(_HEADERS_AT_ONCE, "anyshard-read") as pool:
        results = [pool.submit(copy_context().run, function, file) for file in files]
        try:
            return [result.result() for result in results]
        finally:
            pool.shutdown(cancel_futures=True)


def open_file(file: str, known: StoredFile | None = None) -> File:
    return storage_of(file).open(file, known)


def read_whole(file: str, limit: int) -> bytes:
    with open_file(file) as opened:
        if (size := opened.about.size) > limit:
            raise CheckpointError(f"{file} has {size} bytes, and the limit is {limit}")
        return bytes(opened.read(0, size))


def write_whole(file: str, data: bytes) -> None:
    with storage_of(file).create(file, len(data), 0) as write:
        write(memoryview(data))


def inside(folder: str, name: object, listed_in: str) -> str:
    """The place of a file that another names, which must not lead out of the folder."""
    if not isinstance(name, str) or "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise CheckpointError(f"{listed_in} names {name!r}, which is not a file inside its folder")
    return os.path.join(folder, name)
