"""The course that every loop of one's own is put through: train, checkpoint, resume and save."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.frameworks.models import tokens
from tests.frameworks.ranks import (
    assert_same,
    assert_same_weights,
    mean_over_ranks,
    own_rows,
    sharded,
    unsharded,
    whole,
)
from tests.frameworks.trainers import saved_weights

STEPS, SAVED_STEP, MAX_NORM = 4, 2, 0.05


def loss_on(model, seed):
    batch = own_rows(tokens(seed))
    return model(input_ids=batch, labels=batch).loss


def take_step(model, optimizers, seed):
    """The loss and the gradients' norm."""
    (loss := loss_on(model, seed)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return mean_over_ranks(loss), whole(norm).item()


def steps_with_checkpoint(resume, save, load):
    """The steps to take. Calls `save` half way, or calls `load` and starts from there."""
    if resume:
        load()
    for step in range(SAVED_STEP if resume else 0, STEPS):
        if step == SAVED_STEP and not resume:
            save()
        yield step


def steps_with_dcp(model, optimizers, folder, resume, **options):
    options = StateDictOptions(**options)

    def state():
        weights, moments = get_state_dict(model, optimizers, options=options)
        return {"model_state_dict": weights, "optim_state_dict": moments}

    def load():
        dcp.load(saved := state(), checkpoint_id=folder / "checkpoint")
        set_state_dict(model, optimizers, **saved, options=options)

    return steps_with_checkpoint(
        resume, lambda: dcp.save(state(), checkpoint_id=folder / "checkpoint"), load
    )


def check_loop(train, folder, tolerance=1e-4, read=saved_weights):
    """`train(folder, resume)` returns figures for each step, and saves to `folder / "final"`."""
    (folder / "sharded").mkdir()
    expected = unsharded(train, folder / "plain", False)
    figures, _ = sharded(train, folder / "sharded", False)
    assert len(expected) == STEPS
    assert_same(figures, expected, tolerance)
    weights = read(folder / "sharded" / "final")
    assert_same_weights(weights, read(folder / "plain" / "final"), tolerance)

    (folder / "sharded" / "final").rename(folder / "first")
    resumed, _ = sharded(train, folder / "sharded", True)
    assert resumed == figures[SAVED_STEP:]
    assert_same(read(folder / "sharded" / "final"), weights, 0)
