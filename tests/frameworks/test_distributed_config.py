"""Models that transformers shards as it loads them."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments
from transformers.distributed import DistributedConfig

from tests.frameworks.loops import check_loop, steps_with_dcp, take_step
from tests.frameworks.models import ADAM
from tests.frameworks.ranks import RANKS, check_engine, is_sharded_run
from tests.frameworks.trainers import check_training, trainer_of

pytestmark = pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])


def load(base):
    config = {"distributed_config": DistributedConfig(fsdp_size=RANKS)} if is_sharded_run() else {}
    return AutoModelForCausalLM.from_pretrained(base, **config).train()


def train(base, folder, resume):
    model = load(base)
    optimizers = [torch.optim.AdamW(model.parameters(), **ADAM)]
    steps = steps_with_dcp(model, optimizers, folder, resume)
    figures = [take_step(model, optimizers, step) for step in steps]
    check_engine(model)
    model.save_pretrained(folder / "final")
    return figures


def test_a_loop_trains_resumes_and_saves(bases, tmp_path, tied):
    check_loop(partial(train, bases[tied]), tmp_path)


def build(base, defaults):
    options = {name: value for name, value in defaults.items() if not name.startswith("fsdp")}
    arguments = TrainingArguments(**options, gradient_accumulation_steps=2, save_only_model=True)
    return trainer_of(load(base), arguments)


def test_trainer_trains_and_saves(bases, tmp_path, tied):
    """Trainer refuses to resume such a model, whichever engine shards it."""
    check_training(partial(build, bases[tied]), tmp_path)
