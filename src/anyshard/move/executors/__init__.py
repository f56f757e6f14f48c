"""Executors: each turns a phase of a schedule into a function that runs it.

| executor | when | cost |
| --- | --- | --- |
| `native` | the phase is an all-gather or a reduce-scatter, on NCCL or XCCL | collectives |
| `direct` | the receiver can reach the sender's memory, and the boxes are large | one copy |
| `staged` | anything else, through a transport | two copies |

The last two share a phase, message by message, so `staged` runs the rounds for both.
"""

from anyshard.move.executors import native, staged
from anyshard.move.executors.base import Runner, Setting
from anyshard.planner.schedule import Phase


def compile_phase(phase: Phase, setting: Setting) -> Runner:
    if not phase.rounds:
        return lambda _, packer: packer.copy(phase.copies)
    if native.accepts(phase, setting):
        return native.Native(phase).run
    return staged.Staged(phase, setting).run
