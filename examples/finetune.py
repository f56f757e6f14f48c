"""Fine-tunes a small language model from the hub with `fully_shard`, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/finetune.py [--model ID] [--text FILE]

It needs transformers. With no text, the model studies Python's language reference.
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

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
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--prompt", default='The "for" statement')
    parser.add_argument("--save", type=Path, help="a folder for a checkpoint")
    return parser.parse_args()


def mean(loss):
    dist.all_reduce(total := loss.detach().clone())
    return total.item() / dist.get_world_size()


def main():
    options = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    mesh = ash.init_device_mesh(None, (int(os.environ.get("WORLD_SIZE", "1")),))
    rank, size = mesh.get_rank(), mesh.size()
    console = Console(quiet=rank != 0, markup=False, highlight=False)
    try:
        text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        with console.status("Loading the model"):
            kind = transformers.AutoModelForCausalLM
            model = ash.from_pretrained(options.model, kind, mesh=mesh, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot start: {error}")

    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // options.tokens * options.tokens].view(-1, options.tokens)
    if len(rows) < 2 * size:
        sys.exit(f"the text has {len(tokens)} tokens, and needs {2 * size * options.tokens}")
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, rows = rows[rank][None], rows[size:]

    def evaluate():
        with torch.no_grad():
            return mean(model.eval()(held_out, labels=held_out).loss)

    total = sum(parameter.numel() for parameter in model.parameters())
    own = sum(parameter.to_local().numel() for parameter in model.parameters())
    console.print(f"{options.model}: {total:,} parameters, {own:,} on this rank")
    before = evaluate()

    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[loss]}"),
    )
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("Training", total=options.steps, loss="")
        for step in range(options.steps):
            batch = rows[(step * size + rank) % len(rows)][None]
            loss = model(batch, labels=batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            progress.update(task, advance=1, loss=f"loss {mean(loss):.2f}")
    console.print(f"Loss on held-out text: {before:.3f} before, {evaluate():.3f} after")

    ash.register_fsdp_forward_method(model, "generate")
    model.set_reshard_after_forward(False)  # one gather for all of the new tokens
    prompt = tokenizer(options.prompt, return_tensors="pt").to(mesh.device_type)
    written = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    console.print(tokenizer.decode(written[0]).strip())
    if options.save:
        ash.save({"model": model, "optim": optimizer, "step": options.steps}, options.save)
        console.print(f"Saved to {options.save}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
