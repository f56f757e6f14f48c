"""A loop of one's own, with Accelerate."""

import os
from functools import partial

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from transformers import AutoModelForCausalLM

import anyshard as ash
from tests.frameworks.loops import MAX_NORM, check_loop, loss_on, steps_with_checkpoint
from tests.frameworks.models import ADAM
from tests.frameworks.ranks import (
    RANKS,
    check_engine,
    is_sharded_run,
    launcher_variables,
    mean_over_ranks,
    whole,
)
from tests.support.jobs import Job


def train(base, options, folder, resume):
    plugin = is_sharded_run() and FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **options
    )
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin or None, gradient_accumulation_steps=2)
    model = AutoModelForCausalLM.from_pretrained(base)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAM))

    figures, path = [], str(folder / "checkpoint")
    save, load = partial(accelerator.save_state, path), partial(accelerator.load_state, path)
    for step in steps_with_checkpoint(resume, save, load):
        for seed in (2 * step, 2 * step + 1):
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_on(model, seed))
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            held_out = loss_on(model, 100)
        figures.append((mean_over_ranks(loss), whole(norm).item(), mean_over_ranks(held_out)))

    check_engine(model)
    state = accelerator.get_state_dict(model)
    accelerator.unwrap_model(model).save_pretrained(
        folder / "final", is_main_process=accelerator.is_main_process, state_dict=state
    )
    return figures


@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied-ram-efficient"])
def test_it_accumulates_resumes_and_saves(bases, tmp_path, state_dict_type, tied):
    options = {"state_dict_type": state_dict_type, "cpu_ram_efficient_loading": tied}
    check_loop(partial(train, bases[tied], options), tmp_path)


def prepare_without_the_cpu_shim(rank):
    os.environ |= launcher_variables(rank)
    accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    with ash.patch_fsdp(), pytest.warns(UserWarning, match="chose DDP"):
        model = accelerator.prepare(torch.nn.Linear(2, 2))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)


def test_a_user_on_cpus_is_told_that_nothing_is_sharded():
    with Job(RANKS) as job:
        job.run(prepare_without_the_cpu_shim)
