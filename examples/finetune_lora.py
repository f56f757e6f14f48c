"""Fine-tunes a small language model from the hub with LoRA, through transformers' Trainer.

torchrun --standalone --nproc-per-node 2 examples/finetune_lora.py [--model ID] [--text FILE]

It needs transformers, accelerate and peft, and uses GPUs if there are any. With no text, the model
studies Python's language reference. It is an ordinary FSDP2 script, but for `ash.patch_fsdp()`.
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from accelerate_on_cpu import allow_fsdp_on_cpu
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import anyshard as ash


def parse_arguments():
    def positive(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("it must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub ID or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--tokens", type=positive, default=128, help="for each rank and step")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--save", default="build/lora", help="a folder for the adapter")
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun or accelerate launch")
    return options


def passages(text, tokenizer, length, held_out):
    """Rows of `length` tokens to train on, and `held_out` more to evaluate on."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2 * held_out * length:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs {2 * held_out * length}")
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    examples = [{"input_ids": row, "labels": row} for row in rows]
    return examples[held_out:], examples[:held_out]


def main():
    options = parse_arguments()
    ash.patch_fsdp()
    allow_fsdp_on_cpu()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments = TrainingArguments(
        options.save,
        fsdp=True,
        use_cpu=not torch.accelerator.is_available(),
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        logging_steps=10,
        save_strategy="no",
        report_to="none",
    )
    try:
        text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        train, held_out = passages(text, tokenizer, options.tokens, 2 * arguments.world_size)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot start: {error}")

    transformers.set_seed(arguments.seed)  # every rank must start from the same adapter
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=held_out)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()

    if trainer.is_world_process_zero():
        units = sum(isinstance(module, ash.FSDPModule) for module in model.modules())
        print(f"anyshard sharded {units} modules of {options.model} on {arguments.device.type}")
        print(f"Loss on held-out text: {before:.3f} before, {after:.3f} after")
        print(f"Saved the adapter to {options.save}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
