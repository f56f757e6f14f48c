"""`Exchange`: takes sharded matrices to their owners, and the owners' results back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from anyshard.comm.call import Call, Ranks
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import make_move
from anyshard.move.program import Program
from anyshard.move.shards import Shards
from anyshard.optim.owners import MatrixLayout, Round, assign_owners
from anyshard.tensor.base import fit

DTYPE = torch.bfloat16


class ExchangeRound(NamedTuple):
    owners: Round
    to_owners: Program
    back: Program


class Exchange:
    """The plan for one list of matrices among one set of ranks.

    Half of the cap is for moving. A quarter is for the matrices that a rank owns, and a quarter
    for its shards of the round's matrices.
    """

    def __init__(self, matrices: Sequence[MatrixLayout], ranks: Ranks, cap: int) -> None:
        self.matrices, self._cap = matrices, cap
        terms = [(matrix.shape, matrix.sharding.digest) for matrix in matrices]
        self.digest = xxhash.xxh3_64_hexdigest(repr(terms).encode())
        self.rounds = [self._round(owners) for owners in assign_owners(matrices, ranks, cap // 4)]

    def _round(self, owners: Round) -> ExchangeRound:
        there, back = [], []
        for index, owner in owners.items():
            (shape, sharding), whole = self.matrices[index], Sharding.replicated([owner])
            there.append(make_move(shape, sharding, whole, DTYPE, DTYPE))
            back.append(make_move(shape, whole, sharding, DTYPE, DTYPE))
        return ExchangeRound(owners, Program(there), Program(back))

    def run(
        self,
        call: Call,
        turn: ExchangeRound,
        parts: Mapping[int, list[torch.Tensor]],
        change: Callable[[int, torch.Tensor], None],
        accelerator: torch.device | None,
    ) -> None:
        """Has each matrix's owner `change` all of it in place, and updates `parts`. Collective.

        `parts` are this rank's local tensors of the round's matrices, by their index.
        """
        shards, wholes = [], list[Shards | None]()
        for index, owner in turn.owners.items():
            shape, sharding = self.matrices[index]
            shards.append(Shards(parts[index], fit(sharding, shape)[1]))
            if owner == call.rank:
                holding = fit(Sharding.replicated([owner]), shape)[1]
                wholes.append(Shards.empty(holding, DTYPE, parts[index][0].device))
            else:
                wholes.append(None)
        turn.to_owners.run(call, shards, wholes, self._cap // 2, accelerator, may_be_small=True)
        for index, whole in zip(turn.owners, wholes, strict=True):
            if whole is not None:
                change(index, whole.parts[0])
        turn.back.run(call, wholes, shards, self._cap // 2, accelerator, may_be_small=True)
