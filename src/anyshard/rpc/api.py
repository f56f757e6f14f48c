"""The functions of `anyshard.rpc`."""

from __future__ import annotations

import atexit
import enum
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from anyshard import settings
from anyshard.errors import InvalidTypeError, InvalidValueError, UnsupportedError, explaining
from anyshard.net.addresses import Address
from anyshard.net.byte_stream import StreamEndpoint
from anyshard.net.rendezvous import Rendezvous
from anyshard.rpc import pool, worker
from anyshard.rpc.agent import Agent
from anyshard.rpc.device_maps import real_devices
from anyshard.rpc.exposure import Exposed, name_of
from anyshard.rpc.futures import Future
from anyshard.rpc.handshake import Handshake
from anyshard.rpc.options import Options, seconds
from anyshard.rpc.rref import RRef
from anyshard.rpc.worker import StateError, WorkerInfo, WorkerSetup

To = str | int | WorkerInfo

_changing = threading.Lock()  # held while RPC starts or shuts down
_running: Callable[[], Agent] = worker.running


class BackendType(enum.Enum):
    """There is one backend. PyTorch's name for its own is accepted."""

    TENSORPIPE = "TENSORPIPE"


def is_available() -> bool:
    return True


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Options | None = None,
    *,
    secret: str | bytes | None = None,
) -> None:
    """Collective: makes this process a worker, and waits for all the others.

    `rank` and `world_size` default to torchrun's variables, or else the process group's. The wait
    ends after the options' `rpc_timeout`, or after `ANYSHARD_TIMEOUT` if they leave that alone.
    """
    options = Options() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, Options):
        raise InvalidTypeError(f"rpc_backend_options must be anyshard.rpc.Options: got {options!r}")
    options.check()
    if not isinstance(name, str) or not 0 < len(name) < 128 or not name.isprintable():
        raise InvalidValueError(f"a worker's name is 1 to 127 printable characters: got {name!r}")
    if backend is not None and str(getattr(backend, "name", backend)).upper() != "TENSORPIPE":
        raise InvalidValueError(f"backend must be None, as there is only one: got {backend!r}")
    rank, world_size = _rank_and_size(options.init_method, rank, world_size)
    timeout = seconds(options.rpc_timeout)
    if options.rpc_timeout in (0, Options.rpc_timeout):
        timeout = settings.timeout()
    exposed = Exposed(options.expose, name)
    with _changing, explaining(), ExitStack() as undo:
        if worker.agent is not None:
            raise StateError(f"RPC is running already, as {worker.agent.name}: call shutdown first")
        handshake = Handshake(options.secret if secret is None else secret, options, timeout)
        undo.callback(handshake.channel.close)
        rendezvous = Rendezvous(
            options.init_method, rank, handshake.channel.keys.is_local, handshake.deadline
        )
        undo.callback(rendezvous.close)
        address = Address.parse(
            handshake.channel.listen(str(Address(options.host or rendezvous.host, 0)))
        )
        if address.is_wildcard:
            address = address._replace(host=rendezvous.host)
        endpoint = StreamEndpoint(address.host, options.trusted_network)
        undo.callback(endpoint.close)
        maps = {
            to: [(str(a), str(b)) for a, b in m.items()] for to, m in options.device_maps.items()
        }
        own = WorkerSetup(
            name=name,
            rank=rank,
            world_size=world_size,
            address=str(address),
            unix_address=endpoint.unix_address,
            tcp_address=endpoint.tcp_address,
            max_message_bytes=options.max_message_bytes,
            devices=real_devices(),
            listed_devices=list(map(str, options.devices)),
            device_maps=maps,
        )
        agent = Agent(own, handshake, handshake.run(own, rendezvous), endpoint, exposed, options)
        undo.pop_all()
        worker.install(agent)
        handshake.hand_over(agent.on_event)


