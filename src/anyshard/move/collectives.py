"""Runs a phase as all-gathers or reduce-scatters, on backends where those are the faster way.

Each rank's message in a round is padded to the round's largest, so shards need not be even.
"""

from __future__ import annotations

import torch

from anyshard.comm.c10d import C10d
from anyshard.move.packing import Packer
from anyshard.planner.schedule import Phase, Round, aligned

_NATIVE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def is_collective(phase: Phase, cargo: Packer) -> bool:
    if phase.kind != "reduce_scatter":
        return phase.kind == "all_gather"
    # The backend reduces in the dtype that is sent, and its max and min may drop a NaN.
    moves = [cargo.moves[index] for index in phase.moves]
    precise = moves[0].itemsize >= 4 or not any(move.cast for move in moves)
    return moves[0].dtype in _NATIVE and precise and phase.reduction[0] == "sum"


def run_round(phase: Phase, step: Round, cargo: Packer, transport: C10d, rank: int) -> None:
    size = aligned(max(message.nbytes for message in (*step.sends, *step.receives)))
    rows = torch.empty((len(phase.ranks), size), dtype=torch.uint8, device=transport.device)
    row = dict(zip(phase.ranks, rows, strict=True))
    if phase.kind == "all_gather":
        for message in step.sends:
            cargo.pack(message, row[rank])
        transport.all_gather(phase.ranks, rows.view(-1), row[rank])
        for message in step.receives:
            cargo.unpack(message, row[message.peers[0]])
        return
    for message in step.sends:
        for peer in message.peers:
            cargo.pack(message, row[peer])
    for message in step.receives:
        cargo.pack(message, row[rank])
    dtype = cargo.moves[phase.moves[0]].dtype
    transport.reduce_scatter(phase.ranks, row[rank].view(dtype), rows.view(-1).view(dtype))
    for message in step.receives:
        cargo.reduce(message, [row[rank]], phase.reduction)
