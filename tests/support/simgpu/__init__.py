"""A simulated accelerator, and what tests can ask of it. See README.md in this folder.

Importing this needs neither the simulator nor torch.
"""

import os
import re
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    """A collective, or a batch of sends and receives."""

    name: str  # such as "all_gather", or "send/recv"
    nbytes: int  # of its inputs or of its outputs, whichever are larger
    group: str  # the group's name
    size: int  # the number of ranks in the group
    thread: str


launches: list[Launch] = []  # this process's, in order


@dataclass
class Usage:
    """What a process asked of its devices. The counters are by name; `total()` adds one up."""

    kernels: Counter = field(default_factory=Counter)
    copies: Counter = field(default_factory=Counter)  # between host and device
    waits: Counter = field(default_factory=Counter)  # by the host, for the device
    polls: Counter = field(default_factory=Counter)  # those that found the work done
    pinned: Counter = field(default_factory=Counter)  # allocations
    launches: list[Launch] = field(default_factory=list)
    peak_bytes: int = 0  # on the current device, above what was in use at the start

    @property
    def collective_bytes(self):
        return sum(launch.nbytes for launch in self.launches)


def is_active():
    import torch

    return hasattr(torch, "sim")


@contextmanager
def measure():
    """Yields a `Usage`, which is filled in at the end. It covers all threads, and doesn't nest."""
    import torch

    native, usage, first = sys.modules["_sim"], Usage(), len(launches)
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_reserved()
    native.take_counts()
    yield usage
    for (kind, name), count in native.take_counts().items():
        getattr(usage, kind)[name] = count
    usage.launches = launches[first:]
    usage.peak_bytes = torch.accelerator.max_memory_reserved() - before


def limit_queue(launches=1024, holds_gil=False):
    """Sets how many launches may be unfinished, and whether one that must wait keeps the GIL."""
    sys.modules["_sim"].limit_queue(launches, holds_gil)


@contextmanager
def taking_reports(pattern):
    """Yields a list that, at the end, has this process's reports that match `pattern`.

    Those don't fail the test. Without the simulator, the list stays empty.
    """
    taken = []
    if not is_active():
        yield taken
        return
    native = sys.modules["_sim"]
    native.hold_reports()
    try:
        yield taken
    finally:
        for report in native.release_reports():
            (taken.append if re.search(pattern, report) else native.report)(report)


def collect_reports(pid="*"):
    """Takes the reports that one process or all have left, as text. It is empty if none has."""
    folder, reports = os.environ.get("SIM_REPORTS"), Counter()
    for path in Path(folder).glob(str(pid)) if folder else ():
        reports.update(path.read_text().splitlines())
        path.unlink()
    return "\n".join(f"{count} x {report}" for report, count in reports.items())
