"""A trainer hands each version of a model to a server that fuses and shards it differently.

In two terminals, in either order:

    torchrun --standalone --nproc-per-node 2 examples/weight_sync.py train
    torchrun --standalone --nproc-per-node 2 examples/weight_sync.py serve

The trainer also publishes its logits for a prompt, which the server's own must equal.
"""

import argparse
import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import fsdp as torch_fsdp
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash
from anyshard.rules import Fuse

PROMPT = torch.arange(1, 17).unsqueeze(0)


def train(args):
    mesh = ash.init_device_mesh(None, (2,))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for unit in (*model.model.layers, model):
        if args.pytorch_fsdp:
            torch_fsdp.fully_shard(unit, mesh=mesh.to_torch())
        else:
            ash.fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = (PROMPT + mesh.get_rank()).to(mesh.device_type)

    with ash.Publisher(args.address) as publisher:
        for step in range(1, args.steps + 1):
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                logits = model(PROMPT.to(mesh.device_type)).logits
            model.reshard()
            publisher.publish({"model": model, "logits": logits}, version=step, wait_for=1)
            say(f"trainer: published version {step}, loss {loss.item():.3f}")


def serve(args):
    mesh = ash.init_device_mesh(None, (2,))
    config = AutoConfig.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(mesh.device_type)
    fused = {
        f"model.model.layers.{i}.self_attn.qkv": fuse_attention(layer.self_attn, mesh)
        for i, layer in enumerate(model.model.layers)
    }
    expected = torch.empty(*PROMPT.shape, config.vocab_size)
    state = {"model": model, "logits": expected, **fused}
    rules = [Fuse(["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight"], "*.qkv")]

    with ash.Subscriber(args.address) as subscriber:
        while subscriber.version != args.steps:
            version = subscriber.pull(into=state, rules=rules, verify=True)
            with torch.no_grad():
                logits = model(PROMPT.to(mesh.device_type)).logits.cpu()
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
            say(f"server: version {version} gives the trainer's logits")


class Projection(torch.nn.Module):
    """Some rows of a fused matrix whose columns are split over the ranks."""

    def __init__(self, weight, columns):
        super().__init__()
        self.project = functools.partial(F.linear, weight=weight)
        self.columns = columns

    def forward(self, x):
        dist.all_reduce(y := self.project(x[..., self.columns]))
        return y


def fuse_attention(attention, mesh):
    """Gives a Llama-style attention one plain qkv tensor, and describes that with no copy."""
    names = ("q_proj", "k_proj", "v_proj")
    sizes = [getattr(attention, name).out_features for name in names]
    width = attention.q_proj.in_features // mesh.size()
    local = torch.empty(sum(sizes), width, device=mesh.device_type)
    columns = slice(mesh.get_rank() * width, (mesh.get_rank() + 1) * width)
    for name, rows in zip(names, local.split(sizes), strict=True):
        setattr(attention, name, Projection(rows, columns))
    return ash.ShardedTensor.from_local(local, mesh, [ash.Shard(1)])


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=["train", "serve"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--address", default="tcp://127.0.0.1:5600")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--pytorch-fsdp", action="store_true", help="train with PyTorch's FSDP2")
    arguments = parser.parse_args()
    {"train": train, "serve": serve}[arguments.role](arguments)
    dist.destroy_process_group()
