"""Counts the bytes that a load reads."""

from pathlib import Path


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])
