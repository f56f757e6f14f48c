"""What else a program does under `patch_fsdp`, beside FSDP2: decoding, setting up, and Muon."""

import copy
import gc
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard as fsdp2
from transformers import LlamaConfig, LlamaForCausalLM, logging

import anyshard as ash
from benchmarks.harness import medians, ms, on_ranks, show, verdict

RANKS = 2
WAYS = [partial(ash.fully_shard, as_dtensor=True), fsdp2]  # the first is what the patch calls


def llama(layers, width):
    logging.set_verbosity_error()
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, vocab_size=1024, **sizes))


def sharded(shard, model, **options):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        shard(module, mesh=mesh, **options)
    return model


def tokens(count):
    return torch.randint(1024, (1, count), generator=torch.Generator().manual_seed(dist.get_rank()))


def assert_same_weights(models, **tolerance):
    states = ([p.detach().full_tensor() for p in model.parameters()] for model in models)
    torch.testing.assert_close(*states, **tolerance)


def take_step(model, optimizer):
    model(x := tokens(16), labels=x, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


# Each case gives our work and the peer's, what to do before each, and a check of the results.


def decoding(layers, width, policy=False):
    models = [sharded(way, llama(layers, width), reshard_after_forward=policy) for way in WAYS]
    outputs = [None, None]

    @torch.no_grad()
    def decode(index):
        last, cache, outputs[index] = tokens(8), None, []
        for _ in range(16):
            result = models[index](last, past_key_values=cache, use_cache=True)
            last, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
            outputs[index].append(result.logits)

    return decode, int, lambda: torch.testing.assert_close(*outputs)


def generating(layers, width):
    models = [sharded(way, llama(layers, width), reshard_after_forward=False) for way in WAYS]
    outputs = [None, None]

    def generate(index):
        outputs[index] = models[index].generate(tokens(8), min_new_tokens=16, max_new_tokens=16)

    return generate, int, lambda: torch.testing.assert_close(*outputs)


def from_a_new_model(original, work, check=assert_same_weights):
    fresh, done = [], [None, None]

    def renew():
        fresh[:] = [copy.deepcopy(original)]
        gc.collect()  # or one side would pay for the garbage of the copy, and of the other

    def run(index):
        work(WAYS[index], fresh[0])
        fresh.append(done[index])  # so that freeing it is not timed
        done[index] = fresh[0]

    return run, renew, lambda: check(done)


def sharding(layers, width):
    return from_a_new_model(llama(layers, width), sharded)


def from_meta(layers, width):
    with torch.device("meta"):
        original = llama(layers, width)

    @torch.no_grad()
    def initialise(way, model):
        sharded(way, model).to_empty(device="cpu")
        torch.manual_seed(0)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.02)

    return from_a_new_model(original, initialise)


def through_the_first_step(layers, width):
    def start(way, model):
        take_step(sharded(way, model), torch.optim.AdamW(model.parameters(), eps=1e-3))

    return from_a_new_model(llama(layers, width), start)


def stepping(layers, width):
    models = [sharded(way, llama(layers, width)) for way in WAYS]
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-3) for model in models]
    check = partial(assert_same_weights, models, rtol=1e-3, atol=1e-5)
    return lambda index: take_step(models[index], optimizers[index]), int, check


def muon(layers, width):
    models, optimizers = [sharded(way, llama(layers, width)) for way in WAYS], []
    for model, kind in zip(models, (ash.Muon, torch.optim.Muon), strict=True):
        model(x := tokens(64), labels=x).loss.backward()
        optimizers.append(kind([p for p in model.model.layers.parameters() if p.ndim == 2]))
    # On DTensors, products are summed over the ranks in bfloat16.
    check = partial(assert_same_weights, models, rtol=0, atol=2e-3)
    return lambda index: optimizers[index].step(), int, check


CASES = {  # with the target, and the repeats
    "16 tokens decoded, kept gathered: 8 x 256": (partial(decoding, 8, 256), 1.0, 9),
    "the same: 32 x 64": (partial(decoding, 32, 64), 1.0, 5),
    "the same by the default policy: 8 x 256": (partial(decoding, 8, 256, None), 1.0, 3),
    "16 tokens by generate(), kept gathered: 12 x 512": (partial(generating, 12, 512), 1.0, 5),
    "fully_shard: 200 x 64": (partial(sharding, 200, 64), 1.5, 5),
    "the same: 8 x 512": (partial(sharding, 8, 512), 1.5, 5),
    "from meta to initialised shards: 64 x 128": (partial(from_meta, 64, 128), 1.0, 3),
    "sharding through the first step: 32 x 128": (partial(through_the_first_step, 32, 128), 1.3, 3),
    "a step: 48 x 64": (partial(stepping, 48, 64), 2.0, 7),
    "a Muon step: 4 x 256": (partial(muon, 4, 256), 1.5, 3),
}


def timed(name):
    case, _, repeats = CASES[name]
    run, before, check = case()
    times = medians([partial(run, 0), partial(run, 1)], repeats, warmups=1, between=before)
    check()
    return times


def all_timed(names):
    return [timed(name) for name in names]


def main(names=tuple(CASES)):
    rows = []
    for name, (ours, theirs) in zip(names, on_ranks(RANKS, all_timed, names), strict=True):
        ratio, target = theirs / ours, CASES[name][1]
        rows.append(
            [name, ms(ours), ms(theirs), f"{ratio:.2f}x", f"{target}x: {verdict(ratio >= target)}"]
        )
    header = ["work, on a Llama of layers x width", "anyshard", "PyTorch", "speed-up", "target"]
    show(f"Under patch_fsdp, on {RANKS} ranks", header, rows)
