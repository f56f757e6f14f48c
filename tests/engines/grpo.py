"""Trains a tiny model with one of TRL's trainers, and prints how far vLLM was from the trainer.

Its arguments are a model's folder, a server's URL or "colocate", and then each run's words, joined
by commas.
"""

import json
import sys
import tempfile
from contextlib import ExitStack

import torch.distributed as dist
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig

import anyshard as ash
from examples.accelerate_on_cpu import allow_fsdp_on_cpu
from tests.engines import models, serving


def share_of_small_tokens(completion_ids, **_):
    return [sum(token < 150 for token in tokens) / len(tokens) for tokens in completion_ids]


def train(folder, server, words):
    """Returns the largest gap in log-probabilities at each step."""
    is_rloo = "rloo" in words
    config = (trl.RLOOConfig if is_rloo else trl.GRPOConfig)(
        tempfile.mkdtemp(dir=folder),
        use_vllm=True,
        vllm_mode="colocate" if server == "colocate" else "server",
        vllm_server_base_url=server,
        vllm_tensor_parallel_size=2 if "tensor parallel" in words else 1,
        vllm_enable_sleep_mode="sleep" in words,
        fsdp=True,
        fsdp_config={"version": 2},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=6,
        learning_rate=1e-2 if "lora" in words else 2e-3,
        max_steps=3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = (trl.RLOOTrainer if is_rloo else trl.GRPOTrainer)(
        folder,
        share_of_small_tokens,
        config,
        train_dataset=Dataset.from_dict({"prompt": [f"{n} 5 {n + 9}" for n in range(3, 19)]}),
        peft_config=LoraConfig(r=4, target_modules="all-linear") if "lora" in words else None,
    )
    if "no sync" in words:
        trainer.vllm_generation.sync_weights = lambda: None
    trainer.train()
    if is_rloo:  # which logs no gap
        trainer.vllm_generation.logprobs = 0
        trainer.vllm_generation.sync_weights()
        _, (tokens,), ((first, *_),), *_ = trainer.vllm_generation.generate(
            [models.PROMPT], None, 1
        )
        return [abs(first[0] - models.next_token(trainer.model)[tokens[0]].item())]
    key = "sampling/sampling_logp_difference/max"
    return [entry[key] for entry in trainer.state.log_history if key in entry]


if __name__ == "__main__":
    folder, server, *runs = sys.argv[1:]
    allow_fsdp_on_cpu()
    engine = {k: v for k, v in serving.OPTIONS.items() if k != "weight_transfer_config"}
    ash.patch_trl(engine=engine | {"dtype": "float32"})
    gaps = {}
    for run in runs:
        with ExitStack() as stack:
            if "anyshard" in (words := run.split(",")):
                stack.enter_context(ash.patch_fsdp())
            gaps[run] = train(folder, server, words)
        AcceleratorState._reset_state()
    if dist.get_rank() == 0:
        print("gaps", json.dumps(gaps))
