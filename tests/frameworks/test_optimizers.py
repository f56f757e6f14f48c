"""Optimizers that work on whole matrices, or keep their state in tensor subclasses."""

from functools import partial

import pytest
import torch
from torchao.optim import AdamW4bit, AdamW8bit, AdamWFp8

import anyshard as ash
from tests.frameworks.loops import check_loop, steps_with_dcp, take_step
from tests.frameworks.models import ADAM, llama, shard
from tests.frameworks.ranks import (
    assert_same,
    check_engine,
    is_sharded_run,
    sharded,
    unsharded,
    whole_state,
)


def train(optimizers_for, folder, resume):
    model = shard(llama())
    optimizers = optimizers_for(model)
    steps = steps_with_dcp(model, optimizers, folder, resume)
    figures = [take_step(model, optimizers, step) for step in steps]
    check_engine(model)
    model.save_pretrained(folder / "final", state_dict=whole_state(model))
    return figures


def split(model, word):
    """The parameters with `word` in their names, and AdamW for the rest."""
    named = dict(model.named_parameters())
    chosen = [named.pop(name) for name in list(named) if word in name]
    return chosen, torch.optim.AdamW(named.values(), **ADAM)


def muon(model):
    matrices, adam = split(model, "_proj")
    return [torch.optim.Muon(matrices, lr=1e-2), adam]


def test_muon(tmp_path):
    """Muon orthogonalises in bfloat16, where the order of a sum shows."""
    check_loop(partial(train, muon), tmp_path, tolerance=2e-2)


def eight_bit_adam(model):
    """torchao quantises by the size of the shard, and only the MLPs' are large enough."""

    def check_quantised(optimizer, *_):
        state = optimizer.state[model.model.layers[0].mlp.up_proj.weight]["exp_avg"]
        assert (state.to_local() if is_sharded_run() else state).codes.dtype == torch.uint8

    large, adam = split(model, ".mlp.")
    optimizer = AdamW8bit(large, **ADAM)
    optimizer.register_step_post_hook(check_quantised)
    return [optimizer, adam]


def train_without_compiling(*args):
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step for each shape
        return train(*args)


def start_low_bit(kind):
    """The second matrix is large enough to be quantised on one rank, but not on two."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 32))
    if is_sharded_run():
        ash.fully_shard(model, as_dtensor=True)
    return {"model": model, "optim": kind(model.parameters(), **ADAM)}


def low_bit_steps(model, optim):
    losses = []
    for _ in range(3):
        (loss := model(torch.eye(128)).square().mean()).backward()
        with torch.compiler.set_stance("force_eager"):
            optim.step()
        optim.zero_grad()
        losses.append(loss.item())
    return losses, whole_state(model)


def save_low_bit(kind, folder):
    low_bit_steps(**(state := start_low_bit(kind)))
    ash.save(state, folder)
    return low_bit_steps(**state)


def resume_low_bit(kind, folder):
    ash.load(folder, into=(state := start_low_bit(kind)))
    moment = state["optim"].state[state["model"][0].weight]["exp_avg"]
    assert "OptimState" in type(moment.to_local() if is_sharded_run() else moment).__name__
    return low_bit_steps(**state)


@pytest.mark.parametrize("kind", [AdamW8bit, AdamW4bit, AdamWFp8])
def test_quantised_moments_resume_exactly_and_at_another_size(tmp_path, kind):
    expected, _ = sharded(save_low_bit, kind, tmp_path)
    assert_same(sharded(resume_low_bit, kind, tmp_path)[0], expected, 0)
    assert_same(unsharded(resume_low_bit, kind, tmp_path)[0], expected[0], 0.05)


def test_torchaos_eight_bit_adam(tmp_path):
    check_loop(partial(train_without_compiling, eight_bit_adam), tmp_path)
