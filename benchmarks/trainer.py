"""A step of transformers' Trainer with `patch_fsdp`, beside the same Trainer on FSDP2."""

import contextlib
import os
import tempfile

import torch
import torch.distributed as dist
from greenlet import greenlet
from torch.distributed.fsdp import FSDPModule
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import anyshard as ash
from benchmarks.harness import medians, ms, on_ranks, show, verdict
from benchmarks.training import MODEL, RANKS, TOKENS, gpt2
from examples.accelerate_on_cpu import allow_fsdp_on_cpu

TARGET, REPEATS, WARMUPS = 1.4, 9, 2


class Stepper(TrainerCallback):
    """Runs `Trainer.train` one whole step at a time, so that two trainers can take turns."""

    def __init__(self, trainer):
        self.trainer = trainer
        self._loop = greenlet(trainer.train)
        trainer.add_callback(self)

    def on_step_begin(self, *_, **__):
        self._loop.parent.switch()

    def step(self):
        self._loop.switch()

    def losses(self):
        return [entry["loss"] for entry in self.trainer.state.log_history if "loss" in entry]


def started(is_patched, folder):
    """A trainer that has sharded its model, and is about to take its first step."""
    arguments = TrainingArguments(
        folder,
        fsdp=True,
        use_cpu=True,
        per_device_train_batch_size=1,
        max_steps=WARMUPS + REPEATS + 1,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        log_level="error",
    )
    generator = torch.Generator().manual_seed(0)
    shape = (RANKS * arguments.max_steps, TOKENS)
    rows = torch.randint(MODEL["vocab_size"], shape, generator=generator)
    examples = [{"input_ids": row, "labels": row} for row in rows]
    stepper = Stepper(trainer := Trainer(gpt2(MODEL), arguments, train_dataset=examples))
    trainer.remove_callback(PrinterCallback)
    with ash.patch_fsdp() if is_patched else contextlib.nullcontext():
        stepper.step()
    for module in (*trainer.model.transformer.h, trainer.model):
        assert isinstance(module, FSDPModule) and isinstance(module, ash.FSDPModule) == is_patched
    return stepper


def step_times():
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank()))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS))
    allow_fsdp_on_cpu()
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = started(True, folder), started(False, folder)
        times = medians([ours.step, theirs.step], REPEATS, WARMUPS)
        for stepper in (ours, theirs):
            stepper.step()  # the last, with which `train` returns
    assert len(ours.losses()) == WARMUPS + REPEATS + 1
    torch.testing.assert_close(ours.losses(), theirs.losses(), rtol=1e-4, atol=0)
    return times


def main():
    rows = []
    for transport, target in {"auto": TARGET, "c10d": None}.items():
        ours, theirs = on_ranks(
            RANKS, step_times, ANYSHARD_TRANSPORT=transport, OMP_NUM_THREADS="1"
        )
        goal = f"{target}x: {verdict(theirs / ours >= target)}" if target else ""
        rows.append([transport, ms(ours), ms(theirs), f"{theirs / ours:.2f}x", goal])
    header = ["transport", "with patch_fsdp", "FSDP2", "speed-up", "target"]
    show(f"A Trainer step of GPT-2 on {RANKS} ranks", header, rows)
