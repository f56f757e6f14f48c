"""Trainer with `SnapshotCallback` goes on after a crash as if there had been none."""

import pytest
import torch
from transformers import TrainerCallback, TrainingArguments

import anyshard as ash
from tests.frameworks.models import llama
from tests.frameworks.ranks import assert_same, assert_same_weights, sharded, unsharded
from tests.frameworks.trainers import _arguments, trainer_of

STEPS = 7


class Crash(TrainerCallback):
    """Notes the steps that run, and raises after one of them."""

    def __init__(self, step):
        self.step, self.seen = step, []

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)
        if state.global_step == self.step:
            raise InterruptedError


def train(folder, crash_after=None, resume=None, dropout=0.0, every=1, **more):
    arguments = _arguments(folder / "out", {}) | {"max_steps": STEPS, "save_steps": 2, **more}
    arguments["per_device_train_batch_size"] //= 2
    model = llama()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = dropout
    trainer = trainer_of(model, TrainingArguments(**{"gradient_accumulation_steps": 2} | arguments))
    snapshots = ash.SnapshotCallback(trainer, every=every, local=folder / "local")
    trainer.add_callback(snapshots)
    trainer.add_callback(crash := Crash(crash_after))
    try:
        trainer.train(resume_from_checkpoint=resume)
    except InterruptedError:
        return snapshots._run.snapshots()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return crash.seen, losses, ash.full_state_dict(trainer.model, rank=None)


@pytest.mark.parametrize("crash_after", [4, 5, 6])  # an epoch has four steps
def test_the_rest_of_the_run_is_the_same_even_with_dropout(tmp_path, crash_after):
    (_, *expected), _ = sharded(train, tmp_path / "whole", None, None, 0.2)
    assert sharded(train, tmp_path, crash_after, None, 0.2)[0][-1] == crash_after - 1
    (seen, *found), _ = sharded(train, tmp_path, None, None, 0.2)
    assert seen == list(range(crash_after, STEPS + 1)) and found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=0)
    assert not list((tmp_path / "local").iterdir())


def test_it_resumes_at_another_size_with_the_same_global_batch(tmp_path):
    _, losses, weights = unsharded(train, tmp_path / "whole")
    sharded(train, tmp_path, 4)
    with pytest.raises(Exception, match="samples in a step"):
        unsharded(train, tmp_path, gradient_accumulation_steps=1)
    seen, *found = unsharded(train, tmp_path)
    assert seen == [4, 5, 6, 7]
    assert_same(found[0], losses, 1e-4)
    assert_same_weights(found[1], weights, 1e-4)


@pytest.mark.parametrize(("checkpoint", "first_step"), [(4, 6), (2, 3)])
def test_an_earlier_checkpoint_that_is_asked_for_wins(tmp_path, checkpoint, first_step):
    sharded(train, tmp_path, 6)
    (seen, *_), _ = sharded(train, tmp_path, None, str(tmp_path / f"out/checkpoint-{checkpoint}"))
    assert seen[0] == first_step


def test_a_run_that_resumes_near_its_end_leaves_nothing_behind(tmp_path):
    assert unsharded(train, tmp_path, STEPS, every=3) == [3, 6]
    assert unsharded(train, tmp_path, every=3)[0] == [STEPS]
    assert not list((tmp_path / "local").iterdir())


def test_going_back_to_a_checkpoint_drops_later_snapshots_at_once(tmp_path):
    assert unsharded(train, tmp_path, 6, every=5) == [5]
    assert unsharded(train, tmp_path, 5, str(tmp_path / "out/checkpoint-2"), every=5) == [2]
