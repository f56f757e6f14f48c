"""Calls between processes, with `torch.distributed.rpc`'s names. See docs/rpc.md."""

from anyshard.net.secure_channel import AuthenticationError
from anyshard.rpc import functions
from anyshard.rpc.api import (
    BackendType,
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    is_available,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from anyshard.rpc.exposure import NotExposedError, expose
from anyshard.rpc.options import Options
from anyshard.rpc.rref import RRef
from anyshard.rpc.serialize import register_type
from anyshard.rpc.worker import WorkerInfo

TensorPipeRpcBackendOptions = Options

__all__ = [
    "AuthenticationError",
    "BackendType",
    "NotExposedError",
    "Options",
    "RRef",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "expose",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "register_type",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
