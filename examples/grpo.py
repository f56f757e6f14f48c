"""Reinforcement learning with TRL's GRPO. One line has anyshard send its weights to vLLM.

    torchrun --standalone --nproc-per-node 2 examples/grpo.py

The model is rewarded for answering in digits. Each rank has an engine of its own, unless --server
names a `vllm serve` that has anyshard's backend.
"""

import argparse
import json

import torch
from accelerate_on_cpu import allow_fsdp_on_cpu
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import anyshard as ash

PROMPTS = ["The answer is", "My favourite is", "I would say", "The best one is"]


def share_of_digits(completions, **_):
    texts = [text.replace(" ", "") for text in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def main(args):
    ash.patch_trl()
    if args.engine:
        ash.patch_trl(engine=args.engine)

    allow_fsdp_on_cpu()
    config = GRPOConfig(
        args.output,
        use_vllm=True,
        vllm_mode="server" if args.server else "colocate",
        vllm_server_base_url=args.server,
        vllm_max_model_length=64,
        fsdp=True,
        fsdp_config={"version": 2},
        use_cpu=not torch.accelerator.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=4,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        max_steps=args.steps,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": PROMPTS})
    GRPOTrainer(args.model, share_of_digits, config, train_dataset=prompts).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="grpo-run")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--server", help="such as http://127.0.0.1:8000")
    parser.add_argument("--engine", type=json.loads, help="more of vLLM's arguments, as JSON")
    main(parser.parse_args())
