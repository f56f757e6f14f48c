"""TRL's supervised and preference trainers."""

from functools import partial

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.frameworks.models import text, tokens, with_lora
from tests.frameworks.trainers import check_trainer


def passages(seed, count):
    return Dataset.from_list([{"text": text(row)} for row in tokens(seed, count)])


def preferences(seed, count):
    rows = [
        {"prompt": text(row[:2]), "chosen": f" {text(row[2:5])}", "rejected": f" {text(row[5:])}"}
        for row in tokens(seed, count)
    ]
    return Dataset.from_list(rows)


METHODS = {"sft": (SFTTrainer, SFTConfig, passages), "dpo": (DPOTrainer, DPOConfig, preferences)}


def build(base, method, lora, defaults):
    kind, config, data = METHODS[method]
    arguments = config(**defaults)
    model = AutoModelForCausalLM.from_pretrained(base)
    return kind(
        with_lora(model) if lora else model,
        args=arguments,
        train_dataset=data(0, 16),
        eval_dataset=data(1, 8),
        processing_class=AutoTokenizer.from_pretrained(base),
    )


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("method", METHODS)
def test_it_trains_resumes_and_saves(base, tmp_path, method, lora):
    check_trainer(partial(build, base, method, lora), tmp_path)
