"""Runs out of file descriptors on purpose."""

import gc
import os
import resource
import socket
from contextlib import contextmanager, suppress


@contextmanager
def descriptors_left(count):
    """This process can open just `count` more."""
    gc.collect()
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + count + 2, limits[1]))
    try:
        with suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        for fd in taken:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def sockets_to(port):
    """How many of this process's sockets are connected to a TCP port; or with None, all of them."""
    count = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as sock:
                count += port is None or sock.getpeername()[1:2] == (port,)
    return count
