"""How processes first find each other, from a launcher's variables or an `init_method`.

`job_store` is for starting a process group, and `Rendezvous` is for starting RPC.
"""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch.distributed as dist

from anyshard import settings
from anyshard.errors import (
    AnyshardError,
    InvalidValueError,
    PeerError,
    PeerTimeoutError,
    TooManyFilesError,
    explaining,
    name_ranks,
    tolerating,
)
from anyshard.net import sockets, stores
from anyshard.net.addresses import (
    LOOPBACK,
    Address,
    host_for_peers_of,
    is_job_on_one_host,
    is_loopback_everywhere,
    own_host,
)
from anyshard.runtime import (
    c10d_private,
    launchers,
)

_STORE_DESCRIPTORS = 16  # a c10d store that lacks them retries until its timeout, or aborts
_LIST_BYTES = 1 << 20


class StalledError(PeerTimeoutError):
    """A store's server accepts connections but does not answer."""


@explaining()
def job_store() -> tuple[dist.Store, int, int]:
    """Collective. An empty store that the job's ranks share, this one's rank, and their number."""
    task = _task_to_join_as()
    is_alone = task is None and int(os.environ.get("WORLD_SIZE", "1")) == 1
    if is_alone and not ("MASTER_PORT" in os.environ and "RANK" in os.environ):
        return dist.HashStore(), 0, 1
    sockets.require_descriptors(_STORE_DESCRIPTORS)
    place = () if task is None else (task.rank, task.size)
    shared, rank, size = next(dist.rendezvous("env://", *place))
    prefix = _new_prefix(dist.PrefixStore("anyshard", shared), rank, size)
    return dist.PrefixStore(prefix, shared), rank, size


def _task_to_join_as() -> launchers.Task | None:
    """This process's task, if `srun` or `mpirun` has started the job's ranks without torchrun."""
    task, size = launchers.own_task(), os.environ.get("WORLD_SIZE")
    if task is None or (size is not None and ("RANK" in os.environ or int(size) != task.size)):
        return None
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise InvalidValueError(
            f"{task.launcher} has started this process as task {task.rank} of {task.size}, but "
            "they cannot find each other. Give them all MASTER_ADDR, the name of the first task's "
            "host, and MASTER_PORT, a free port there. If each is a job by itself, set WORLD_SIZE=1"
        )
    return task


