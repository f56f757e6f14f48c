"""Runs a phase as all-gathers or reduce-scatters, on backends where those are the faster way.

Each rank's message in a round is padded to the round's largest, so shards need not be even.
"""

from __future__ import annotations

import torch

from anyshard.move.executors.base import Run, Setting
from anyshard.move.packing import Packer
from anyshard.planner.schedule import Phase, Round, aligned

_REDUCIBLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def accepts(phase: Phase, setting: Setting) -> bool:
    if not setting.runs_collectives or phase.kind != "reduce_scatter":
        return setting.runs_collectives and phase.kind == "all_gather"
    # The backend reduces in the dtype that is sent, and its max and min may drop a NaN.
    moves = [setting.moves[index] for index in phase.moves]
    precise = moves[0].itemsize >= 4 or not any(move.cast for move in moves)
    return moves[0].dtype in _REDUCIBLE and precise and phase.reduction[0] == "sum"


class Native:
    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._sizes = [
            aligned(max(message.nbytes for message in (*step.sends, *step.receives)))
            for step in phase.rounds
        ]

    def run(self, run: Run, packer: Packer) -> None:
        phase, backend = self._phase, run.backend
        assert backend is not None
        collective = self._all_gather if phase.kind == "all_gather" else self._reduce_scatter
        packer.copy(phase.copies)
        for step, size in zip(phase.rounds, self._sizes, strict=True):
            packer.copy(step.copies)
            rows = torch.empty((len(phase.ranks), size), dtype=torch.uint8, device=backend.device)
            collective(run, packer, step, rows)
            run.received[backend.name] += sum(
                m.nbytes * (len(m.peers) - (run.call.rank in m.peers)) for m in step.receives
            )

    def _all_gather(self, run: Run, packer: Packer, step: Round, rows: torch.Tensor) -> None:
        assert run.backend is not None
        row = dict(zip(self._phase.ranks, rows, strict=True))
        for message in step.sends:
            packer.pack(message, row[run.call.rank])
        run.backend.all_gather(run.call.mail, self._phase.ranks, rows.view(-1), row[run.call.rank])
        for message in step.receives:
            packer.unpack(message, row[message.peers[0]])

    def _reduce_scatter(self, run: Run, packer: Packer, step: Round, rows: torch.Tensor) -> None:
        assert run.backend is not None
        phase = self._phase
        row, dtype = dict(zip(phase.ranks, rows, strict=True)), packer.moves[phase.moves[0]].dtype
        own = row[run.call.rank]
        for message in step.sends:
            for peer in message.peers:
                packer.pack(message, row[peer])
        for message in step.receives:
            packer.pack(message, own)
        whole = rows.view(-1).view(dtype)
        run.backend.reduce_scatter(run.call.mail, phase.ranks, own.view(dtype), whole)
        for message in step.receives:
            packer.reduce(message, [packer.slots(message.chunks, own)], phase.reduction)