def _rank_and_size(init_method: str, rank: Any, world_size: Any) -> tuple[int, int]:
    query = parse_qs(urlparse(str(init_method)).query)
    found = []
    for key, given, of_group in (
        ("rank", rank, dist.get_rank),
        ("world_size", world_size, dist.get_world_size),
    ):
        if given is None or given == -1:
            text = query[key][0] if key in query else os.environ.get(key.upper(), "")
            if not text and not dist.is_initialized():
                raise (InvalidValueError if key == "rank" else UnsupportedError)(
                    f"init_rpc needs {key}: pass it, set {key.upper()} or start under torchrun. "
                    "Workers can't join or leave later"
                )
            given = int(text) if text.isdecimal() else text or of_group()
        if type(given) is not int:
            raise InvalidTypeError(f"{key} must be an integer: got {given!r}")
        found.append(given)
    if not 0 <= found[0] < found[1]:
        raise InvalidValueError(
            f"rank must be from 0 to below world_size {found[1]}: got {found[0]}"
        )
    return found[0], found[1]


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Stops this worker. Collective if `graceful`: it serves until all workers and calls are done.

    Raises PeerError if a worker has gone, and PeerTimeoutError after `timeout` (0 is no limit).
    RPC is stopped either way, and `init_rpc` may be called again.
    """
    limit = seconds(timeout)
    if graceful and pool.is_serving():
        raise StateError("a graceful shutdown inside a call or callback would wait for itself")
    agent = _running()
    try:
        if graceful:
            with _changing:
                _running().await_all(limit)
    finally:
        agent.close()
        if worker.agent is agent:
            worker.install(None)


@atexit.register
def _stop_at_exit() -> None:
    if worker.agent is not None:
        shutdown(graceful=False)


def get_worker_info(worker_name: To | None = None) -> WorkerInfo:
    """A worker's name and rank; by default, this one's."""
    agent = _running()
    return agent.find(agent.rank if worker_name is None else worker_name).info


def get_rpc_timeout() -> float:
    """The default timeout of a call, in seconds."""
    return _running().rpc_timeout


def rpc_sync(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> Any:
    """Runs `func(*args, **kwargs)` on worker `to`, and returns its result or raises its error.

    `timeout` is in seconds: -1 is the options' `rpc_timeout`, and 0 is no limit.
    """
    agent = _running()
    return agent.call(agent.find(to), *_named_call(func, args, kwargs), agent.seconds(timeout))


def rpc_async(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> Future[Any]:
    """Like `rpc_sync`, but returns a future. The arguments may be changed once it has returned."""
    agent = _running()
    return agent.call_async(
        agent.find(to), *_named_call(func, args, kwargs), agent.seconds(timeout)
    )


def remote(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1.0,
) -> RRef[Any]:
    """Like `rpc_async`, but the result stays on `to`. An error is raised where it is used."""
    agent = _running()
    return agent.call_remote(
        agent.find(to), *_named_call(func, args, kwargs), agent.seconds(timeout)
    )


def _named_call(func: Any, args: Any, kwargs: Any) -> tuple[str, Sequence[Any], dict[str, Any]]:
    """A call as a function's name, with all that was bound to it among the arguments."""
    args, kwargs = () if args is None else args, {} if kwargs is None else kwargs
    if not isinstance(args, (tuple, list)):
        raise InvalidTypeError(f"args must be a tuple, as in args=(x,): got {type(args).__name__}")
    if type(kwargs) is not dict and not isinstance(kwargs, Mapping):
        raise InvalidTypeError(f"kwargs must be a dict: got {type(kwargs).__name__}")
    if type(func) is not FunctionType:
        if isinstance(func, functools.partial):
            return _named_call(func.func, (*func.args, *args), {**func.keywords, **kwargs})
        bound = getattr(func, "__self__", None)
        if not isinstance(bound, type | ModuleType | None):
            func, args = getattr(type(bound), func.__name__), (bound, *args)
    return name_of(func), args, dict(kwargs)