def _new_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A name that all ranks of this start of the job share, and no earlier start had.

    torchrun keeps its store when it restarts workers, and Gloo would connect to the dead ones'
    addresses in it. So rank 0 proposes a name, and confirms it when every rank has signed for it.
    A rank that signs for an old name is one too many, or never sees it confirmed.
    """
    name, is_counted = "", False
    if rank == 0:
        store.set("proposal", secrets.token_hex(8))
    for _ in _polls(time.monotonic() + settings.timeout()):
        if store.check(["proposal"]) and (proposal := store.get("proposal").decode()) != name:
            name = proposal
            store.set(f"{name}/{rank}", "")
            is_counted = store.add(f"{name}/count", 1) <= size
        if rank == 0 and store.add(f"{name}/count", 0) == size:
            store.set(f"{name}/confirmed", "")
        if is_counted and store.check([f"{name}/confirmed"]):
            return name
    absent = [other for other in range(size) if not store.check([f"{name}/{other}"])]
    absent = absent if is_counted and absent else [0]
    raise PeerTimeoutError(
        f"{name_ranks(absent)} did not start the process group within {settings.timeout():g} s. "
        "Every rank must make the first mesh; ANYSHARD_TIMEOUT sets how long they wait",
        absent,
    )


class Rendezvous:
    """Short texts that workers post for each other, in a c10d store or in files.

    Rank 0 posts its address here. Anyone who reaches the store can write to it, so it holds no
    secret and nothing in it is trusted. `host` is the address that this worker should listen on.
    """

    def __init__(self, init_method: str, rank: int, is_local: bool, deadline: float) -> None:
        """With `is_local` there is no secret, and nothing may listen beyond loopback."""
        self._store: dist.Store | None = None
        self._path, self._deadline = "", deadline
        self.is_rank_0s = False  # so it goes when rank 0 does
        url = urlparse(str(init_method))
        master = None
        if url.scheme == "file" and url.path:
            self._path = url.path
        elif url.scheme == "tcp":
            master = Address.parse(f"tcp://{url.netloc}")
        elif url.scheme != "env":
            raise InvalidValueError(
                f"init_method must be env://, tcp://host:port or file:///path: got {init_method!r}"
            )
        elif os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
            master = _master_in_environment()
        elif dist.is_initialized():
            self._store = c10d_private.default_store()
        else:
            raise InvalidValueError(
                "init_rpc can't find the other workers: start under torchrun, set MASTER_ADDR and "
                "MASTER_PORT, or pass Options(init_method='tcp://127.0.0.1:29500')"
            )
        if master is None:
            self.host = LOOPBACK if is_local else own_host()
        else:
            self._open(master, rank, is_local, deadline)

    def get(self, key: str) -> str:
        if self._store is not None:
            key = f"anyshard/rpc/{key}"
            with suppress(dist.DistError):  # rank 0 has closed it
                if self._store.check([key]):
                    return self._store.get(key)[:200].decode(errors="replace")
        else:
            with tolerating(FileNotFoundError), open(self._file(key), errors="replace") as file:
                return file.read(200)
        return ""

    def set(self, key: str, text: str) -> None:
        if self._store is not None:
            with suppress(dist.DistError):
                self._store.set(f"anyshard/rpc/{key}", text)
            return
        try:
            self._file(key).unlink(missing_ok=True)
            if text:
                with tolerating(FileExistsError), self._file(key).open("x") as file:
                    file.write(text)
        except TooManyFilesError:
            raise
        except OSError as error:
            raise InvalidValueError(f"init_method's folder can't be written: {error}") from None

    @property
    def is_in_files(self) -> bool:
        return bool(self._path)

    def change_list(self, change: Callable[[list[str]], list[str]]) -> list[str]:
        """Changes a shared list of lines in one step, and returns the new one."""
        try:
            return self._change_file(change) if self._path else self._change_stored(change)
        except dist.DistError as error:
            raise PeerError(f"rank 0's store has gone: {error!s:.200}", [0]) from None
        except AnyshardError:  # a timeout is an OSError too
            raise
        except OSError as error:
            raise InvalidValueError(f"init_method's folder can't be written: {error}") from None

    @explaining()
    def _change_file(self, change: Callable[[list[str]], list[str]]) -> list[str]:
        with open(os.open(self._file("workers"), os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            for _ in _polls(time.monotonic() + settings.timeout()):
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
            else:
                raise PeerTimeoutError(f"another process keeps {self._file('workers')} locked")
            lines = change(_lines(file.read(_LIST_BYTES)))
            file.seek(0)
            file.write("\n".join(lines).encode())
            file.truncate()
            file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
        return lines

    def _change_stored(self, change: Callable[[list[str]], list[str]]) -> list[str]:
        assert self._store is not None
        old, deadline = b"", time.monotonic() + settings.timeout()
        while time.monotonic() < deadline:
            new = "\n".join(lines := change(_lines(old[:_LIST_BYTES]))).encode() + b"\n"
            change_it = partial(self._store.compare_set, "anyshard/rpc/workers", old, new)  # type: ignore[arg-type]
            if (old := _in_time(change_it, self._deadline)) == new:
                return lines
        raise PeerTimeoutError("the list of workers in the store never stopped changing")

    def close(self) -> None:
        self._store = None

    def _file(self, key: str) -> Path:
        return Path(f"{self._path}.rpc-{key}")  # beside the file, which a process group may use

    def _open(self, master: Address, rank: int, is_local: bool, deadline: float) -> None:
        sockets.require_descriptors(_STORE_DESCRIPTORS)
        try:
            where = master.resolved()
        except OSError as error:
            raise InvalidValueError(f"can't find the host of {master}: {error}") from None
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and (
            str(master.port) == os.environ.get("MASTER_PORT")
        )
        is_one_host = is_torchruns and is_job_on_one_host()
        if is_local and not (where.is_loopback or is_one_host):
            raise InvalidValueError(
                f"refusing to meet at {master} without a secret. Use 127.0.0.1 on one machine, "
                "or give every worker the same secret= or ANYSHARD_SECRET"
            )
        # A machine's own name can mean loopback there, and its real address everywhere else.
        is_loopback = where.is_loopback and (is_local or is_loopback_everywhere(master.host))
        self.host = LOOPBACK if is_loopback or is_one_host else host_for_peers_of(master.host)
        self.is_rank_0s = not is_torchruns
        if rank == 0 and not is_torchruns:
            self._store = _serve(where, is_loopback)
        else:
            self._store = _join(where, deadline)


def _lines(data: bytes) -> list[str]:
    return data.decode(errors="replace").splitlines()


def _master_in_environment() -> Address:
    host, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    return Address.parse(f"tcp://{f'[{host}]' if ':' in host else host}:{port}")


def _serve(where: Address, is_loopback: bool) -> dist.Store:
    """A store that a process group of this process may share, whichever is made first."""
    fd = None
    try:
        if is_loopback:  # left alone, a store listens on every interface
            try:
                fd = socket.create_server(where, family=where.family, backlog=4096).detach()
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        return dist.TCPStore(
            *where, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=fd
        )
    except (OSError, RuntimeError) as error:
        raise InvalidValueError(
            f"rank 0 can't listen on {where}: choose a free port. {str(error).splitlines()[0]}"
        ) from None


def _join(where: Address, deadline: float) -> dist.Store:
    for _ in _polls(deadline):  # the store's own wait is deaf to Ctrl-C
        store: dist.Store | None = _in_time(partial(_connect, where), deadline)
        if store is not None:
            return store
    raise PeerTimeoutError(f"init_rpc timed out: rank 0 never listened on {where}", [0])


def _connect(where: Address) -> dist.Store | None:
    with tolerating(OSError, dist.DistError), sockets.dial_tcp(where):
        return dist.TCPStore(*where, timeout=timedelta(seconds=10))
    return None


def _in_time(ask: Callable[[], Any], deadline: float) -> Any:
    if not (answer := stores.in_time(ask, deadline - time.monotonic())).done():
        raise StalledError("init_rpc timed out: rank 0's store does not answer", [0])
    return answer.result()


def _polls(deadline: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses until `deadline`."""
    start = time.monotonic()
    yield
    while (now := time.monotonic()) < deadline:
        time.sleep(min(0.002 + (now - start) / 10, 0.25))
        yield
