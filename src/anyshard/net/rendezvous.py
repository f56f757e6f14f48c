"""Where rank 0 posts its address for the others: a c10d store, or a file.

Anyone who reaches the board can write on it, so it holds no secret and nothing on it is trusted.
"""

from __future__ import annotations

import errno
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlparse

import torch.distributed as dist

from anyshard.errors import InvalidValueError, PeerTimeoutError
from anyshard.net import directory
from anyshard.net.addresses import Address
from anyshard.runtime import torch_private

_LOOPBACK = "127.0.0.1"


class Board:
    """`host` is the address that this worker should listen on."""

    def __init__(self, init_method: str, rank: int, is_local: bool, deadline: float) -> None:
        """With `is_local` there is no secret, and nothing may listen beyond loopback."""
        self._store: dist.Store | None = None
        self._path = ""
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
            self._store = torch_private.default_store()
        else:
            raise InvalidValueError(
                "init_rpc can't find the other workers: start under torchrun, set MASTER_ADDR and "
                "MASTER_PORT, or pass Options(init_method='tcp://127.0.0.1:29500')"
            )
        if master is None:
            self.host = _LOOPBACK if is_local else directory.own_host()
        else:
            self._open(master, rank, is_local, deadline)

    def get(self, key: str) -> str:
        if self._store is not None:
            key = f"anyshard/rpc/{key}"
            with suppress(dist.DistError):  # rank 0 has closed it
                if self._store.check([key]):
                    return self._store.get(key)[:200].decode(errors="replace")
        else:
            with suppress(FileNotFoundError), open(self._file(key), errors="replace") as file:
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
                with self._file(key).open("x") as file:
                    file.write(text)
        except FileExistsError:
            pass
        except OSError as error:
            raise InvalidValueError(f"init_method's folder can't be written: {error}") from None

    def close(self) -> None:
        self._store = None

    def _file(self, key: str) -> Path:
        return Path(f"{self._path}.rpc-{key}")  # beside the file, which a process group may use

    def _open(self, master: Address, rank: int, is_local: bool, deadline: float) -> None:
        try:
            where = master.resolved()
        except OSError as error:
            raise InvalidValueError(f"can't find the host of {master}: {error}") from None
        is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and (
            str(master.port) == os.environ.get("MASTER_PORT")
        )
        sizes = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
        is_one_host = is_torchruns and sizes[0] == sizes[1]
        if is_local and not (where.is_loopback or is_one_host):
            raise InvalidValueError(
                f"refusing to meet at {master} without a secret. Use 127.0.0.1 on one machine, "
                "or give every worker the same secret= or ANYSHARD_SECRET"
            )
        # A machine's own name can mean loopback there, and its real address everywhere else.
        is_loopback = where.is_loopback and (is_local or master.host in (where.host, "localhost"))
        if is_loopback or is_one_host:
            self.host = _LOOPBACK
        elif where.is_loopback or os.environ.get("GLOO_SOCKET_IFNAME"):
            self.host = directory.own_host()
        else:
            with socket.socket(where.family, socket.SOCK_DGRAM) as probe:
                probe.connect(where)  # picks a route, and sends nothing
                self.host = probe.getsockname()[0]
        if rank == 0 and not is_torchruns:
            self._store = _serve(where, is_loopback)
        else:
            self._store = _join(where, deadline)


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
    while True:  # the store's own wait is deaf to Ctrl-C
        with suppress(OSError, dist.DistError), socket.create_connection(where, 2) as probe:
            if probe.getsockname() != probe.getpeername():
                return dist.TCPStore(*where, timeout=timedelta(seconds=10))
        if time.monotonic() > deadline:
            raise PeerTimeoutError(f"init_rpc timed out: rank 0 never listened on {where}", [0])
        time.sleep(0.02)
