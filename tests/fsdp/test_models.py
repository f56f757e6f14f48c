"""`fully_shard` on transformers' architectures, and on an accelerator."""

import gc
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from tests.support import simgpu
from tests.support.examples import EXAMPLES, torchrun
from tests.support.jobs import DEVICE, Job, in_both_modes, on_accelerators
from tests.support.training import Net, backward, batch, is_whole, pair, shard, train, whole
from tests.support.training_paths import wandering


def make(name):
    import transformers as t

    if name == "gpt2":
        quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        sizes = {"n_layer": 2, "n_embd": 10, "n_head": 2, "n_positions": 9, "vocab_size": 23}
        return t.GPT2LMHeadModel(t.GPT2Config(**sizes, **quiet, bos_token_id=0, eos_token_id=0))
    if name == "llama":
        sizes = {"hidden_size": 8, "intermediate_size": 13, "vocab_size": 23, "pad_token_id": 0}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        return t.LlamaForCausalLM(t.LlamaConfig(**sizes, **heads, num_hidden_layers=2))
    sizes = {
        "d_model": 10,
        "d_kv": 3,
        "d_ff": 13,
        "num_layers": 2,
        "num_heads": 2,
        "vocab_size": 23,
    }
    config = t.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return t.T5ForConditionalGeneration(config)


def shard_layers(model):
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            ash.fully_shard(module)
    return ash.fully_shard(model)


def language_loss(model, rank, step):
    tokens = torch.randint(23, (2, 6), generator=torch.Generator().manual_seed(100 * step + rank))
    tokens = tokens.to(DEVICE)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@in_both_modes(1, 2, 3, 4)
def test_transformers_architectures(rank):
    adamw = partial(torch.optim.AdamW, eps=1e-3)
    for name in ("gpt2", "llama", "t5"):
        model, reference = pair(partial(make, name), shard_layers)
        train(model, reference, language_loss, optimizer=adamw, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
@in_both_modes(2, transports=["auto"])
def test_from_meta_with_checkpointing_and_generation(rank, name):
    with torch.device("meta"):
        model = shard_layers(make(name))
    ash.materialize(model)
    (reference := make(name).to(DEVICE)).load_state_dict(ash.full_state_dict(model, rank=None))
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        train(model, reference, language_loss, steps=2, rtol=1e-4, atol=1e-5)
    ash.register_fsdp_forward_method(model, "generate")
    prompt, options = torch.tensor([[3, 4 + rank]], device=DEVICE), {"max_new_tokens": 2 + 3 * rank}
    texts = [each.eval().generate(prompt, **options) for each in (model, reference)]
    assert torch.equal(*texts) and not is_whole(model)
    ash.fully_shard(reference, mp_policy=ash.MixedPrecisionPolicy(output_dtype=torch.float64))
    output = reference(input_ids=prompt, labels=prompt)
    assert output.logits is output["logits"] and output.loss.dtype == torch.float64


def on_device(rank):
    device = ash.init_device_mesh(None, (dist.get_world_size(),)).device_type
    loose = {"rtol": 1e-3, "atol": 1e-4}

    def from_the_cpu(**options):  # sharding moves the model, and the reference stays
        model, reference = pair(sharder=lambda model: model.cpu())
        return shard(model, **options), reference.cpu()

    def loss(model, rank, step):  # the root moves its inputs
        return model(batch(rank, step, "cpu")).square().mean()

    model, reference = from_the_cpu()
    assert model.first.weight.device.type == device != "cpu"
    train(model, reference, loss, **loose)
    train(*pair(), wandering, steps=6, **loose)
    model, reference = from_the_cpu(offload_policy=ash.CPUOffloadPolicy())
    train(model, reference, loss, **loose)
    local = model.first.weight.to_local()  # an empty tensor has no memory to pin
    assert (local.is_pinned() or not local.numel()) and model.first.weight.grad.is_cpu
    if dist.get_world_size() == 4:
        train(*from_the_cpu(mesh=ash.init_device_mesh(None, (2, 2))), loss, **loose)
        train(*from_the_cpu(reshard_after_forward=2), loss, **loose)
    for reduce_dtype in (None, torch.float32):
        policy = ash.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
        train(
            *from_the_cpu(mp_policy=policy), lambda *args: loss(*args).float(), rtol=0.1, atol=0.05
        )

    # Kernels that outlast the host's work: a missing wait between streams would show. The
    # simulated accelerator reports one at any size.
    width, repeats = (64, 4) if simgpu.is_active() else (2048, 1024)

    def wide():
        block = partial(torch.nn.Linear, width, width)
        model = Net(block, depth=6)
        model.first, model.last = torch.nn.Linear(5, width), torch.nn.Linear(width, 1)
        return model.to(device)

    def heavy(model, rank, step):
        return model(batch(rank, step, device).repeat(repeats, 1, 1)).square().mean()

    model, reference = pair(wide)
    train(model, reference, heavy, **loose)
    model.zero_grad()
    gc.collect()  # earlier models, which could otherwise go between the two readings
    before = torch.accelerator.memory_allocated()
    backward(model, rank, 0, heavy)
    assert whole(model.last.bias.grad).isfinite().all()
    model.zero_grad()
    assert torch.accelerator.memory_allocated() == before


@on_accelerators(1, 2, 4)
def test_on_the_accelerators_own_backend(rank):
    on_device(rank)


@pytest.mark.accelerator
def test_on_an_accelerator_with_gloo():
    with Job(2) as job:
        job.run(on_device)


@pytest.mark.integration
def test_the_example_fine_tunes_a_model_from_the_hub():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub is out of reach: {type(error).__name__}")
    done = torchrun(2, EXAMPLES / "finetune.py", "--steps", "2")
    assert done.returncode == 0, done.stderr
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", done.stdout).groups()
    assert float(after) < float(before) < 6  # an untrained model would be near 11
