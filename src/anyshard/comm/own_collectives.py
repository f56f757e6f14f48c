"""The program's own c10d collectives: how many it has started, and where it is blocked in one."""

from __future__ import annotations

import dis
import threading
import time
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from anyshard.comm import threads
from anyshard.comm.votes import Ranks
from anyshard.runtime import c10d_private, collector, devices

Counts = dict[str, dict[str, int]]  # operations started, by a group's name and device type

_FUNCTIONAL = str(Path(c10d.__file__).with_name("_functional_collectives.py"))
_OPERATORS = str(Path(torch.__file__).with_name("_ops.py"))
# DDP waits for its collectives in native code, which these files call.
_CALLERS_OF_DDP = {
    str(Path(torch.__file__).parent / file): place
    for file, place in (
        ("autograd/graph.py", "a collective in a backward, such as DDP's"),
        ("nn/parallel/distributed.py", "a collective of DDP"),
        ("distributed/utils.py", "a collective of DDP"),
    )
}
_IDLE_SECONDS = 0.002  # of processor time between two looks, below which a thread is only waiting


class OwnCollectives:
    """Counts the collectives that the program runs on groups which include some of `ranks`."""

    def __init__(self, ranks: Ranks | None = None) -> None:
        ours = set(ranks or ())
        self._counters = c10d_private.operation_counters(
            lambda theirs: ranks is None or len(ours.intersection(theirs)) > 1
        )
        self._at_first = self.numbers()

    def numbers(self) -> list[int]:
        return [count() for count in self._counters.values()]

    def named(self, numbers: list[int] | None = None) -> Counts:
        counts: Counts = {}
        for (name, kind), number in zip(self._counters, numbers or self._at_first, strict=True):
            counts.setdefault(name, {})[kind] = number
        return counts

    def have_run(self) -> bool:
        """Whether any has been started since this was made."""
        return self.numbers() != self._at_first


class Block(NamedTuple):
    """Where a thread is blocked in a collective of the program's own."""

    place: str
    group: str | None = None  # its name, if that is known
    peer: int | None = None  # if it waits only for that rank, to connect to it


class BlockFinder:
    """Finds threads that have stood in a collective since the last look."""

    def __init__(self) -> None:
        self.stream: torch.Stream | None = None  # on which the program computes
        self._places: set[tuple[int, int, int]] = set()  # where threads were at the last look
        self._main_seconds = 0.0  # the main thread's processor time at the last look

    def look(self) -> dict[str, Block]:
        """The blocked threads, by their kind. See `threads.py`."""
        stacks = collector.other_stacks()
        frames = {(ident, id(f), f.f_lasti): f for ident, f in stacks.items()}
        still = {place[0]: frame for place, frame in frames.items() if place in self._places}
        self._places = set(frames)
        main = threading.main_thread().ident
        assert main is not None
        seconds = time.clock_gettime(time.pthread_getcpuclockid(main))
        is_idle, self._main_seconds = seconds - self._main_seconds < _IDLE_SECONDS, seconds
        blocks = {}
        for ident, frame in still.items():
            block = _in_c10d(frame)
            if block is None and ident == main:
                block = self._in_a_wait(frame, is_idle)
            if block is not None:
                blocks[threads.kind_of_other(ident, frame)] = block
        return blocks

    def _in_a_wait(self, innermost: FrameType, is_idle: bool) -> Block | None:
        if _is_calling_wait(innermost):
            return Block(f"a wait in {innermost.f_code.co_name}()")
        for frame in collector.callers_of(innermost):
            if frame.f_code.co_filename == _FUNCTIONAL:
                return Block("a DTensor's collective")
        if self.stream is None:
            place = _CALLERS_OF_DDP.get(innermost.f_code.co_filename)
            return Block(place) if place and is_idle else None
        # An accelerator's collective holds up the stream, and the host at its next look at a value.
        devices.prepare_to_poll(self.stream.device)
        return None if self.stream.query() else Block("a collective on its accelerator")


def _is_calling_wait(frame: FrameType) -> bool:
    """Whether the expression that the frame is evaluating names `wait`, as in `work.wait()`."""
    instructions = list(dis.get_instructions(frame.f_code))
    current = [each for each in instructions if each.offset <= frame.f_lasti][-1]
    first, last = _span(current)
    waits = (each for each in instructions if each.argval in ("wait", "wait_tensor"))
    return any(first <= _span(each)[1] <= last for each in waits)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which an instruction's source begins, and those at which it ends."""
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or [0] * 4)
    return (line, column), (end_line, end_column)


def _in_c10d(innermost: FrameType) -> Block | None:
    code = innermost.f_code
    if code.co_filename == c10d.__file__ and code.co_name in ("isend", "irecv"):
        arguments = collector.locals_of(innermost)
        peer = arguments.get("group_dst", arguments.get("group_src"))
        if isinstance(peer, int):
            place = (
                f"torch.distributed.{code.co_name} (which connects two ranks at their first "
                "contact, unless TORCH_GLOO_LAZY_INIT=0)"
            )
            group = arguments.get("group") or dist.group.WORLD
            return Block(place, peer=dist.get_process_group_ranks(group)[peer])
    if code.co_filename == c10d.__file__ and code.co_name not in ("send", "recv"):
        group = collector.locals_of(innermost).get("group") or dist.group.WORLD
        return Block(f"torch.distributed.{code.co_name}", getattr(group, "group_name", None))
    for frame in collector.callers_of(innermost) if code.co_filename == _OPERATORS else ():
        if "_c10d_functional" in frame.f_code.co_names and _is_calling_wait(frame):
            return Block("a collective in compiled code")
    return None
