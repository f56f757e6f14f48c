"""RPC workers for tests. They are called w0, w1 and so on."""

import functools
import inspect
import time
from contextlib import contextmanager

from anyshard import barrier, rpc
from tests.support.jobs import TRANSPORTS, on_ranks

SECRET = "for tests only"


@rpc.expose
def echo(value):
    return value


@contextmanager
def started(rank, **options):
    """RPC among the ranks of the job's process group."""
    rpc.init_rpc(f"w{rank}", rpc_backend_options=rpc.Options(secret=SECRET, **options))
    try:
        yield
    except BaseException:
        rpc.shutdown(graceful=False)
        raise
    rpc.shutdown(timeout=30)


def on_caller(size, transports=TRANSPORTS[:1], **options):
    """Makes a test whose body runs on w0, while the other workers serve from `shutdown`."""

    def decorate(body):
        @functools.wraps(body)
        def everywhere(rank, **kwargs):
            with started(rank, **options):
                if rank == 0:
                    body(**kwargs)
            barrier()  # the body may have pressed Ctrl-C, and later tests use the same ranks

        first = inspect.Parameter("rank", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        rest = inspect.signature(body).parameters.values()
        everywhere.__signature__ = inspect.Signature([first, *rest])
        return on_ranks(size, transports=transports)(everywhere)

    return decorate


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
