"""Training steps with `fully_shard`, beside FSDP2, DDP and no communication at all."""

import copy
import ctypes
import gc
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard as fsdp2
from transformers import GPT2Config, GPT2LMHeadModel, logging

import anyshard as ash
from benchmarks.harness import (
    MIB,
    medians,
    mib,
    ms,
    on_ranks,
    peak_bytes,
    show,
    slowest,
    status_bytes,
    verdict,
)

RANKS, TOKENS = 2, 128
AS_DTENSOR = "as_dtensor=True"
MODEL = {"n_layer": 8, "n_embd": 512, "n_head": 8, "vocab_size": 8192}  # 30M parameters
LARGE = {"n_layer": 23, "n_embd": 1024, "n_head": 16, "vocab_size": 8192}  # 298M
SMALL = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 1024}


def gpt2(sizes):
    logging.set_verbosity_error()
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, n_positions=TOKENS, use_cache=False))


def wrapped(way, model):
    if way == "DDP":
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if way != "alone":
        mesh, shard = init_device_mesh("cpu", (RANKS,)), {"FSDP2": fsdp2}.get(way, ash.fully_shard)
        for module in (*model.transformer.h, model):
            shard(module, mesh=mesh, **{"as_dtensor": True} if way == AS_DTENSOR else {})
    return model


class Trainer:
    def __init__(self, way, model):
        self.vocabulary, self.model = model.config.vocab_size, wrapped(way, model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.generator, self.losses = torch.Generator().manual_seed(dist.get_rank()), []

    def step(self):
        tokens = torch.randint(self.vocabulary, (1, TOKENS), generator=self.generator)
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())


def step_times(ways, repeats=21):
    model = gpt2(MODEL)
    trainers = {way: Trainer(way, copy.deepcopy(model)) for way in ways}
    times = medians([trainer.step for trainer in trainers.values()], repeats)
    for way in set(ways) - {"alone"}:
        torch.testing.assert_close(
            trainers[way].losses, trainers["FSDP2"].losses, rtol=1e-4, atol=0
        )
    return dict(zip(ways, times, strict=True))


def peak(way, sizes, steps):
    """The most memory that a rank takes for the model and its training, in a new process."""
    with torch.device("meta"):
        model = gpt2(sizes)
    trainer = Trainer(way, model)

    def run():
        model.to_empty(device="cpu")
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.fill_(0.01)
        for _ in range(steps):
            trainer.step()

    result = peak_bytes(run)
    assert model.lm_head.weight is model.transformer.wte.weight
    return result, trainer.losses


def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return status_bytes("VmRSS")


def growth(steps=200):
    trainer = Trainer("anyshard", gpt2(SMALL))
    for _ in range(20):
        trainer.step()
    before = resident()
    for _ in range(steps):
        trainer.step()
    return slowest(resident() - before)


def speed():
    rows = []
    for transport, targets in {"auto": {"FSDP2": 1.5, "DDP": 1.05}, "c10d": {"FSDP2": 1.2}}.items():
        ways = ["anyshard", *targets, *[AS_DTENSOR, "alone"] * (transport == "auto")]
        times = on_ranks(RANKS, step_times, ways, ANYSHARD_TRANSPORT=transport)
        for way in ways[1:]:
            ratio, target = times[way] / times["anyshard"], targets.get(way)
            goal = f"{target}x: {verdict(ratio >= target)}" if target else ""
            if way == AS_DTENSOR:
                goal = f"at most 1.05x: {verdict(ratio <= 1.05)}"
            rows.append(
                [transport, ms(times["anyshard"]), way, ms(times[way]), f"{ratio:.2f}x", goal]
            )
    header = ["transport", "anyshard", "peer", "its time", "speed-up", "target"]
    show(f"A GPT-2 step with AdamW on {RANKS} ranks", header, rows)


def tiny_units(count=200):
    """Seconds for each unit of a step in which there is next to nothing to compute or move."""
    torch.manual_seed(0)
    layers = (
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)) for _ in range(count)
    )
    model, mesh = torch.nn.Sequential(*layers), init_device_mesh("cpu", (1,))
    models, x = [copy.deepcopy(model) for _ in range(2)], torch.randn(2, 4)
    for each, shard in zip(models, (ash.fully_shard, fsdp2), strict=True):
        for module in (*each, each):
            shard(module, mesh=mesh)

    def step(model):
        model.zero_grad()
        model(x)[:, 0].sum().backward()

    times = medians([partial(step, each) for each in models])
    torch.testing.assert_close(*([p.grad.full_tensor() for p in m.parameters()] for m in models))
    return [time / count for time in times]


def host_time():
    ours, theirs = on_ranks(1, tiny_units)
    row = [f"{ours * 1e6:.0f} us", f"{theirs * 1e6:.0f} us", f"{theirs / ours:.2f}x"]
    header = ["anyshard", "FSDP2", "speed-up", "no slower"]
    show(
        "Host time for each of 200 tiny units, on one rank",
        header,
        [[*row, verdict(ours <= theirs)]],
    )


def memory(name, sizes, steps):
    (ours, losses), (theirs, expected) = (
        on_ranks(RANKS, peak, way, sizes, steps) for way in ("anyshard", "FSDP2")
    )
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    return [name, mib(ours), mib(theirs), f"{ours / theirs:.2f}", verdict(ours <= theirs)]


def main():
    speed()
    host_time()
    rows = [memory("30M parameters", MODEL, 4), memory("298M parameters", LARGE, 2)]
    show("Peak memory of a rank", ["model", "anyshard", "FSDP2", "ratio", "no higher"], rows)
    grown = on_ranks(RANKS, growth)
    row = [f"{grown / MIB:+.1f} MiB", verdict(grown < 2 * MIB)]
    show("Memory over 200 steps of a small model", ["growth", "flat"], [row])
