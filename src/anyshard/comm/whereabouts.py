"""Tells the ranks that are waiting for this one where its program is, for their timeout's error."""

from __future__ import annotations

import sysconfig
import threading
from pathlib import Path

from anyshard.comm.connections import Kind
from anyshard.comm.group_state import JobState
from anyshard.runtime import collector

_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)


def answer_waiting_ranks(job: JobState) -> None:
    """Answers each rank that has said it is waiting in a call which this one has not begun."""
    connections = job.connections
    assert connections is not None
    connections.pump(0, connections.news)
    place = b""
    for (peer, key), frame in list(connections.waiting.items()):
        if key in job.histories and job.histories[key].number >= frame.call:
            continue
        endings = list(connections.mailboxes[key].endings.get(peer, ()))
        if not any(ending.call >= frame.call for ending in endings):  # or it waits no more
            place = place or _place_of_main_thread().encode(errors="replace")
            connections.send(peer, Kind.LATE, key, frame.call, place)


def _place_of_main_thread() -> str:
    """Its innermost line, and then the innermost two of the program's own code."""
    frame = collector.other_stacks().get(threading.main_thread().ident or 0)
    if frame is None:
        return "its end"
    innermost, *outer = ((each.f_code, each.f_lineno) for each in collector.callers_of(frame))
    own = [(code, line) for code, line in outer if not code.co_filename.startswith(_LIBRARIES)]
    lines = [f"{code.co_filename}:{line} in {code.co_name}" for code, line in (innermost, *own[:2])]
    return ", from ".join(lines)[:1000]
