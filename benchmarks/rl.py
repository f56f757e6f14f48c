"""An update of real engines at tensor parallel 2, on a CPU, from a trainer with 2 sharded ranks.

vLLM's peer does what TRL does, on Gloo: it gathers each parameter, broadcasts it whole from the
first rank, and has vLLM's layerwise reload take it. SGLang's is its own reload from tmpfs.
"""

import tempfile
from datetime import timedelta
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash
from anyshard.runtime.c10d_private import standalone_group
from benchmarks.engine import QUIET, clear, digest, on_workers, update
from benchmarks.harness import medians, mib, ms, show, verdict
from tests.engines import models, serving, sglang_serving
from tests.support.jobs import Job

SHAPES = {
    "30 narrow layers": {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 512},
    "4 wide layers": {
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 4,
        "vocab_size": 16384,
    },
}
kept = {}


def broadcast_group(path, rank):
    store, timeout = dist.FileStore(path, 3), timedelta(seconds=100)
    return standalone_group("gloo", torch.device("cpu"), store, rank, 3, timeout)


def start_trainer(rank, folder):
    for name in ("full", "lora"):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        if name == "lora":  # whose adapters start at zero, so that the outputs can be compared
            config = peft.LoraConfig(r=16, target_modules="all-linear")
            model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        kept[name] = models.sharded(model, fully_shard)
    kept["publisher"] = ash.Publisher("tcp://127.0.0.1:0")
    shapes = [(key, tuple(each.shape)) for key, each in kept["full"].named_parameters()]
    return kept["publisher"].address, shapes


def publish(rank, name):
    kept["publisher"].publish(ash.as_exported(kept[name]), merge=name == "lora", wait_for=1)


@torch.no_grad()
def gather_and_send(rank, name, path):
    model = kept[name]
    if rank == 0 and "group" not in kept:
        kept["group"] = broadcast_group(path, 0)
    if name == "lora":
        model.merge_adapter()
    sending = None
    for key, parameter in model.named_parameters():
        if "lora_" not in key:
            whole = parameter.full_tensor()
            if sending is not None:
                sending.wait()
            sending = kept["group"].broadcast([whole]) if rank == 0 else None
    if name == "lora":
        model.unmerge_adapter()
    if sending is not None:
        sending.wait()


def receive_whole(worker, path, shapes):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import layerwise

    if "group" not in kept:
        kept["group"] = broadcast_group(path, 1 + worker.rank)

    def arriving():
        for key, shape in shapes:
            kept["group"].broadcast([whole := torch.empty(shape, dtype=torch.bfloat16)]).wait()
            yield key, whole

    model = worker.get_model()
    with set_current_vllm_config(worker.vllm_config):
        layerwise.initialize_layerwise_reload(model)
        model.load_weights(arriving())
        layerwise.finalize_layerwise_reload(model, worker.vllm_config.model_config)


def take_whole(llm, path, shapes):
    llm.collective_rpc(receive_whole, args=(path, shapes))
    llm.reset_prefix_cache()


def together(trainer, sending, engine, receiving):
    def run():
        trainer.start(*sending)
        engine(*receiving)
        trainer.finish()

    return run


def row(work, ours, peer, theirs, target):
    ratio = theirs / ours
    return [
        work,
        ms(ours),
        f"{peer}: {ms(theirs)}",
        f"{ratio:.1f}x",
        f"{target}x: {verdict(ratio >= target)}",
    ]


def into_vllm(label, folder, trainer, address, shapes):
    path, options = str(Path(folder, "store")), {"tensor_parallel_size": 2}
    with serving.engine(folder, QUIET, skip_tokenizer_init=True, **options) as engine:
        right = engine(on_workers, digest)
        engine(serving.connect, address)
        for name, peer, target in (
            ("full", "gather and send", 3),
            ("lora", "merge, send, unmerge", 2),
        ):
            ways = [
                together(trainer, (publish, name), engine, (update,)),
                together(
                    trainer, (gather_and_send, name, path), engine, (take_whole, path, shapes)
                ),
            ]
            for way in ways:
                engine(on_workers, clear)
                way()
                assert engine(on_workers, digest) == right
            ours, theirs = medians(ways, repeats=5, warmups=0)
            yield row(f"vLLM, {label}, {name}", ours, peer, theirs, target)


def save(rank, folder):
    whole = {key: each.detach().full_tensor() for key, each in kept["full"].named_parameters()}
    if rank == 0:
        save_file(whole, Path(folder, "model.safetensors"))


def reload_from(engine, folder):
    assert engine.update_weights_from_disk(folder)[0]


def into_sglang(label, folder, trainer, address, shapes):
    options = {"tp_size": 2, "dtype": "bfloat16", "log_level": "error"}
    with sglang_serving.engine(folder, **options) as engine:
        right = engine(sglang_serving.served)[0]
        engine(sglang_serving.connect, address)
        ways = [
            together(trainer, (publish, "full"), engine, (sglang_serving.update,)),
            lambda: engine(reload_from, folder),
            lambda: (trainer.run(save, folder), engine(reload_from, folder)),
        ]
        for way in ways:
            engine(spoil)
            way()
            assert engine(sglang_serving.served)[0] == right
        ours, alone, both = medians(ways, repeats=7, warmups=1)
        yield row(f"SGLang, {label}", ours, "its reload alone", alone, 2)
        yield row(f"SGLang, {label}", ours, "gather, save, reload", both, 2)


def spoil(engine):
    width = engine.tokenizer_manager.model_config.hidden_size
    engine.begin_weight_update()
    assert engine.update_weights_from_tensor([("model.norm.weight", torch.zeros(width))])[0]
    engine.end_weight_update()


def main():
    torch.set_num_threads(1)
    rows = []
    for label, sizes in SHAPES.items():
        config = AutoConfig.from_pretrained(serving.REAL_MODEL, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        size = mib(sum(each.nbytes for each in model.parameters()))
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, Job(2) as trainer:
            model.save_pretrained(folder)
            address, shapes = trainer.run(start_trainer, folder)[0]
            for measure in (into_vllm, into_sglang):
                rows += measure(f"{label}, {size}", folder, trainer, address, shapes)
    show(
        "From 2 sharded ranks into 2 workers",
        ["work", "anyshard", "beside", "ratio", "target"],
        rows,
    )
