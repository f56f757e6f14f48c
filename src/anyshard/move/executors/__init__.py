"""Executors: each is compiled from a phase of a schedule, and then runs it any number of times.

| executor | when | cost |
| --- | --- | --- |
| `in_vote` | the move is the all-gather of one tiny tensor's rows | no further message |
| `small` | a few ranks of one host move a few MiB at most | two copies, and one signal or none |
| `delta` | the caller asks for it, and nothing is reduced | packing and a digest at each end |
| `native` | on NCCL or XCCL, unless it can't do the reduction | collectives, and fused copies |
| `direct` | the receiver can reach the sender's memory, and the boxes are large | one copy |
| `staged` | every pair that is left, through a transport | two copies |
"""

from anyshard.move.executors import native
from anyshard.move.executors.base import Runner, Setting
from anyshard.move.executors.direct import Direct
from anyshard.move.executors.staged import StagedExecutor
from anyshard.planner.schedule import SchedulePhase


def compile_phase(phase: SchedulePhase, setting: Setting) -> Runner:
    if not phase.rounds:
        return lambda _, packer: packer.copy(phase.copies)
    if native.accepts(phase, setting):
        return native.Native(phase, setting).run
    staged = StagedExecutor(phase, setting)
    if direct := Direct(phase, setting):
        return lambda run, packer: staged.run(run, packer, direct.run(run, packer))
    return staged.run
