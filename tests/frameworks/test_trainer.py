"""transformers' Trainer, with FSDP from Accelerate."""

import os
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from tests.frameworks.models import four_bits, with_lora
from tests.frameworks.ranks import is_sharded_run
from tests.frameworks.trainers import check_trainer, trainer_of

SHARDED_STATE = {"state_dict_type": "SHARDED_STATE_DICT"}
RANK_0_READS = {"cpu_ram_efficient_loading": True}


def build(base, defaults, adapt=None, loading=(), **options):
    if is_sharded_run():
        os.environ["ACCELERATE_USE_FSDP"] = "true"  # as `accelerate launch --use_fsdp` does
    arguments = TrainingArguments(**defaults | options)  # first: it decides who reads the weights
    model = AutoModelForCausalLM.from_pretrained(base, **dict(loading))
    if arguments.process_index == 1 and arguments.fsdp_config.get("cpu_ram_efficient_loading"):
        for parameter in model.parameters():
            parameter.data = torch.full_like(parameter, torch.nan)  # only rank 0's may count
    return trainer_of(adapt(model) if adapt else model, arguments)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "fsdp_config",
    [{}, SHARDED_STATE, RANK_0_READS, RANK_0_READS | SHARDED_STATE],
    ids=["full", "sharded", "ram-efficient-full", "ram-efficient-sharded"],
)
def test_state_dict_types_and_loading(bases, tmp_path, tied, fsdp_config):
    check_trainer(partial(build, bases[tied]), tmp_path, fsdp_config)


@pytest.mark.parametrize(
    ("options", "fsdp_config"),
    [
        pytest.param({"gradient_accumulation_steps": 2}, {}, id="accumulation"),
        pytest.param({"label_smoothing_factor": 0.1}, {}, id="label-smoothing"),
        pytest.param({"activation_checkpointing": True}, {}, id="trainers-checkpointing"),
        pytest.param({}, {"activation_checkpointing": True}, id="accelerates-checkpointing"),
        pytest.param({}, {"reshard_after_forward": False}, id="kept-after-forward"),
    ],
)
def test_training_options(base, tmp_path, options, fsdp_config):
    check_trainer(partial(build, base, **options), tmp_path, fsdp_config)


def build_and_evaluate(base, defaults):
    trainer = build(base, defaults)
    trainer.evaluate()
    return trainer


def test_an_evaluation_before_training(base, tmp_path):
    check_trainer(partial(build_and_evaluate, base), tmp_path, {"reshard_after_forward": False})


def insisting_on_bfloat16(model):
    def check(module, inputs, output):
        assert output.dtype == torch.bfloat16
        assert module.weight.dtype == (torch.bfloat16 if is_sharded_run() else torch.float32)

    model.model.layers[0].mlp.up_proj.register_forward_hook(check)
    return model


def test_bfloat16(base, tmp_path):
    """The unsharded run has only autocast, so its norms and embeddings round differently."""
    make = partial(build, base, adapt=insisting_on_bfloat16, bf16=True, adam_epsilon=1e-3)
    check_trainer(make, tmp_path, tolerance=1e-2)


@pytest.mark.parametrize(
    "fsdp_config", [{}, SHARDED_STATE, RANK_0_READS], ids=["full", "sharded", "ram-efficient"]
)
def test_lora(bases, tmp_path, fsdp_config):
    check_trainer(partial(build, bases[True], adapt=with_lora), tmp_path, fsdp_config)


def as_on_a_gpu(model):
    """On some CPUs, bitsandbytes gives its weights another shape at the first evaluation."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return with_lora(model)


def test_lora_on_four_bit_weights(base, tmp_path):
    loading = four_bits(torch.float32)
    check_trainer(partial(build, base, adapt=as_on_a_gpu, loading=loading), tmp_path)
