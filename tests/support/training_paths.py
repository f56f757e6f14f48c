"""A loss for which ranks take different paths through the units."""

import random

from torch.utils.checkpoint import checkpoint

from tests.support.training import batch


def wandering(model, rank, step):
    """Each rank has its own units, order, repeats and checkpoints at each step."""
    dice = random.Random(f"{rank} {step}")

    def call(block, x):
        kind = dice.choice([None, None, False, True])
        return block(x) if kind is None else checkpoint(block, x, use_reentrant=kind)

    path = dice.choices(range(3), k=dice.randrange(5))
    return model(batch(rank, step), path=path, call=call).square().mean()
