"""The environment variables."""

import math
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from anyshard.errors import InvalidValueError

DEFAULT_TIMEOUT = 600.0

_environment_lock = threading.Lock()
_blocks: Counter[str] = Counter()  # how many are running, for each variable that they set
_before: dict[str, str | None] = {}


def timeout() -> float:
    """How many seconds a rank waits for another: `ANYSHARD_TIMEOUT`."""
    return _parse_timeout(os.environ.get("ANYSHARD_TIMEOUT", "").strip())


@lru_cache(maxsize=1)
def _parse_timeout(text: str) -> float:
    try:
        seconds = float(text or DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e7:
        raise InvalidValueError(
            f"ANYSHARD_TIMEOUT must be seconds, above 0 and up to 1e7: got {text!r}"
        )
    return seconds


def seconds(limit: float | None) -> float:
    """A `timeout=` argument, for which None means `timeout()`."""
    if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
        raise InvalidValueError(f"timeout must be seconds, or None: got {limit!r}")
    return timeout() if limit is None else limit


def pause() -> float:
    """How long one rank may wait for something else while the others wait for it."""
    return min(timeout() / 4, 0.5)


def transport() -> str:
    """`ANYSHARD_TRANSPORT`: "auto", "staged" (no direct reads) or "c10d" (no shared memory).

    Tests also use "collectives", with which CPUs take the path of NCCL, over Gloo.
    """
    choice = os.environ.get("ANYSHARD_TRANSPORT", "").strip().lower() or "auto"
    if choice not in ("staged", "auto", "c10d", "collectives"):
        raise InvalidValueError(f"ANYSHARD_TRANSPORT must be staged, auto or c10d: got {choice!r}")
    return choice


def cuda_ipc() -> bool:
    """`ANYSHARD_CUDA_IPC`: 1 lets ranks that can't use NCCL read each other's GPU memory."""
    choice = os.environ.get("ANYSHARD_CUDA_IPC", "").strip() or "0"
    if choice not in ("0", "1"):
        raise InvalidValueError(f"ANYSHARD_CUDA_IPC must be 0 or 1: got {choice!r}")
    return choice == "1"


@contextmanager
def temporarily(**variables: str) -> Iterator[None]:
    """Sets variables for a block, since PyTorch takes some of a new group's settings only so."""
    with _environment_lock:
        for name, value in variables.items():
            if not _blocks[name]:  # other threads may be in such blocks, with the same value
                _before[name] = os.environ.get(name)
            _blocks[name] += 1
            os.environ[name] = value
    try:
        yield
    finally:
        with _environment_lock:
            for name in variables:
                _blocks[name] -= 1
                if not _blocks[name]:
                    _restore(name, _before.pop(name))


def _restore(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def shared_memory_allowed() -> bool:
    return transport() in ("auto", "staged")
